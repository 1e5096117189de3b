// Computes adaptive attention. Equation numbers are those of "Knowing When to Look: Adaptive
// Attention via A Visual Sentinel for Image Captioning".
//
// The sentinel is treated as one more region, the last, whose key and value differ for each query.
// The tanh stays in registers, and backward computes it again. Each warp works alone and reads
// nothing that another writes in the same launch, so loads go through L1, where the warps of a
// block share their image's keys and values.
#pragma once

#include <cfloat>
#include <cmath>

#include "../common/adaptive_attention.h"
#include "warp.cuh"

namespace gridlstm::cuda {

// Whether a region exists and is not masked. Testing it waits for the load, so do that late.
GRIDLSTM_DEVICE Word is_seen(const AdaptiveAttentionParams<void>& p, Index image, int n) {
  const auto address = reinterpret_cast<Index>(p.mask) + image * p.regions + n;
  return load_byte(reinterpret_cast<const std::uint8_t*>(address), p.mask && n < p.regions, 1);
}

// One warp's query, with the regions that it attends to.
template <Precision P>
struct Query {
  using Values = Buffer<P, true>;

  GRIDLSTM_DEVICE explicit Query(const AdaptiveAttentionParams<void>& p)
      : p(p),
        row(warp_in_grid()),
        image(row / p.queries),
        count(static_cast<int>(p.regions) + (p.sentinel != nullptr)),
        lane(thread_index() % kWarpLanes) {}

  // Loads from region n's row in a buffer of regions, or the sentinel's in a buffer of queries.
  GRIDLSTM_DEVICE void load(Quad& to, const void* regions, const void* sentinels, Index width,
                            int n, int unit) const {
    const bool is_sentinel = n == p.regions;
    Values{is_sentinel ? sentinels : regions}.load(
        to, (is_sentinel ? row : image * p.regions + n) * width + unit, n < count);
  }

  // For each region n, sums the terms of its row, and calls take(n, sum) in one lane.
  // terms(unit) loads what all rows share there, and returns a function of a row's quad.
  template <typename Terms, typename Take>
  GRIDLSTM_DEVICE void reduce_rows(const void* regions, const void* sentinels, Index width,
                                   const Terms& terms, const Take& take) const {
    constexpr int kRows = 4;
    GRIDLSTM_ROLLED
    for (int first = 0; first < count; first += kRows) {
      float sums[kRows] = {};
      GRIDLSTM_ROLLED
      for (int unit = lane * kQuadUnits; unit < width; unit += kWarpUnits) {
        Quad rows[kRows];
        GRIDLSTM_UNROLL
        for (int i = 0; i < kRows; ++i) load(rows[i], regions, sentinels, width, first + i, unit);
        const auto term = terms(unit);
        GRIDLSTM_UNROLL
        for (int element = 0; element < kRows * kQuadUnits; ++element) {
          sums[element / kQuadUnits] +=
              term(rows[element / kQuadUnits][element % kQuadUnits], element % kQuadUnits);
        }
      }
      float lane_sum = 0.0f;
      GRIDLSTM_UNROLL
      for (int i = 0; i < kRows; ++i) {
        const float sum = sum_lanes(sums[i]);
        lane_sum = lane == i ? sum : lane_sum;
      }
      if (lane < kRows && first + lane < count) take(first + lane, lane_sum);
    }
    sync_warp();  // every lane may now read what `take` stored
  }

  // In alpha and d_scores.
  GRIDLSTM_DEVICE Index score(int n) const { return row * count + n; }

  const AdaptiveAttentionParams<void>& p;
  const Index row, image;
  const int count, lane;
};

template <Precision P>
GRIDLSTM_KERNEL(kBlockWarps, 4)
void adaptive_attention_fwd_kernel(GRIDLSTM_ARGUMENT(AdaptiveAttentionParams<void>) p) {
  using Values = Buffer<P, true>;
  const Query<P> q(p);
  if (q.image >= p.images) return;
  const CachedFloats alpha{p.alpha};

  // Equations 6 and 12. alpha holds the scores until it holds their softmax.
  float highest = -FLT_MAX;
  q.reduce_rows(
      p.keys, p.sentinel_key, p.key_size,
      [&](int unit) {
        Quad query, weight;
        Values{p.query}.load(query, q.row * p.key_size + unit, true);
        Values{p.weight}.load(weight, unit, true);
        return [=](float key, int u) { return weight[u] * tanh(key + query[u]); };
      },
      [&](int n, float sum) {
        const float score = is_seen(p, q.image, n) ? sum : -INFINITY;
        highest = larger(highest, score);
        alpha.store_one(q.score(n), score);
      });
  highest = max_lanes(highest);

  const auto exponential = [&](int n) {
    return fast_exp(alpha.load_one(q.score(n), true) - highest);
  };
  float total = 0.0f;
  for (int n = q.lane; n < q.count; n += kWarpLanes) total += exponential(n);
  total = sum_lanes(total);
  const float scale = total == 0.0f ? 0.0f : fast_reciprocal(total);
  for (int n = q.lane; n < q.count; n += kWarpLanes) {
    alpha.store_one(q.score(n), exponential(n) * scale);
  }
  sync_warp();  // every lane reads all the weights

  // Equations 8 and 11.
  constexpr int kRows = 8;
  for (int unit = q.lane * kQuadUnits; unit < p.value_size; unit += kWarpUnits) {
    Quad context = {};
    GRIDLSTM_ROLLED
    for (int first = 0; first < q.count; first += kRows) {
      Quad values[kRows];
      float weights[kRows];
      GRIDLSTM_UNROLL
      for (int i = 0; i < kRows; ++i) {
        q.load(values[i], p.values, p.sentinel, p.value_size, first + i, unit);
        weights[i] = alpha.load_one(q.score(first + i), first + i < q.count);
      }
      GRIDLSTM_UNROLL
      for (int element = 0; element < kRows * kQuadUnits; ++element) {
        const int i = element / kQuadUnits, u = element % kQuadUnits;
        // A masked region may hold NaN.
        context[u] += weights[i] == 0.0f ? 0.0f : weights[i] * values[i][u];
      }
    }
    Values{p.context}.store(q.row * p.value_size + unit, context);
  }
}

// Back through the mixture and the softmax.
template <Precision P>
GRIDLSTM_KERNEL(kBlockWarps, 4)
void adaptive_attention_scores_bwd_kernel(GRIDLSTM_ARGUMENT(AdaptiveAttentionParams<void>) p) {
  using Values = Buffer<P, true>;
  const Query<P> q(p);
  if (q.image >= p.images) return;
  const CachedFloats alpha{p.alpha}, d_scores{p.d_scores};

  float mean = 0.0f;
  q.reduce_rows(
      p.values, p.sentinel, p.value_size,
      [&](int unit) {
        Quad d_context;
        Values{p.d_context}.load(d_context, q.row * p.value_size + unit, true);
        return [=](float value, int u) { return value * d_context[u]; };
      },
      [&](int n, float sum) {
        const float weight = alpha.load_one(q.score(n), true);
        const float d_from_caller = d_scores.load_one(q.score(n), true);
        const float d_alpha = weight == 0.0f ? 0.0f : d_from_caller + sum;
        mean += weight * d_alpha;
        d_scores.store_one(q.score(n), d_alpha);
      });
  mean = sum_lanes(mean);
  for (int n = q.lane; n < q.count; n += kWarpLanes) {
    const float d_alpha = d_scores.load_one(q.score(n), true);
    d_scores.store_one(q.score(n), alpha.load_one(q.score(n), true) * (d_alpha - mean));
  }

  if (!p.sentinel) return;
  const float beta = alpha.load_one(q.score(q.count - 1), true);
  for (int unit = q.lane * kQuadUnits; unit < p.value_size; unit += kWarpUnits) {
    Quad gradient;
    Values{p.d_context}.load(gradient, q.row * p.value_size + unit, true);
    for (float& value : gradient) value *= beta;
    Values{p.d_sentinel}.store(q.row * p.value_size + unit, gradient);
  }
}

// Back through the tanh. A warp takes kBandColumns units of one image through all its queries and
// regions, so it owns every sum. Four lanes cover the units, and the eight groups of four share out
// the regions, then the sentinels of a batch of eight queries.
template <Precision P>
GRIDLSTM_KERNEL(kBlockWarps, 3)
void adaptive_attention_tanh_bwd_kernel(GRIDLSTM_ARGUMENT(AdaptiveAttentionParams<void>) p) {
  using Values = Buffer<P, true>;
  constexpr int kGroups = kWarpLanes / 4;
  const Index A = p.key_size, bands = ceil_div<Index>(A, kBandColumns);
  const Index image = warp_in_grid() / bands;
  if (image >= p.images) return;
  const int lane = thread_index() % kWarpLanes, group = lane / 4;
  const Index unit = warp_in_grid() % bands * kBandColumns + lane % 4 * kQuadUnits;
  const Index scores = p.regions + (p.sentinel != nullptr), end = (image + 1) * p.queries;
  const bool present = unit < A;
  const CachedFloats d_scores{p.d_scores}, d_keys{p.d_keys};

  Quad weight, d_weight = {};
  Values{p.weight}.load(weight, unit, present);
  // The gradient of key + query in one unit.
  const auto tanh_backward = [&](float d_score, float sum, int u) {
    const float squashed = tanh(sum);
    d_weight[u] += d_score * squashed;
    return d_score * weight[u] * (1.0f - squashed * squashed);
  };

  GRIDLSTM_ROLLED
  for (Index first = image * p.queries; first < end; first += kGroups) {
    Quad queries[kGroups], d_queries[kGroups] = {};
    GRIDLSTM_UNROLL
    for (int i = 0; i < kGroups; ++i) {
      Values{p.query}.load(queries[i], (first + i) * A + unit, present && first + i < end);
    }
    GRIDLSTM_ROLLED
    for (int n = group; present && n < p.regions; n += kGroups) {
      const Index offset = (image * p.regions + n) * A + unit;
      Quad key, d_key;
      float d_score[kGroups];
      const Word seen = is_seen(p, image, n);
      Values{p.keys}.load(key, offset, true);
      d_keys.load(d_key, offset, first > image * p.queries);
      GRIDLSTM_UNROLL
      for (int i = 0; i < kGroups; ++i) {
        d_score[i] = d_scores.load_one((first + i) * scores + n, first + i < end);
      }
      GRIDLSTM_UNROLL
      for (int i = 0; i < kGroups; ++i) {
        if (first + i >= end || !seen) break;
        GRIDLSTM_UNROLL
        for (int u = 0; u < kQuadUnits; ++u) {
          const float d_sum = tanh_backward(d_score[i], key[u] + queries[i][u], u);
          d_key[u] += d_sum, d_queries[i][u] += d_sum;
        }
      }
      d_keys.store(offset, d_key);
    }

    Quad query = {}, d_query = {};
    GRIDLSTM_UNROLL
    for (int element = 0; element < kGroups * kQuadUnits; ++element) {
      const int i = element / kQuadUnits, u = element % kQuadUnits;
      if (first + i >= end) break;
      const float sum = sum_lanes(d_queries[i][u], 4);
      if (group == i) query[u] = queries[i][u], d_query[u] = sum;
    }
    const Index row = first + group;
    if (!present || row >= end) continue;
    if (p.sentinel) {
      Quad key, d_key;
      Values{p.sentinel_key}.load(key, row * A + unit, true);
      const float d_score = d_scores.load_one(row * scores + p.regions, true);
      GRIDLSTM_UNROLL
      for (int u = 0; u < kQuadUnits; ++u) {
        d_key[u] = tanh_backward(d_score, key[u] + query[u], u);
        d_query[u] += d_key[u];
      }
      Values{p.d_sentinel_key}.store(row * A + unit, d_key);
    }
    Floats{p.d_query}.store(row * A + unit, d_query);
  }

  for (float& value : d_weight) value = sum_lanes(value, 4);
  if (present && group == 0) Floats{p.d_weight}.store(image * A + unit, d_weight);
}

template <Precision P>
bool launch_adaptive_attention(const AdaptiveAttentionParams<void>& p, const Request& request) {
  const Index queries = p.images * p.queries, bands = ceil_div<Index>(p.key_size, kBandColumns);
  if (!request.backward)
    return launch_warps(&adaptive_attention_fwd_kernel<P>, p, queries, request);
  launch_warps(&adaptive_attention_scores_bwd_kernel<P>, p, queries, request);
  return launch_warps(&adaptive_attention_tanh_bwd_kernel<P>, p, p.images * bands, request);
}

template <Precision P>
void add_adaptive_attention(Launchers& launchers) {
  add_launcher<AdaptiveAttentionParams<void>, launch_adaptive_attention<P>>(launchers,
                                                                            "adaptive_attention");
}

}  // namespace gridlstm::cuda
