// Forms the gradients of grid_lstm_2d's weights. Each thread adds to sums of its own, which are
// added up at the end. So their last bits depend on the number of threads, and on nothing else.
#pragma once

#include "grid_lstm_2d_weights.h"
#include "reductions.h"

namespace gridlstm::GRIDLSTM_ISA::layer {

// The gradient of a weight: a^T b, where both have a row for each cell. It is kept panel by panel.
class OuterProducts {
 public:
  OuterProducts() = default;
  OuterProducts(Arena& arena, Index threads, Index height, Index cols)
      : threads_(threads),
        height_(height),
        cols_(cols),
        sums_(arena, threads, 1, size()),
        left_(arena, kPerWord > 1 ? threads : 0, words(kBlockCells), height),
        right_(arena, kPerWord > 1 ? threads : 0, words(kBlockCells), kPanelWidth) {}

  explicit operator bool() const { return threads_ > 0; }

  void clear(Index thread) const {
    if (*this) fill_zeros(sums_[thread].data, size());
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
      const Rows<float> sums = panel(thread, col);
      for_tiles(height_, [&](Index row, Index rows) {
        multiply_tile(rows, ceil_div(width, kLanes), transposed.from(row, 0), right, count,
                      sums.from(row, 0), sums.from(row, 0), upcoming.take(lines));
      });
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
    return {sums_[thread].data + col * height_, kPanelWidth};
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
  Matrices<float> sums_, left_, right_;
};

// The gradient of a bias: the sum of a row for each cell.
class RowSums {
 public:
  RowSums() = default;
  RowSums(Arena& arena, Index threads, Index cols)
      : threads_(threads), cols_(cols), sums_(arena, threads, 1, cols) {}

  explicit operator bool() const { return threads_ > 0; }

  void clear(Index thread) const {
    if (*this) fill_zeros(sums_[thread].data, cols_);
  }

  void add(Index thread, Rows<const Stored> rows, Index count) const {
    float* sums = sums_[thread].data;
    sum_rows(
        count, cols_, [&](Index i, Index col, Index n) { return load(rows.at(i, col), n); },
        [&](Index col, Index n, Vec sum) { store(sums + col, load(sums + col, n) + sum, n); });
  }

  // Adds up the threads' sums of some columns, in their order.
  const float* total(Range cols) const {
    for (Index thread = 1; thread < threads_; ++thread) {
      GRIDLSTM_ISA::add(sums_[0].at(0, cols.begin), sums_[thread].at(0, cols.begin), cols.size());
    }
    return sums_[0].at(0, cols.begin);
  }

 private:
  Index threads_ = 0, cols_ = 0;
  Matrices<float> sums_;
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
