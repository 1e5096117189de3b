// Defines the type of this build's buffers: float, or bfloat16 where the CPU can multiply those.
// Loads widen it and stores round it, so all arithmetic but the products' is float32 either way.
//
// A product takes its factors in *words* of 32 bits: one float, or two bfloat16s that follow each
// other along the sum. Words travel as floats, and are never used as such.
#pragma once

#include "simd.h"

namespace gridlstm::GRIDLSTM_ISA {

#if defined(GRIDLSTM_BFLOAT16)

struct Stored {
  std::uint16_t bits;
};

GRIDLSTM_INLINE __mmask16 first_lanes(Index count) {
  return count >= kLanes ? 0xffff : (1u << count) - 1;
}

GRIDLSTM_INLINE Vec load(const Stored* from, Index count = kLanes) {
  const __m256i halves = __builtin_expect(count >= kLanes, 1)
                             ? _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from))
                             : _mm256_maskz_loadu_epi16(first_lanes(count), from);
  return (Vec)((Bits)_mm512_maskz_cvtepu16_epi32(0xffff, halves) << 16);
}

GRIDLSTM_INLINE void store(Stored* to, Vec v, Index count = kLanes) {
  const auto halves = (__m256i)_mm512_cvtneps_pbh(v);
  if (__builtin_expect(count >= kLanes, 1)) {
    return _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), halves);
  }
  _mm256_mask_storeu_epi16(to, first_lanes(count), halves);
}

GRIDLSTM_INLINE void stream(Stored* to, Vec v) {
  _mm256_stream_si256(reinterpret_cast<__m256i*>(to), (__m256i)_mm512_cvtneps_pbh(v));
}

GRIDLSTM_INLINE float widen(Stored x) { return ((Vec)Bits{std::uint32_t{x.bits} << 16})[0]; }

GRIDLSTM_INLINE Vec multiply_add(Vec sums, Vec a, Vec b) {
  return _mm512_dpbf16_ps(sums, (__m512bh)a, (__m512bh)b);
}

// The words of steps k and k + 1, where step(k) gives widened values, and zeros past the last.
template <typename Step>
GRIDLSTM_INLINE Vec words_at(Index k, const Step& step) {
  return (Vec)((Bits)step(k) >> 16 | (Bits)step(k + 1));
}

#else

using Stored = float;

GRIDLSTM_INLINE float widen(Stored x) { return x; }

GRIDLSTM_INLINE Vec multiply_add(Vec sums, Vec a, Vec b) {
  sums += a * b;
#if defined(GRIDLSTM_NEON) && defined(__clang__)
  // Or Clang may move a tile's loads ahead, and then spill its sums. For GCC, a flag prevents that.
  __asm__ volatile("" : "+w"(sums));
#endif
  return sums;
}

template <typename Step>
GRIDLSTM_INLINE Vec words_at(Index k, const Step& step) {
  return step(k);
}

#endif

constexpr int kPerWord = sizeof(float) / sizeof(Stored);

constexpr Index words(Index count) { return ceil_div(count, kPerWord); }

// One word, of `Count` elements and then zeros, in every lane.
template <int Count = kPerWord>
GRIDLSTM_INLINE Vec splat_word(const Stored* from) {
#if defined(GRIDLSTM_NEON)
  return splat(*from);  // as a float, it needs no broadcast: the multiply-add takes a lane
#else
  std::uint32_t word = 0;
  std::memcpy(&word, from, Count * sizeof(Stored));
  return (Vec)(word | Bits{});
#endif
}

GRIDLSTM_INLINE Vec load_words(const Stored* from) {
  Vec v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

template <typename To, typename From>
GRIDLSTM_INLINE void copy(To* to, const From* from, Index count) {
  for_vectors(count, [&](Index offset, Index n) __attribute__((always_inline)) {
    store(to + offset, load(from + offset, n), n);
  });
}

template <typename From>
GRIDLSTM_INLINE void add(float* to, const From* from, Index count) {
  for_vectors(count, [&](Index offset, Index n) __attribute__((always_inline)) {
    store(to + offset, load(to + offset, n) + load(from + offset, n), n);
  });
}

template <typename T>
GRIDLSTM_INLINE void fill_zeros(T* to, Index count) {
  std::memset(to, 0, count * sizeof(T));
}

}  // namespace gridlstm::GRIDLSTM_ISA
