// Stands in for the compiler's header, so that the AVX-512 builds run on any x86 processor. It has
// the intrinsics that csrc/cpu uses, lane by lane, as Intel's manual defines them.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

typedef float __m512 __attribute__((vector_size(64)));
typedef std::uint32_t __m512i __attribute__((vector_size(64)));
typedef std::uint16_t __m256i __attribute__((vector_size(32)));
typedef std::uint16_t __m512bh __attribute__((vector_size(64)));
typedef std::uint16_t __mmask16;

#define INTRINSIC static __attribute__((noinline, unused))
#define FOR_LANES(mask)        \
  for (int i = 0; i < 16; ++i) \
    if ((mask) >> i & 1)

template <typename Vector>
INTRINSIC Vector masked_load(__mmask16 mask, const void* from) {
  Vector v{};
  constexpr int kBytes = sizeof v / 16;
  FOR_LANES(mask) std::memcpy((char*)&v + i * kBytes, (const char*)from + i * kBytes, kBytes);
  return v;
}

template <typename Vector>
INTRINSIC void masked_store(void* to, __mmask16 mask, Vector v) {
  constexpr int kBytes = sizeof v / 16;
  FOR_LANES(mask) std::memcpy((char*)to + i * kBytes, (char*)&v + i * kBytes, kBytes);
}

#define _mm512_maskz_loadu_ps masked_load<__m512>
#define _mm256_maskz_loadu_epi16 masked_load<__m256i>
#define _mm256_loadu_si256(from) masked_load<__m256i>(0xffff, from)
#define _mm512_mask_storeu_ps masked_store<__m512>
#define _mm256_mask_storeu_epi16 masked_store<__m256i>
#define _mm256_storeu_si256(to, v) masked_store<__m256i>(to, 0xffff, v)
#define _mm256_stream_si256 _mm256_storeu_si256
#define _mm512_stream_ps(to, v) masked_store<__m512>(to, 0xffff, v)

// Where either is NaN, both give the second.
INTRINSIC __m512 _mm512_maskz_min_ps(__mmask16 mask, __m512 a, __m512 b) {
  __m512 v{};
  FOR_LANES(mask) v[i] = a[i] < b[i] ? a[i] : b[i];
  return v;
}

INTRINSIC __m512 _mm512_maskz_max_ps(__mmask16 mask, __m512 a, __m512 b) {
  __m512 v{};
  FOR_LANES(mask) v[i] = a[i] > b[i] ? a[i] : b[i];
  return v;
}

INTRINSIC __m512i _mm512_maskz_cvtepu16_epi32(__mmask16 mask, __m256i halves) {
  __m512i v{};
  FOR_LANES(mask) v[i] = halves[i];
  return v;
}

// To the nearest, and ties to even.
INTRINSIC __m256i _mm512_cvtneps_pbh(__m512 floats) {
  const auto bits = (__m512i)floats;
  __m256i v{};
  FOR_LANES(0xffff) {
    v[i] = std::isnan(floats[i]) ? bits[i] >> 16 | 0x40
                                 : (bits[i] + 0x7fff + (bits[i] >> 16 & 1)) >> 16;
  }
  return v;
}

INTRINSIC __m512 _mm512_dpbf16_ps(__m512 sums, __m512bh a, __m512bh b) {
  const auto high = [](__m512bh pairs) { return (__m512)((__m512i)pairs & 0xffff0000); };
  const auto low = [](__m512bh pairs) { return (__m512)((__m512i)pairs << 16); };
  return sums + high(a) * high(b) + low(a) * low(b);
}
