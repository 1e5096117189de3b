// Defines the sums along and across rows, and the softmax, which both kinds of attention use.
#pragma once

#include <cfloat>

#include "stored.h"

namespace gridlstm::GRIDLSTM_ISA {

// The sum of term(offset, lanes) over vectors. Four sums at a time hide the additions' latency.
template <typename Term>
GRIDLSTM_INLINE float sum_over(Index size, const Term& term) {
  Vec sums[4] = {};
  Index offset = 0;
  for (; offset + 4 * kLanes <= size; offset += 4 * kLanes) {
    GRIDLSTM_UNROLL
    for (int i = 0; i < 4; ++i) sums[i] += term(offset + i * kLanes, kLanes);
  }
  for (; offset < size; offset += kLanes) sums[0] += term(offset, size - offset);
  return sum_lanes(sums[0] + sums[1] + (sums[2] + sums[3]));
}

// For each vector of `size` units, sums term(i, offset, lanes) over i below `count` in registers,
// and calls take(offset, lanes, sum).
template <typename Term, typename Take>
GRIDLSTM_INLINE void sum_rows(Index count, Index size, const Term& term, const Take& take) {
  constexpr int kVectors = 4;
  Index offset = 0;
  for (; offset + kVectors * kLanes <= size; offset += kVectors * kLanes) {
    Vec sums[kVectors] = {};
    for (Index i = 0; i < count; ++i) {
      GRIDLSTM_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[v] += term(i, offset + v * kLanes, kLanes);
    }
    for (int v = 0; v < kVectors; ++v) take(offset + v * kLanes, kLanes, sums[v]);
  }
  for (; offset < size; offset += kLanes) {
    Vec sum{};
    for (Index i = 0; i < count; ++i) sum += term(i, offset, size - offset);
    take(offset, size - offset, sum);
  }
}

// A score of minus infinity gets no weight, even if all are so.
inline void softmax(float* scores, Index count) {
  float highest = -FLT_MAX;
  for (Index n = 0; n < count; ++n) highest = scores[n] > highest ? scores[n] : highest;
  const float total = sum_over(count, [&](Index offset, Index n) {
    store(scores + offset, exp(load(scores + offset, n) - highest), n);
    return load(scores + offset, n);
  });
  for (Index n = 0; total != 0 && n < count; ++n) scores[n] /= total;
}

GRIDLSTM_INLINE float dot(const Stored* a, const Stored* b, Index size) {
  return sum_over(size,
                  [&](Index offset, Index n) { return load(a + offset, n) * load(b + offset, n); });
}

// weight . tanh(key + query)
GRIDLSTM_INLINE float additive_score(const Stored* weight, const Stored* key, const Stored* query,
                                     Index size) {
  return sum_over(size, [&](Index offset, Index n) __attribute__((always_inline)) {
    return load(weight + offset, n) * tanh(load(key + offset, n) + load(query + offset, n));
  });
}

}  // namespace gridlstm::GRIDLSTM_ISA
