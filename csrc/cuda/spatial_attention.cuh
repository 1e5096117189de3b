// Computes what spatial_attention needs around its sweep: the weights before it, and the context
// after. Equation numbers are those of "Image Caption Generation with Hierarchical Contextual
// Visual Spatial Attention". The inner tanh stays in registers, and backward computes it again.
//
// A word has few captions, so their cells or their units are split over warps too, to fill the GPU.
#pragma once

#include <cfloat>
#include <cmath>

#include "../common/spatial_attention.h"
#include "warp.cuh"

namespace gridlstm::cuda {

constexpr int kWarpCells = 4;  // whose scores one warp takes

// For the kWarpCells rows of `rows` from `first` on, of which `count` exist, sums term(value, u)
// over each row's `width` units. Lane i returns the sum of row i. terms(unit) loads what the rows
// share.
template <typename Values, typename Terms>
GRIDLSTM_DEVICE float sum_units(Values rows, Index first, Index count, Index width,
                                const Terms& terms) {
  const int lane = thread_index() % kWarpLanes;
  float sums[kWarpCells] = {}, lane_sum = 0.0f;
  GRIDLSTM_ROLLED
  for (int unit = lane * kQuadUnits; unit < width; unit += kWarpUnits) {
    Quad loaded[kWarpCells];
    GRIDLSTM_UNROLL
    for (int i = 0; i < kWarpCells; ++i)
      rows.load(loaded[i], (first + i) * width + unit, i < count);
    const auto term = terms(unit);
    GRIDLSTM_UNROLL
    for (int element = 0; element < kWarpCells * kQuadUnits; ++element) {
      sums[element / kQuadUnits] +=
          term(loaded[element / kQuadUnits][element % kQuadUnits], element % kQuadUnits);
    }
  }
  GRIDLSTM_UNROLL
  for (int i = 0; i < kWarpCells; ++i) {
    const float sum = sum_lanes(sums[i]);
    lane_sum = lane == i ? sum : lane_sum;
  }
  return lane_sum;
}

// Calls add(weight, quad) for `count` quads. load(quad, i, wanted) gives each, and returns its
// weight; both are zero unless wanted. A batch of loads comes first, so that the warp waits once
// for all.
template <typename Load, typename Add>
GRIDLSTM_DEVICE void for_quads(Index count, const Load& load, const Add& add) {
  constexpr int kBatch = 8;
  GRIDLSTM_ROLLED
  for (Index first = 0; first < count; first += kBatch) {
    Quad quads[kBatch];
    float weights[kBatch];
    GRIDLSTM_UNROLL
    for (int i = 0; i < kBatch; ++i) weights[i] = load(quads[i], first + i, first + i < count);
    GRIDLSTM_UNROLL
    for (int i = 0; i < kBatch; ++i) add(weights[i], quads[i]);
  }
}

template <typename Load>
GRIDLSTM_DEVICE void add_weighted(Quad& sum, Index count, const Load& load) {
  for_quads(count, load, [&](float weight, const Quad& quad) {
    GRIDLSTM_UNROLL
    for (int u = 0; u < kQuadUnits; ++u) sum[u] += weight * quad[u];
  });
}

// Equation 17. A warp takes kWarpCells cells of one caption.
template <Precision P>
GRIDLSTM_KERNEL(kBlockWarps, 4)
void spatial_attention_scores_fwd_kernel(GRIDLSTM_ARGUMENT(AttentionWeightsParams<void>) p) {
  using Values = Buffer<P, true>;
  const Index parts = ceil_div<Index>(p.cells, kWarpCells), row = warp_in_grid() / parts;
  if (row >= p.rows) return;
  const Index first = warp_in_grid() % parts * kWarpCells,
              cell = first + thread_index() % kWarpLanes;
  const Index keys = load_int(p.images, row) * p.cells + first;
  const float sum = sum_units(Values{p.keys}, keys, p.cells - first, p.key_size, [&](int unit) {
    Quad query, weight;
    Values{p.query}.load(query, row * p.key_size + unit, true);
    Values{p.weight}.load(weight, unit, true);
    return [=](float key, int u) { return weight[u] * tanh(key + query[u]); };
  });
  if (cell >= smaller(first + kWarpCells, p.cells)) return;
  Floats{p.scores}.store_one(row * p.cells + cell,
                             p.bias ? tanh(sum + CachedFloats{p.bias}.load_one(0, true)) : sum);
}

// Equation 18. A warp takes one caption.
template <Precision>
GRIDLSTM_KERNEL(kBlockWarps, 4)
void spatial_attention_softmax_fwd_kernel(GRIDLSTM_ARGUMENT(AttentionWeightsParams<void>) p) {
  if (warp_in_grid() >= p.rows) return;
  const Index end = (warp_in_grid() + 1) * p.cells,
              first = end - p.cells + thread_index() % kWarpLanes;
  const auto score = [&](Index offset) { return CachedFloats{p.scores}.load_one(offset, true); };
  float highest = -FLT_MAX, total = 0.0f;
  for (Index offset = first; offset < end; offset += kWarpLanes)
    highest = larger(highest, score(offset));
  highest = max_lanes(highest);
  for (Index offset = first; offset < end; offset += kWarpLanes)
    total += fast_exp(score(offset) - highest);
  const float scale = fast_reciprocal(sum_lanes(total));
  for (Index offset = first; offset < end; offset += kWarpLanes) {
    Floats{p.alpha}.store_one(offset, fast_exp(score(offset) - highest) * scale);
  }
}

// Back through the softmax and both tanhs, to the query. A warp takes kBandColumns units of one
// caption. Four lanes cover the units, and the eight groups of four share out the cells.
template <Precision P>
GRIDLSTM_KERNEL(kBlockWarps, 3)
void spatial_attention_bwd_kernel(GRIDLSTM_ARGUMENT(AttentionWeightsParams<void>) p) {
  using Values = Buffer<P, true>;
  constexpr int kGroups = kWarpLanes / 4;
  const Index N = p.cells, A = p.key_size, bands = ceil_div<Index>(A, kBandColumns);
  const Index row = warp_in_grid() / bands, band = warp_in_grid() % bands;
  if (row >= p.rows) return;
  const int lane = thread_index() % kWarpLanes;
  const Index unit = band * kBandColumns + lane % 4 * kQuadUnits,
              keys = load_int(p.images, row) * N;
  const auto load_cell = [&](const float* buffer, Index cell) {
    return CachedFloats{buffer}.load_one(row * N + cell, buffer && cell < N);
  };
  const auto d_alpha = [&](Index cell) {
    return load_cell(p.d_alpha, cell) + load_cell(p.d_alpha_grid, cell);
  };

  float mean = 0.0f;
  for (Index cell = lane; cell < N; cell += kWarpLanes)
    mean += load_cell(p.alpha, cell) * d_alpha(cell);
  mean = sum_lanes(mean);
  const auto d_score = [&](Index cell) {
    const float squashed = load_cell(p.bias ? p.scores : nullptr, cell);
    return load_cell(p.alpha, cell) * (d_alpha(cell) - mean) * (1.0f - squashed * squashed);
  };
  for (Index cell = lane; band == 0 && cell < N; cell += kWarpLanes) {
    Floats{p.d_scores}.store_one(row * N + cell, d_score(cell));
  }

  Quad query, weight, d_query = {};
  Values{p.query}.load(query, row * A + unit, unit < A);
  Values{p.weight}.load(weight, unit, unit < A);
  for_quads(
      ceil_div<Index>(N, kGroups),
      [&](Quad& key, Index i, bool) {
        const Index cell = i * kGroups + lane / 4;
        Values{p.keys}.load(key, (keys + cell) * A + unit, cell < N && unit < A);
        return d_score(cell);
      },
      [&](float gradient, const Quad& key) {
        GRIDLSTM_UNROLL
        for (int u = 0; u < kQuadUnits; ++u) {
          const float squashed = tanh(key[u] + query[u]);
          d_query[u] += gradient * (1.0f - squashed * squashed);
        }
      });
  GRIDLSTM_UNROLL
  for (int u = 0; u < kQuadUnits; ++u) d_query[u] = sum_lanes(d_query[u], 4) * weight[u];
  if (lane < 4 && unit < A) Values{p.d_query}.store(row * A + unit, d_query);
}

// A lane's four units of one caption's context. Its warp takes kWarpUnits of them.
struct ContextLane {
  GRIDLSTM_DEVICE explicit ContextLane(const ContextParams<void>& p)
      : p(p),
        N(p.grid_rows * p.grid_cols),
        E(4 * p.hidden),
        parts(ceil_div<Index>(E, kWarpUnits)),
        row(warp_in_grid() / parts),
        first_unit(thread_index() % kWarpLanes * kQuadUnits),
        unit(warp_in_grid() % parts * kWarpUnits + first_unit) {}

  // The lines of the axis that a unit belongs to, and how many of the last of them are read.
  GRIDLSTM_DEVICE Index lines(Index readout_unit) const {
    return readout_unit < E / 2 ? p.grid_rows : p.grid_cols;
  }
  GRIDLSTM_DEVICE Index read_lines(Index readout_unit) const {
    return p.edges ? lines(readout_unit) : 1;
  }

  // In `states`, so many lines before the last of that axis.
  GRIDLSTM_DEVICE Index state(Index readout_unit, Index back) const {
    const Index line = p.grid_rows + (readout_unit < E / 2 ? 0 : p.grid_cols) - 1 - back;
    return (row * (p.grid_rows + p.grid_cols) + line) * (E / 2) + readout_unit % (E / 2);
  }

  // The mean of term(unit, values) over the units that are not padding. Padding must add zeros.
  template <typename Term>
  GRIDLSTM_DEVICE float mean(const Term& term) const {
    float sum = 0.0f;
    GRIDLSTM_ROLLED
    for (Index readout_unit = first_unit; readout_unit < E; readout_unit += kWarpUnits) {
      Quad values = {};
      term(readout_unit, values);
      sum += values[0] + values[1] + (values[2] + values[3]);
    }
    return sum_lanes(sum) * fast_reciprocal(4.0f * p.norm_hidden);
  }

  const ContextParams<void>& p;
  const Index N, E, parts, row, first_unit, unit;
};

// Every warp of a caption finds the LayerNorm's statistics for itself.
template <Precision P>
GRIDLSTM_KERNEL(kBlockWarps, 4)
void spatial_attention_context_fwd_kernel(GRIDLSTM_ARGUMENT(ContextParams<void>) p) {
  using Values = Buffer<P, true>;
  const ContextLane lane(p);
  if (lane.row >= p.rows) return;
  const auto read_out = [&](Index readout_unit, Quad& sum) {
    add_weighted(sum, lane.read_lines(readout_unit), [&](Quad& to, Index back, bool wanted) {
      CachedFloats{p.states}.load(to, lane.state(readout_unit, back), wanted);
      return 1.0f;
    });
  };
  float mean = 0.0f, scale = 1.0f;
  const auto centred = [&](Index readout_unit, Quad& values) {
    read_out(readout_unit, values);
    GRIDLSTM_UNROLL
    for (int u = 0; u < kQuadUnits; ++u)
      values[u] = readout_unit % p.hidden + u < p.norm_hidden ? values[u] - mean : 0.0f;
  };
  if (p.norm_weight) {
    mean = lane.mean(read_out);
    const float variance = lane.mean([&](Index readout_unit, Quad& values) {
      centred(readout_unit, values);
      for (float& value : values) value *= value;
    });
    scale = fast_reciprocal(sqrtf(variance + p.eps));
    if (lane.unit == 0) Floats{p.scale}.store_one(lane.row, scale);
  }
  if (lane.unit >= lane.E) return;

  Quad context = {};
  if (p.states) {
    centred(lane.unit, context);
    for (float& value : context) value *= scale;
    Floats{p.readout}.store(lane.row * lane.E + lane.unit, context);
  }
  if (p.norm_weight) {
    Quad weight;
    Values{p.norm_weight}.load(weight, lane.unit, true);
    GRIDLSTM_UNROLL
    for (int u = 0; u < kQuadUnits; ++u) context[u] *= weight[u];
    Values{p.norm_bias}.add(context, lane.unit, true);
  }
  const Index values = load_int(p.images, lane.row) * lane.N;
  add_weighted(context, p.values ? lane.N : 0, [&](Quad& to, Index cell, bool wanted) {
    Values{p.values}.load(to, (values + cell) * lane.E + lane.unit, wanted);
    return CachedFloats{p.alpha}.load_one(lane.row * lane.N + cell, wanted);
  });
  Values{p.context}.store(lane.row * lane.E + lane.unit, context);
}

// The first warps go back through the LayerNorm to the states, as laid out forward. Each of the
// others adds the values' share to the gradient of alpha, for kWarpCells cells of one caption.
template <Precision P>
GRIDLSTM_KERNEL(kBlockWarps, 4)
void spatial_attention_context_bwd_kernel(GRIDLSTM_ARGUMENT(ContextParams<void>) p) {
  using Values = Buffer<P, true>;
  const ContextLane lane(p);
  const Index N = lane.N, E = lane.E;
  if (lane.row >= p.rows) {
    const Index parts = ceil_div<Index>(N, kWarpCells), warp = warp_in_grid() - p.rows * lane.parts;
    const Index row = warp / parts, first = warp % parts * kWarpCells;
    if (row >= p.rows || !p.values) return;
    const float sum = sum_units(Values{p.values}, load_int(p.images, row) * N + first, N - first, E,
                                [&](int unit) {
                                  Quad d_context;
                                  Values{p.d_context}.load(d_context, row * E + unit, true);
                                  return [=](float value, int u) { return value * d_context[u]; };
                                });
    const Index cell = first + thread_index() % kWarpLanes;
    if (cell >= smaller(first + kWarpCells, N)) return;
    const Floats d_alpha{p.d_alpha};
    d_alpha.store_one(row * N + cell, d_alpha.load_one(row * N + cell, true) + sum);
    return;
  }
  if (!p.states) return;

  const auto times = [](Quad& values, auto buffer, Index offset) {
    Quad factors;
    buffer.load(factors, offset, true);
    GRIDLSTM_UNROLL
    for (int u = 0; u < kQuadUnits; ++u) values[u] *= factors[u];
  };
  const auto load_d_normalized = [&](Index readout_unit, Quad& values) {
    Values{p.d_context}.load(values, lane.row * E + readout_unit, true);
    if (p.norm_weight) times(values, Values{p.norm_weight}, readout_unit);
  };
  float mean = 0.0f, slope = 0.0f;
  if (p.norm_weight) {
    mean = lane.mean(load_d_normalized);
    slope = lane.mean([&](Index readout_unit, Quad& values) {
      load_d_normalized(readout_unit, values);
      times(values, CachedFloats{p.readout}, lane.row * E + readout_unit);
    });
  }
  if (lane.unit >= E) return;

  Quad d_state, readout;
  load_d_normalized(lane.unit, d_state);
  CachedFloats{p.readout}.load(readout, lane.row * E + lane.unit, p.norm_weight);
  const float scale = p.norm_weight ? CachedFloats{p.scale}.load_one(lane.row, true) : 1.0f;
  GRIDLSTM_UNROLL
  for (int u = 0; u < kQuadUnits; ++u)
    d_state[u] = (d_state[u] - mean - readout[u] * slope) * scale;
  for (Index back = 0; back < lane.lines(lane.unit); ++back) {
    Floats{p.states}.store(lane.state(lane.unit, back), d_state);
    if (!p.edges)
      for (float& value : d_state) value = 0.0f;
  }
}

// A warp takes kWarpUnits of one cell's key or value through all of its image's queries, so it owns
// every sum.
template <Precision P>
GRIDLSTM_KERNEL(kBlockWarps, 4)
void spatial_attention_memory_bwd_kernel(GRIDLSTM_ARGUMENT(MemoryGradientsParams<void>) p) {
  using Values = Buffer<P, true>;
  const Index key_parts = ceil_div<Index>(p.key_size, kWarpUnits);
  const Index parts = key_parts + (p.d_values ? ceil_div<Index>(p.value_size, kWarpUnits) : 0);
  const Index cell = warp_in_grid() / parts, part = warp_in_grid() % parts, image = cell / p.cells;
  const bool is_key = part < key_parts;
  const Index width = is_key ? p.key_size : p.value_size;
  const Index unit =
      (is_key ? part : part - key_parts) * kWarpUnits + thread_index() % kWarpLanes * kQuadUnits;
  if (image >= p.images || unit >= width) return;

  const Index first = load_int(p.starts, image), count = load_int(p.starts, image + 1) - first;
  const Values rows{is_key ? p.query : p.d_context};
  const CachedFloats weights{is_key ? p.d_scores : p.alpha};
  const auto load = [&](Quad& to, Index i, bool wanted) {
    const Index row = load_int(p.order, first + i, wanted);
    rows.load(to, row * width + unit, wanted);
    return weights.load_one(row * p.cells + cell % p.cells, wanted);
  };
  Quad total = {};
  if (!is_key) {
    add_weighted(total, count, load);
    return Floats{p.d_values}.store(cell * width + unit, total);
  }
  Quad key, weight, d_weight = {};
  Values{p.keys}.load(key, cell * width + unit, true);
  Values{p.weight}.load(weight, unit, true);
  for_quads(count, load, [&](float d_score, const Quad& query) {
    GRIDLSTM_UNROLL
    for (int u = 0; u < kQuadUnits; ++u) {
      const float squashed = tanh(key[u] + query[u]);
      total[u] += d_score * weight[u] * (1.0f - squashed * squashed);
      d_weight[u] += d_score * squashed;
    }
  });
  Floats{p.d_keys}.store(cell * width + unit, total);
  Floats{p.d_weight}.store(cell * width + unit, d_weight);
}

template <Precision P>
bool launch_attention_weights(const AttentionWeightsParams<void>& p, const Request& request) {
  if (request.backward) {
    const Index bands = ceil_div<Index>(p.key_size, kBandColumns);
    return launch_warps(&spatial_attention_bwd_kernel<P>, p, p.rows * bands, request);
  }
  const Index parts = ceil_div<Index>(p.cells, kWarpCells);
  launch_warps(&spatial_attention_scores_fwd_kernel<P>, p, p.rows * parts, request);
  return launch_warps(&spatial_attention_softmax_fwd_kernel<P>, p, p.rows, request);
}

template <Precision P>
bool launch_context(const ContextParams<void>& p, const Request& request) {
  const Index by_units = ceil_div<Index>(4 * p.hidden, kWarpUnits);
  if (!request.backward) {
    return launch_warps(&spatial_attention_context_fwd_kernel<P>, p, p.rows * by_units, request);
  }
  const Index by_cells = p.values ? ceil_div<Index>(p.grid_rows * p.grid_cols, kWarpCells) : 0;
  return launch_warps(&spatial_attention_context_bwd_kernel<P>, p, p.rows * (by_units + by_cells),
                      request);
}

template <Precision P>
bool launch_memory_gradients(const MemoryGradientsParams<void>& p, const Request& request) {
  const Index parts = ceil_div<Index>(p.key_size, kWarpUnits) +
                      (p.d_values ? ceil_div<Index>(p.value_size, kWarpUnits) : 0);
  return launch_warps(&spatial_attention_memory_bwd_kernel<P>, p, p.images * p.cells * parts,
                      request);
}

template <Precision P>
void add_spatial_attention(Launchers& launchers) {
  add_launcher<AttentionWeightsParams<void>, launch_attention_weights<P>>(launchers,
                                                                          "spatial_attention");
  add_launcher<ContextParams<void>, launch_context<P>>(launchers, "spatial_attention_context");
  add_launcher<MemoryGradientsParams<void>, launch_memory_gradients<P>>(launchers,
                                                                        "spatial_attention_memory");
}

}  // namespace gridlstm::cuda
