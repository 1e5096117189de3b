// Packs the weights of grid_lstm_2d, and sums their gradients. In both, a cell's gates are in the
// order of `Units`.
#pragma once

#include "grid_lstm_2d_plan.h"
#include "reductions.h"

namespace gridlstm::GRIDLSTM_ISA::layer {

// What the readout reads: h|h' of every direction.
inline Index feature_count(const Layer& p) { return p.directions * 2 * p.hidden; }

// A right-hand matrix in the workspace, or none.
struct Packed {
  PanelsOf<float> panels{};

  Packed() = default;
  Packed(Arena& arena, Index depth, Index cols)
      : panels{arena.take<float>(panels_size(depth, cols)), depth} {}

  explicit operator bool() const { return panels.depth > 0; }
};

// c = a (height, depth) times b, plus the row `start` if there is one. A panel stays in L1 while
// the rows pass, and the tiles share out the prefetches.
template <typename Out>
void multiply(Rows<const Stored> a, const Packed& b, Index height, Index cols, const float* start,
              Rows<Out> c, Upcoming upcoming = {}) {
  const Index tiles = ceil_div(height, kTileRows) * ceil_div(cols, kPanelWidth);
  const Index lines = ceil_div(upcoming.size(), tiles);
  for (Index col = 0; col < cols; col += kPanelWidth) {
    for (Index row = 0; row < height; row += kTileRows) {
      multiply_any_tile(min(kTileRows, height - row), min(kPanelWidth, cols - col), a.from(row, 0),
                        b.panels.panel(0, col), b.panels.depth,
                        Rows<const float>{start, 0}.from(0, col), c.from(row, col),
                        upcoming.take(lines));
    }
  }
}

// Each weight as the products of forward read it, or of backward, or both.
class Weights {
 public:
  struct Both {
    Packed forward, backward;
  };

  Both input, recurrent[4], readout;
  Rows<float> bias;  // of each direction
  float* bias_out;

  Weights(const Layer& p, Arena& arena, Index threads, bool forward, bool backward)
      : p(p), units(p.hidden), rows_(arena, threads, kPanelWidth, max(p.channels, units.count)) {
    const auto reserve = [&](Both& weight, Index inputs, Index outputs, bool fwd, bool bwd) {
      if (fwd) weight.forward = {arena, inputs, outputs};
      if (bwd) weight.backward = {arena, outputs, inputs};
    };
    reserve(input, p.channels, units.gates, forward, backward && p.d_x);
    for (Index d = 0; d < p.directions; ++d) {
      reserve(recurrent[d], units.count, units.gates, forward, backward);
    }
    if (p.weight_out) reserve(readout, feature_count(p), p.out_channels, !backward, backward);
    bias = arena.take<float>(p.directions, units.gates);
    bias_out = p.bias_out ? arena.take<float>(p.out_channels) : nullptr;
  }

  // The threads call this together.
  void pack(Index thread, Index threads) const {
    const Range vectors = share(units.vectors, thread, threads);
    for (Index vector = vectors.begin; vector < vectors.end; ++vector) {
      pack_gates(input, {p.weight_ih, p.channels}, vector, rows_[thread]);
    }
    const Range items = share(p.directions * units.vectors, thread, threads);
    for (Index item = items.begin; item < items.end; ++item) {
      const Index d = item / units.vectors, vector = item % units.vectors;
      const Index first_row = d * kGates * units.count;
      const Rows<const Stored> weight_hh{p.weight_hh, units.count};
      pack_gates(recurrent[d], weight_hh.from(first_row, 0), vector, rows_[thread]);
      float* to = bias.at(d, vector * kPanelWidth);
      fill_zeros(to, kPanelWidth);
      for_gate_runs(units, vector, [&](Index column, Index row, Index count) {
        copy(to + column, p.bias + first_row + row, count);
      });
    }
    const Range outputs = share(p.out_channels, thread, threads, kPanelWidth);
    if (!p.weight_out || outputs.size() == 0) return;
    const Rows<const Stored> weight_out{p.weight_out, feature_count(p)};
    pack_outputs(readout, weight_out.from(outputs.begin, 0), feature_count(p), outputs);
    if (bias_out) copy(bias_out + outputs.begin, p.bias_out + outputs.begin, outputs.size());
  }

  // Calls visit(column, row, count) for the runs of a vector's gates: where each starts in the
  // vector's panel, and among the (2,4H) rows of a weight.
  template <typename Visit>
  static void for_gate_runs(const Units& units, Index vector, const Visit& visit) {
    for (Index axis = 0; axis < 2; ++axis) {
      const Range lanes = units.lanes(vector, axis);
      for (Index gate = 0; lanes.size() > 0 && gate < kGates; ++gate) {
        visit(gate * kLanes + lanes.begin, units.weight_row(vector, axis, gate, lanes.begin),
              lanes.size());
      }
    }
  }

 private:
  // `rows` holds a row of weights for each of `outputs`.
  static void pack_outputs(const Both& to, Rows<const Stored> rows, Index inputs, Range outputs) {
    const Strided<const Stored> matrix{rows.data, rows.stride, 1};
    if (to.forward) {
      pack_panels(to.forward.panels.from(0, outputs.begin), matrix.transposed(), inputs,
                  outputs.size());
    }
    if (to.backward) {
      pack_panels(to.backward.panels.from(outputs.begin, 0), matrix, outputs.size(), inputs);
    }
  }

  void pack_gates(const Both& to, Rows<const Stored> weight, Index vector,
                  Rows<Stored> in_order) const {
    if (!to.forward && !to.backward) return;
    if ((vector + 1) * kLanes > units.count) {
      fill_zeros(in_order.data, kPanelWidth * in_order.stride);
    }
    for_gate_runs(units, vector, [&](Index column, Index row, Index count) {
      for (Index i = 0; i < count; ++i) copy(in_order[column + i], weight[row + i], weight.stride);
    });
    pack_outputs(to, in_order, weight.stride, {vector * kPanelWidth, (vector + 1) * kPanelWidth});
  }

  const Layer& p;
  const Units units;
  const Matrices<Stored> rows_;
};

// The gradient of a weight and of its bias: for all cells, a^T b and the sum of the rows of one of
// them. Each thread adds to sums of its own, which are kept panel by panel, with the bias last.
class OuterProducts {
 public:
  OuterProducts() = default;
  OuterProducts(Arena& arena, Index threads, Index height, Index cols)
      : threads_(threads),
        height_(height),
        cols_(cols),
        sums_(arena.take<float>(threads, size())),
        left_(arena, kPerWord > 1 ? threads : 0, words(kBlockCells), height),
        right_(arena, kPerWord > 1 ? threads : 0, words(kBlockCells), kPanelWidth) {}

  explicit operator bool() const { return threads_ > 0; }

  void clear(Index thread) const {
    if (*this) fill_zeros(sums_[thread], size());
  }

  // For up to kBlockCells rows of a and b. Both must be readable up to a whole vector.
  void add(Index thread, Rows<const Stored> a, Rows<const Stored> b, Index count,
           Upcoming upcoming = {}) const {
    const Rows<const float> left = in_words(a, count, height_, left_[thread]);
    const Columns transposed{reinterpret_cast<const Stored*>(left.data), left.stride};
    const Index tiles = ceil_div(height_, kTileRows) * ceil_div(cols_, kPanelWidth);
    const Index lines = ceil_div(upcoming.size(), tiles);
    for (Index col = 0; col < cols_; col += kPanelWidth) {
      const Index width = min(kPanelWidth, cols_ - col);
      const Rows<const float> right = in_words(b.from(0, col), count, width, right_[thread]);
      for (Index row = 0; row < height_; row += kTileRows) {
        const Rows<float> sums = panel(thread, col).from(row, 0);
        multiply_tile(min(kTileRows, height_ - row), ceil_div(width, kLanes),
                      transposed.from(row, 0), right, count, sums, sums, upcoming.take(lines));
      }
    }
  }

  // Adds up the threads' sums of one panel, in their order.
  Rows<const float> total(Index col) const {
    for (Index thread = 1; thread < threads_; ++thread) {
      GRIDLSTM_ISA::add(panel(0, col).data, panel(thread, col).data, height_ * kPanelWidth);
    }
    return panel(0, col);
  }

 private:
  Index size() const { return height_ * round_up(cols_, kPanelWidth); }

  Rows<float> panel(Index thread, Index col) const {
    return {sums_[thread] + col * height_, kPanelWidth};
  }

  // The product's sum runs over the rows, so a word joins two rows of bfloat16.
  static Rows<const float> in_words(Rows<const Stored> rows, Index count, Index cols,
                                    Rows<float> room) {
    if constexpr (kPerWord == 1) return {reinterpret_cast<const float*>(rows.data), rows.stride};
    for (Index k = 0; k < count; k += kPerWord) {
      for (Index col = 0; col < cols; col += kLanes) {
        const Strided<const Stored> from{rows.data + col, rows.stride, 1};
        store(room.at(k / kPerWord, col), row_of_words(from, k, count, kLanes));
      }
    }
    return room;
  }

  Index threads_ = 0, height_ = 0, cols_ = 0;
  Rows<float> sums_;
  Matrices<float> left_, right_;
};

// The gradient of a bias. Each thread adds to a sum of its own.
class RowSums {
 public:
  RowSums() = default;
  RowSums(Arena& arena, Index threads, Index cols)
      : threads_(threads), cols_(cols), sums_(arena.take<float>(threads, cols)) {}

  explicit operator bool() const { return threads_ > 0; }

  void clear(Index thread) const {
    if (*this) fill_zeros(sums_[thread], cols_);
  }

  void add(Index thread, Rows<const Stored> rows, Index count) const {
    float* sums = sums_[thread];
    sum_rows(
        count, cols_, [&](Index i, Index col, Index n) { return load(rows.at(i, col), n); },
        [&](Index col, Index n, Vec sum) { store(sums + col, load(sums + col, n) + sum, n); });
  }

  // Adds up the threads' sums of some columns, in their order.
  const float* total(Range cols) const {
    for (Index thread = 1; thread < threads_; ++thread) {
      GRIDLSTM_ISA::add(sums_.at(0, cols.begin), sums_.at(thread, cols.begin), cols.size());
    }
    return sums_.at(0, cols.begin);
  }

 private:
  Index threads_ = 0, cols_ = 0;
  Rows<float> sums_;
};

// The gradients that the caller asks for.
class WeightGradients {
 public:
  OuterProducts input, recurrent[4], readout;  // the first two are transposed
  RowSums bias[4], bias_out;

  WeightGradients(const Layer& p, Arena& arena, Index threads) : p(p), units(p.hidden) {
    if (p.d_weight_ih) input = {arena, threads, p.channels, units.gates};
    for (Index d = 0; d < p.directions; ++d) {
      if (p.d_weight_hh) recurrent[d] = {arena, threads, units.count, units.gates};
      if (p.d_bias) bias[d] = {arena, threads, units.gates};
    }
    if (p.d_weight_out) readout = {arena, threads, p.out_channels, feature_count(p)};
    if (p.d_bias_out) bias_out = {arena, threads, p.out_channels};
  }

  void clear(Index thread) const {
    input.clear(thread), readout.clear(thread), bias_out.clear(thread);
    for (Index d = 0; d < p.directions; ++d) recurrent[d].clear(thread), bias[d].clear(thread);
  }

  // Writes the totals to the caller's buffers. The threads call this together.
  void store_totals(Index thread, Index threads) const {
    const Range vectors = share(units.vectors, thread, threads);
    for (Index vector = vectors.begin; input && vector < vectors.end; ++vector) {
      store_gates(input, vector, {p.d_weight_ih, p.channels});
    }
    const Range items = share(p.directions * units.vectors, thread, threads);
    for (Index item = items.begin; item < items.end; ++item) {
      store_direction(item / units.vectors, item % units.vectors);
    }
    const Index features = feature_count(p);
    const Range cols = share(features, thread, threads, kPanelWidth);
    for (Index col = cols.begin; readout && col < cols.end; col += kPanelWidth) {
      const Rows<const float> total = readout.total(col);
      for (Index row = 0; row < p.out_channels; ++row) {
        copy(p.d_weight_out + row * features + col, total[row], min(kPanelWidth, features - col));
      }
    }
    if (bias_out && thread == 0) {
      copy(p.d_bias_out, bias_out.total({0, p.out_channels}), p.out_channels);
    }
  }

 private:
  void store_gates(const OuterProducts& sums, Index vector, Rows<float> to) const {
    const Rows<const float> total = sums.total(vector * kPanelWidth);
    Weights::for_gate_runs(units, vector, [&](Index column, Index row, Index count) {
      copy_transposed(to.from(row, 0), total.from(0, column), to.stride, count);
    });
  }

  void store_direction(Index d, Index vector) const {
    const Index first_row = d * kGates * units.count;
    if (recurrent[d]) {
      store_gates(recurrent[d], vector, {p.d_weight_hh + first_row * units.count, units.count});
    }
    if (!bias[d]) return;
    const float* total = bias[d].total({vector * kPanelWidth, (vector + 1) * kPanelWidth});
    Weights::for_gate_runs(units, vector, [&](Index column, Index row, Index count) {
      copy(p.d_bias + first_row + row, total + column, count);
    });
  }

  const Layer& p;
  const Units units;
};

}  // namespace gridlstm::GRIDLSTM_ISA::layer
