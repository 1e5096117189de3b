// Computes adaptive attention. Equation numbers are those of "Knowing When to Look: Adaptive
// Attention via A Visual Sentinel for Image Captioning".
//
// The sentinel is treated as one more region, the last, whose key and value differ for each query.
// The tanh stays in registers, and backward computes it again.
#pragma once

#include "../common/adaptive_attention.h"
#include "pass.h"
#include "reductions.h"

namespace gridlstm::GRIDLSTM_ISA {

using Attention = AdaptiveAttentionParams<Stored>;

// One of the B * Q queries, with the regions that it attends to.
struct Query {
  Query(const Attention& p, Index row)
      : p(p), row(row), first(row / p.queries * p.regions), count(p.regions + !!p.sentinel) {}

  // Region n's row in a buffer of regions, or the sentinel's in a buffer of queries.
  const Stored* row_of(Index n, const Stored* regions, const Stored* sentinels, Index width) const {
    return n < p.regions ? regions + (first + n) * width : sentinels + row * width;
  }

  const Stored* key(Index n) const { return row_of(n, p.keys, p.sentinel_key, p.key_size); }
  const Stored* value(Index n) const { return row_of(n, p.values, p.sentinel, p.value_size); }
  bool sees(Index n) const { return n == p.regions || !p.mask || p.mask[first + n]; }

  const Attention& p;
  const Index row, first, count;
};

inline void attend(const Query& q) {
  const Attention& p = q.p;
  const Stored* query = p.query + q.row * p.key_size;
  float* alpha = p.alpha + q.row * q.count;
  for (Index region = 0; region < q.count; ++region) {
    // Equations 6 and 12.
    alpha[region] = q.sees(region) ? additive_score(p.weight, q.key(region), query, p.key_size)
                                   : -__builtin_inff();
  }
  softmax(alpha, q.count);
  sum_rows(
      q.count, p.value_size,  // equations 8 and 11; a masked region may hold NaN
      [&](Index region, Index unit, Index n) __attribute__((always_inline)) {
        return alpha[region] == 0 ? Vec{} : alpha[region] * load(q.value(region) + unit, n);
      },
      [&](Index unit, Index n, Vec sum) {
        store(p.context + q.row * p.value_size + unit, sum, n);
      });
}

// Back through the mixture and the softmax.
inline void score_gradients(const Query& q) {
  const Attention& p = q.p;
  const Index E = p.value_size;
  const float* alpha = p.alpha + q.row * q.count;
  const Stored* d_context = p.d_context + q.row * E;
  float *d_scores = p.d_scores + q.row * q.count, mean = 0;
  for (Index region = 0; region < q.count; ++region) {
    d_scores[region] =
        alpha[region] == 0 ? 0 : d_scores[region] + dot(q.value(region), d_context, E);
    mean += alpha[region] * d_scores[region];
  }
  for (Index n = 0; n < q.count; ++n) d_scores[n] = alpha[n] * (d_scores[n] - mean);
  for (Index unit = 0; p.sentinel && unit < E; unit += kLanes) {
    store(p.d_sentinel + q.row * E + unit, alpha[p.regions] * load(d_context + unit, E - unit),
          E - unit);
  }
}

// Units that one thread takes through all of an image's queries and regions. It owns every sum.
constexpr Index kAttentionUnits = 256;

// Back through the tanh.
inline void tanh_gradients(const Attention& p, Index image, Index first_unit) {
  const Index A = p.key_size, units = min(kAttentionUnits, A - first_unit);
  const Stored* weight = p.weight + first_unit;
  float* d_weight = p.d_weight + image * A + first_unit;
  fill_zeros(d_weight, units);
  for (Index n = 0; n < p.regions; ++n) {
    fill_zeros(p.d_keys + (image * p.regions + n) * A + first_unit, units);
  }
  for (Index row = image * p.queries; row < (image + 1) * p.queries; ++row) {
    const Query q(p, row);
    const Stored* query = p.query + row * A + first_unit;
    float d_sentinel_key[kAttentionUnits] = {};
    // The sums of one query stand apart, so that a long run of small terms is not rounded away.
    Vec d_query[kAttentionUnits / kLanes] = {}, d_weight_of_query[kAttentionUnits / kLanes] = {};
    for (Index region = 0; region < q.count; ++region) {
      const float d_score = p.d_scores[row * q.count + region];
      if (!q.sees(region)) continue;
      const Stored* key = q.key(region) + first_unit;
      float* d_key =
          region < p.regions ? p.d_keys + (q.first + region) * A + first_unit : d_sentinel_key;
      for_vectors(units, [&](Index unit, Index n) __attribute__((always_inline)) {
        const Vec squashed = tanh(load(key + unit, n) + load(query + unit, n));
        const Vec d_sum = d_score * load(weight + unit, n) * (1.0f - squashed * squashed);
        store(d_key + unit, load(d_key + unit, n) + d_sum, n);
        d_query[unit / kLanes] += d_sum;
        d_weight_of_query[unit / kLanes] += d_score * squashed;
      });
    }
    if (p.sentinel) copy(p.d_sentinel_key + row * A + first_unit, d_sentinel_key, units);
    for_vectors(units, [&](Index unit, Index n) {
      store(p.d_query + row * A + first_unit + unit, d_query[unit / kLanes], n);
      store(d_weight + unit, load(d_weight + unit, n) + d_weight_of_query[unit / kLanes], n);
    });
  }
}

struct AdaptiveAttentionForward : PlainPass<Attention> {
  using PlainPass::PlainPass;

  void run() const {
    parallel(p.images * p.queries, threads, [&](Index row) { attend(Query(p, row)); });
  }
};

struct AdaptiveAttentionBackward : PlainPass<Attention> {
  using PlainPass::PlainPass;

  void run() const {
    parallel(p.images * p.queries, threads, [&](Index row) { score_gradients(Query(p, row)); });
    const Index slices = ceil_div(p.key_size, kAttentionUnits);
    parallel(p.images * slices, threads, [&](Index part) {
      tanh_gradients(p, part / slices, part % slices * kAttentionUnits);
    });
  }
};

inline void add_adaptive_attention(Kernels& kernels) {
  add_pass<AdaptiveAttentionForward>(kernels, "adaptive_attention_fwd");
  add_pass<AdaptiveAttentionBackward>(kernels, "adaptive_attention_bwd");
}

}  // namespace gridlstm::GRIDLSTM_ISA
