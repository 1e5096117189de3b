// Defines the vector type and its arithmetic, in the vector extensions of GCC and Clang, so that
// one source serves every instruction set. The compiler's target flags decide the width.
#pragma once

#include <cstring>
#include <utility>

#include "interface.h"

#if defined(__AVX2__) || defined(__AVX512F__)
#include <immintrin.h>
#elif defined(GRIDLSTM_NEON)
#include <arm_neon.h>
#endif

#define GRIDLSTM_INLINE inline __attribute__((always_inline))
#define GRIDLSTM_UNROLL _Pragma("GCC unroll 16")

namespace gridlstm::GRIDLSTM_ISA {

#if defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef std::uint32_t Bits __attribute__((vector_size(4 * kLanes)));

// Not std::min: the linker keeps one copy of a standard template, and that copy may have been
// compiled for instructions that the running CPU lacks.
constexpr Index min(Index a, Index b) { return a < b ? a : b; }
constexpr Index max(Index a, Index b) { return a > b ? a : b; }
constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

GRIDLSTM_INLINE Vec splat(float x) { return x - Vec{}; }

GRIDLSTM_INLINE Vec load(const float* from) {
#if defined(GRIDLSTM_NEON)
  return vld1q_f32(from);  // GCC would take memcpy's bytes through integer registers
#else
  Vec v;
  std::memcpy(&v, from, sizeof v);
  return v;
#endif
}

GRIDLSTM_INLINE void store(float* to, Vec v) { std::memcpy(to, &v, sizeof v); }

// Stores to an aligned address, past the caches, which saves reading the line first. Other threads
// may read it after `finish_streams`.
GRIDLSTM_INLINE void stream(float* to, Vec v) {
#if defined(__AVX512F__)
  _mm512_stream_ps(to, v);
#elif defined(__AVX2__)
  _mm256_stream_ps(to, v);
#else
  store(to, v);
#endif
}

GRIDLSTM_INLINE void finish_streams() {
#if defined(__AVX2__) || defined(__AVX512F__)
  __builtin_ia32_sfence();
#endif
}

// The first `count` lanes, then zeros. Touches no memory past them.
GRIDLSTM_INLINE Vec load(const float* from, Index count) {
  if (__builtin_expect(count >= kLanes, 1)) return load(from);
#if defined(__AVX512F__)
  return _mm512_maskz_loadu_ps(static_cast<__mmask16>((1u << count) - 1), from);
#else
  float lanes[kLanes] = {};
  for (Index i = 0; i < count; ++i) lanes[i] = from[i];
  return load(lanes);
#endif
}

GRIDLSTM_INLINE void store(float* to, Vec v, Index count) {
  if (__builtin_expect(count >= kLanes, 1)) return store(to, v);
#if defined(__AVX512F__)
  _mm512_mask_storeu_ps(to, static_cast<__mmask16>((1u << count) - 1), v);
#else
  float lanes[kLanes];
  store(lanes, v);
  for (Index i = 0; i < count; ++i) to[i] = lanes[i];
#endif
}

// Calls visit(offset, lanes) for the vectors of `size` floats. In the loop, `lanes` is a constant.
template <typename Visit>
GRIDLSTM_INLINE void for_vectors(Index size, const Visit& visit) {
  Index offset = 0;
  for (; offset + kLanes <= size; offset += kLanes) visit(offset, kLanes);
  if (offset < size) visit(offset, size - offset);
}

GRIDLSTM_INLINE float sum_lanes(Vec v) {
  float total = 0;
  for (int i = 0; i < kLanes; ++i) total += v[i];
  return total;
}

template <int... I>
GRIDLSTM_INLINE Bits lane_numbers(std::integer_sequence<int, I...>) {
  return Bits{I...};
}

// The first `count` lanes of a, and the others of b.
GRIDLSTM_INLINE Vec join(Vec a, Index count, Vec b) {
  const Bits lanes = lane_numbers(std::make_integer_sequence<int, kLanes>{});
  return lanes < static_cast<std::uint32_t>(count) ? a : b;
}

// Interleaves the lower (Half = 0) or upper (Half = 1) lanes of a and b.
template <int Half, int... I>
GRIDLSTM_INLINE Vec zip(Vec a, Vec b, std::integer_sequence<int, I...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, (Half * kLanes / 2 + I / 2 + I % 2 * kLanes)...);
#else
  return __builtin_shuffle(a, b, Bits{(Half * kLanes / 2 + I / 2 + I % 2 * kLanes)...});
#endif
}

// A perfect shuffle, repeated log2(kLanes) times, transposes a square.
GRIDLSTM_INLINE void transpose(Vec (&square)[kLanes]) {
  constexpr auto lanes = std::make_integer_sequence<int, kLanes>{};
  GRIDLSTM_UNROLL
  for (int round = 0; round < __builtin_ctz(kLanes); ++round) {
    Vec next[kLanes];
    GRIDLSTM_UNROLL
    for (int i = 0; i < kLanes / 2; ++i) {
      next[2 * i] = zip<0>(square[i], square[i + kLanes / 2], lanes);
      next[2 * i + 1] = zip<1>(square[i], square[i + kLanes / 2], lanes);
    }
    GRIDLSTM_UNROLL
    for (int i = 0; i < kLanes; ++i) square[i] = next[i];
  }
}

// Both give x where it is NaN. GCC makes a comparison and a blend of the plain form.
GRIDLSTM_INLINE Vec at_most(Vec x, float limit) {
#if defined(__AVX512F__)
  return _mm512_maskz_min_ps(0xffff, splat(limit), x);
#elif defined(__AVX2__)
  return _mm256_min_ps(splat(limit), x);
#elif defined(GRIDLSTM_NEON)
  return vminq_f32(splat(limit), x);
#else
  return x > limit ? splat(limit) : x;
#endif
}

GRIDLSTM_INLINE Vec at_least(Vec x, float limit) {
#if defined(__AVX512F__)
  return _mm512_maskz_max_ps(0xffff, splat(limit), x);
#elif defined(__AVX2__)
  return _mm256_max_ps(splat(limit), x);
#elif defined(GRIDLSTM_NEON)
  return vmaxq_f32(splat(limit), x);
#else
  return x < limit ? splat(limit) : x;
#endif
}

// coefficients[0] + x * (coefficients[1] + ...)
template <int Count>
GRIDLSTM_INLINE Vec polynomial(Vec x, const float (&coefficients)[Count]) {
  Vec sum = splat(coefficients[Count - 1]);
  GRIDLSTM_UNROLL
  for (int i = Count - 2; i >= 0; --i) sum = sum * x + coefficients[i];
  return sum;
}

constexpr float kExp2Limit = 120.0f;  // 2^x is still normal, and so is its reciprocal
constexpr float kLog2E = 1.44269504f;

// 2^x, for x clamped to the limit. The polynomial is the minimax fit on [-1/2, 1/2], to 1e-7.
GRIDLSTM_INLINE Vec exp2(Vec x) {
  x = at_most(at_least(x, -kExp2Limit), kExp2Limit);
  // Adding 1.5 * 2^23 rounds to an integer and leaves it in the low bits, here with the exponent's
  // bias.
  constexpr float kRounder = 12582912.0f + 127;
  const Vec rounded = x + kRounder, rest = x - (rounded - kRounder);
  return (Vec)((Bits)rounded << 23) *
         polynomial(rest, {1.0f, 0.693146978f, 0.240222421f, 0.0555073375f, 9.67151297e-3f,
                           1.32647274e-3f});
}

// Zero below the limit.
GRIDLSTM_INLINE Vec exp(Vec x) { return x * kLog2E < -kExp2Limit ? Vec{} : exp2(x * kLog2E); }

GRIDLSTM_INLINE Vec sigmoid(Vec x) { return 1.0f / (1.0f + exp2(x * -kLog2E)); }

// A ratio of polynomials: the minimax fit on [-9, 9], to 2e-8 of the result's own size. Beyond, it
// grows with x, and so is clamped to exactly 1.
GRIDLSTM_INLINE Vec tanh(Vec x) {
  const Vec square = at_most(x * x, 81.0f);
  const Vec p =
      polynomial(square, {1.0f, 0.133839804f, 3.49899624e-3f, 2.06612653e-5f, 1.34198259e-8f});
  const Vec q =
      polynomial(square, {1.0f, 0.467173019f, 0.025890207f, 3.29103864e-4f, 7.80473096e-7f});
  return at_most(at_least(x * p / q, -1.0f), 1.0f);
}

}  // namespace gridlstm::GRIDLSTM_ISA
