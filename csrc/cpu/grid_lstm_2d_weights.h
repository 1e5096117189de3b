// Packs the weights of grid_lstm_2d, with a cell's gates in the order of `Units`.
#pragma once

#include "grid_lstm_2d_plan.h"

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

}  // namespace gridlstm::GRIDLSTM_ISA::layer
