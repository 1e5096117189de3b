// Sweeps one patch of a stack in one direction, on one thread, for grid_lstm_2d.
//
// Each row and each column of an image has a *line*: its h, and then its c, which the cells update
// in place. Backward keeps their gradients there. A line is as long as both axes' units, and only
// its own axis's lanes count, so that every access is a whole vector.
#pragma once

#include "grid_lstm_2d_images.h"
#include "grid_lstm_2d_weights.h"

namespace gridlstm::GRIDLSTM_ISA::layer {

// What forward leaves for backward, a row for each live cell, in the order of the sweep.
struct Saved {
  Rows<Stored> gates, h_in;
  Rows<float> c_in;
  bool streams;  // it is not read soon, and so is written past the caches

  Saved(const Units& units, Stored* gates, Stored* h_in, float* c_in, bool streams)
      : gates{gates, units.gates},
        h_in{h_in, units.padded},
        c_in{c_in, units.padded},
        streams(streams) {}

  template <typename T>
  GRIDLSTM_INLINE void put(T* to, Vec value) const {
    streams ? stream(to, value) : store(to, value);
  }

  Saved from(Index row) const {
    Saved rest = *this;
    rest.gates = gates.from(row, 0), rest.h_in = h_in.from(row, 0), rest.c_in = c_in.from(row, 0);
    return rest;
  }

  // The same rows, from this one back to the first.
  Saved reversed() const {
    Saved back = *this;
    back.gates.stride *= -1, back.h_in.stride *= -1, back.c_in.stride *= -1;
    return back;
  }
};

// Collects cache lines for a product to fetch. It drops those that it has no room for.
class LineList {
 public:
  template <typename T>
  GRIDLSTM_INLINE void add(const T* first, Index count) {
    constexpr Index kLine = kLineFloats * sizeof(float) / sizeof(T);
    if (size_ + ceil_div(count, kLine) > kMostLines) return;
    for (Index i = 0; i < count; i += kLine) lines_[size_++] = first + i;
  }

  Prefetches prefetches() const { return {lines_, size_}; }

 private:
  static constexpr Index kMostLines = 1024;

  const void* lines_[kMostLines];
  Index size_ = 0;
};

// A live cell: its row in the stack's buffers, and its two lines.
struct Site {
  Index row;
  float* lines[2];
};

// One vector of units, and how it lies in a cell's lines.
class UnitVector {
 public:
  const Index unit, count;

  GRIDLSTM_INLINE UnitVector(const Units& units, Index vector)
      : unit(vector * kLanes),
        count(units.count - unit),
        axis_(unit >= units.hidden),
        horizontal_lanes_(axis_ ? kLanes : min(units.hidden - unit, kLanes)) {}

  // `part` is 0 for h, and the padded number of units for c.
  GRIDLSTM_INLINE Vec load_from(const Site& site, Index part) const {
    const Vec first = load(site.lines[axis_] + part + unit);
    if (__builtin_expect(horizontal_lanes_ == kLanes, 1)) return first;
    return join(first, horizontal_lanes_, load(site.lines[1] + part + unit));
  }

  GRIDLSTM_INLINE void store_to(const Site& site, Index part, Vec value) const {
    store(site.lines[axis_] + part + unit, value);
    if (__builtin_expect(horizontal_lanes_ < kLanes, 0)) store(site.lines[1] + part + unit, value);
  }

 private:
  const Index axis_, horizontal_lanes_;
};

// Calls visit(first, height) for tiles that cover `count` rows. None is left with only one or two,
// whose sums would wait for each other.
template <typename Visit>
GRIDLSTM_INLINE void for_tiles(Index count, const Visit& visit) {
  for (Index first = 0, height; first < count; first += height) {
    const Index left = count - first;
    height = left > kTileRows && left <= kTileRows + 2 ? kTileRows - 2 : min(left, kTileRows);
    visit(first, height);
  }
}

// Walks a patch by anti-diagonals, from its corner or, in reverse, back to it.
class PatchWalk {
 public:
  PatchWalk(const Layer& p, const LiveCells& live, Index direction, const Patch& patch,
            Rows<float> lines)
      : p(p),
        units(p.hidden),
        direction(direction),
        live_(live),
        patch_(patch),
        lines_(lines),
        upwards_(p.flips >> 2 * direction & 1),
        leftwards_(p.flips >> 2 * direction & 2) {}

 protected:
  static constexpr Index kMostSites = kBlockCells / 2;

  // Calls visit(sites, count) for the live cells, a part of a diagonal at a time. `states` is the
  // caller's, or null: the lines that start in this patch come from it, and those that end go back.
  template <int Step, typename Visit>
  GRIDLSTM_INLINE void walk(float* entering, float* leaving, const Visit& visit) const {
    for_edge_lines(Step > 0, entering, [&](float* line, Index offset, const float* state) {
      fill_zeros(line, 2 * units.padded);
      if (!state) return;
      copy(line + offset, state, p.hidden);
      copy(line + units.padded + offset, state + p.hidden, p.hidden);
    });
    const Index height = patch_.rows.size(), width = patch_.cols.size();
    // From a cell to the next one on its diagonal.
    const Index cell_step = Step * (cell_at(0, 1, 0) - cell_at(0, 0, 1));
    const Index line_step = Step * lines_.stride;
    Site sites[kMostSites];
    for_range<Step>({0, height + width - 1}, [&](Index k) {
      Index count = 0;
      const Index top = max(k - width + 1, 0), length = min(k + 1, height) - top;
      const Index down = Step > 0 ? top : top + length - 1;
      const Index i = patch_.rows.begin + down, j = patch_.cols.begin + k - down;
      for_range<Step>({0, live_.images.size()}, [&](Index image) {
        const Index* row = &live_.row_of[cell_at(image, i, j)];
        float *row_line = line(image, i), *col_line = line(image, p.rows + j);
        for (Index n = 0; n < length; ++n) {
          const Site site{row[n * cell_step], {row_line + n * line_step, col_line - n * line_step}};
          site.row == kMasked ? clear_lines(site) : void(sites[count++] = site);
          if (count == kMostSites) visit(sites, count), count = 0;
        }
      });
      if (count > 0) visit(sites, count);
    });
    if (!leaving) return;
    for_edge_lines(Step < 0, leaving, [&](const float* line, Index offset, float* state) {
      copy(state, line + offset, p.hidden);
      copy(state + p.hidden, line + units.padded + offset, p.hidden);
    });
  }

  Index live_count() const {
    if (!p.mask) return live_.images.size() * patch_.rows.size() * patch_.cols.size();
    Index count = 0;
    for (Index image = 0; image < live_.images.size(); ++image) {
      for (Index i = patch_.rows.begin; i < patch_.rows.end; ++i) {
        for (Index j = patch_.cols.begin; j < patch_.cols.end; ++j) {
          count += live_.row_of[cell_at(image, i, j)] != kMasked;
        }
      }
    }
    return count;
  }

  // From a cell's row to that of the next cell to its side, which the next diagonal visits.
  Index sideways() const { return leftwards_ ? -1 : 1; }

  const Layer& p;
  const Units units;
  const Index direction;

 private:
  template <int Step, typename Visit>
  static GRIDLSTM_INLINE void for_range(Range range, const Visit& visit) {
    for (Index n = 0; n < range.size(); ++n) visit(Step > 0 ? range.begin + n : range.end - 1 - n);
  }

  Index image_row(Index i) const { return upwards_ ? p.rows - 1 - i : i; }
  Index image_col(Index j) const { return leftwards_ ? p.cols - 1 - j : j; }

  Index cell_at(Index image, Index i, Index j) const {
    return (image * p.rows + image_row(i)) * p.cols + image_col(j);
  }

  float* line(Index image, Index index) const { return lines_[image * (p.rows + p.cols) + index]; }

  void clear_lines(const Site& site) const {
    for (Index vector = 0; vector < units.vectors; ++vector) {
      const UnitVector v(units, vector);
      v.store_to(site, 0, Vec{}), v.store_to(site, units.padded, Vec{});
    }
  }

  // Calls visit(line, offset of its units, its h|c in `states`) for the patch's lines that reach
  // the grid's edges: those at the direction's corner, or those across from it.
  template <typename Visit>
  void for_edge_lines(bool at_corner, float* states, const Visit& visit) const {
    const Rows<float> all{states, units.count};
    const auto reaches = [&](Range range, Index size) {
      return at_corner ? range.begin == 0 : range.end == size;
    };
    for (Index image = 0; image < live_.images.size(); ++image) {
      const Index first = (direction * p.samples + live_.images.begin + image) * (p.rows + p.cols);
      for (Index i = patch_.rows.begin; reaches(patch_.cols, p.cols) && i < patch_.rows.end; ++i) {
        visit(line(image, i), 0, all.from(first + image_row(i), 0).data);
      }
      for (Index j = patch_.cols.begin; reaches(patch_.rows, p.rows) && j < patch_.cols.end; ++j) {
        visit(line(image, p.rows + j), p.hidden, all.from(first + p.rows + image_col(j), 0).data);
      }
    }
  }

  const LiveCells live_;
  const Patch patch_;
  const Rows<float> lines_;
  const bool upwards_, leftwards_;
};

class PatchForward : public PatchWalk {
 public:
  using PatchWalk::PatchWalk;

  // Leaves each cell's h|h' in `features`, and what backward needs in `saved`, if they have data.
  // `h_in` is room for a row of h|h' for each cell of a block.
  void run(const Weights& weights, Rows<const float> projected, Rows<Stored> features, Saved saved,
           float* leaving, Rows<Stored> h_in) const {
    const Panels recurrent = weights.recurrent[direction].forward.panels;
    features = features.from(0, direction * units.count);
    walk<1>(p.states, leaving, [&](const Site* sites, Index count) __attribute__((noinline)) {
      // The gates overwrite the lines one vector at a time, so the product reads a copy.
      for (Index vector = 0; vector < units.vectors; ++vector) {
        const UnitVector v(units, vector);
        for (Index i = 0; i < count; ++i) store(h_in.at(i, v.unit), v.load_from(sites[i], 0));
      }
      if (saved.gates.data) save_inputs(sites, count, saved);
      for (Index vector = 0; vector < units.vectors; ++vector) {
        const Index col = vector * kPanelWidth;
        const Rows<const float> bias{weights.bias.at(direction, col), 0};
        alignas(64) float sums[kMostSites * kPanelWidth];
        for_tiles(count, [&](Index first, Index height) {
          for (Index i = first; i < first + height; ++i) {  // they arrive during the product
            prefetch_run(projected.at(sites[i].row, col), kPanelWidth);
            if (features.data) prefetch_run(features.at(sites[i].row, vector * kLanes), kLanes);
          }
          multiply_tile(height, kPanelVectors, h_in.from(first, 0), recurrent.panel(0, col),
                        units.count, bias, Rows<float>{sums, kPanelWidth}.from(first, 0));
        });
        run_gates(sites, count, {units, vector}, sums, projected.from(0, col), features, saved);
      }
      saved = saved.from(count);
    });
    if (saved.streams) finish_streams();
  }

 private:
  GRIDLSTM_INLINE void save_inputs(const Site* sites, Index count, Saved saved) const {
    const Units units = this->units;
    for (Index i = 0; i < count; ++i) {
      for (Index vector = 0; vector < units.vectors; ++vector) {
        const UnitVector v(units, vector);
        saved.put(saved.h_in.at(i, v.unit), v.load_from(sites[i], 0));
        saved.put(saved.c_in.at(i, v.unit), v.load_from(sites[i], units.padded));
      }
    }
  }

  // c for all rows, and then h. In one loop, each row's two activations would wait for each other.
  GRIDLSTM_INLINE void run_gates(const Site* sites, Index height, UnitVector v, const float* sums,
                                 Rows<const float> projected, Rows<Stored> features,
                                 Saved saved) const {
    const Index c_part = units.padded;
    Vec c[kMostSites], o[kMostSites];
    for (Index i = 0; i < height; ++i) {
      const Site& site = sites[i];
      const float* inputs = projected[site.row];
      Vec gates[kGates];
      GRIDLSTM_UNROLL
      for (int g = 0; g < kGates; ++g) {
        gates[g] = load(sums + i * kPanelWidth + g * kLanes) + load(inputs + g * kLanes);
      }
      const Vec c_in = v.load_from(site, c_part);
      c[i] = LstmCell::forward(gates, c_in, 0.0f), o[i] = gates[LstmCell::kOutputGate];
      v.store_to(site, c_part, c[i]);
      if (!saved.gates.data) continue;
      GRIDLSTM_UNROLL
      for (int g = 0; g < kGates; ++g) {
        const Vec encoded = encode_gate(gates[g], LstmCell::is_tanh(g));
        saved.put(saved.gates.at(i, kGates * v.unit + g * kLanes), encoded);
      }
    }
    for (Index i = 0; i < height; ++i) {
      const Vec h = gated_output(o[i], c[i]);
      v.store_to(sites[i], 0, h);
      if (features.data) store(features.at(sites[i].row, v.unit), h, v.count);
    }
  }
};

// Where backward leaves the gates' gradients, for the sums over cells.
struct GateGradients {
  Rows<float> d_projected;  // a row for each live cell; may have no data
  bool adds;                // to what an earlier direction left there
  Rows<Stored> waiting;     // kBlockCells rows, until they have joined the weights' gradients
};

class PatchBackward : public PatchWalk {
 public:
  using PatchWalk::PatchWalk;

  // `features` holds the gradients of the cells' h|h', and is left with h|h' themselves.
  void run(const Weights& weights, Saved saved, Rows<Stored> features, GateGradients to,
           const WeightGradients& sums, Index thread) const {
    const Panels recurrent = weights.recurrent[direction].backward.panels;
    features = features.from(0, direction * units.count);
    if (const Index count = live_count()) saved = saved.from(count - 1).reversed();
    Index waiting = 0;
    const auto add_to_sums = [&] {
      if (waiting == 0) return;
      if (const auto& sum = sums.recurrent[direction]) {
        sum.add(thread, saved.h_in, to.waiting, waiting);
      }
      if (const auto& sum = sums.bias[direction]) sum.add(thread, to.waiting, waiting);
      saved = saved.from(waiting), waiting = 0;
    };
    walk<-1>(p.d_states, p.d_states, [&](const Site* sites, Index count) __attribute__((noinline)) {
      if (waiting + count > kBlockCells) add_to_sums();
      const Rows<Stored> d_gates = to.waiting.from(waiting, 0);
      for (Index vector = 0; vector < units.vectors; ++vector) {
        run_gates(sites, count, {units, vector}, saved.from(waiting), features, to, d_gates);
      }
      for_tiles(count, [&](Index first, Index height) {
        LineList later;  // of the saved rows, which lie in falling order
        const Saved rows = saved.from(waiting + kMostSites + first + height - 1);
        later.add(rows.gates.data, height * units.gates);
        later.add(rows.c_in.data, height * units.padded);
        later.add(rows.h_in.data, height * units.padded);
        for (Index i = first; i < first + height; ++i) {
          const Index row = sites[i].row - sideways();
          prefetch_run(features[row], units.count);
          if (to.d_projected.data) prefetch_run(to.d_projected[row], units.gates);
        }
        pass_back(sites + first, height, d_gates.from(first, 0), recurrent, later.prefetches());
      });
      waiting += count;
    });
    add_to_sums();
  }

 private:
  GRIDLSTM_INLINE void run_gates(const Site* sites, Index height, UnitVector v, Saved saved,
                                 Rows<Stored> features, GateGradients to,
                                 Rows<Stored> d_gates) const {
    const Index c_part = units.padded, col = kGates * v.unit;
    for (Index i = 0; i < height; ++i) {
      const Site& site = sites[i];
      Stored* feature = features.at(site.row, v.unit);
      CellGradients d;
      d.h = v.load_from(site, 0) + load(feature, v.count), d.c = v.load_from(site, c_part);
      Vec gates[kGates];
      restore_gates<LstmCell>(gates, saved.gates.at(i, col), kLanes, kLanes);
      const Vec c_in = load(saved.c_in.at(i, v.unit));
      const Vec h = gated_output(gates[LstmCell::kOutputGate], LstmCell::memory(gates, c_in));
      LstmCell::backward(gates, c_in, 0.0f, d);
      store(feature, h, v.count);
      v.store_to(site, c_part, d.c);
      GRIDLSTM_UNROLL
      for (int g = 0; g < kGates; ++g) store(d_gates.at(i, col + g * kLanes), gates[g]);
      if (!to.d_projected.data) continue;
      float* sum = to.d_projected.at(site.row, col);
      GRIDLSTM_UNROLL
      for (int g = 0; g < kGates; ++g) {
        store(sum + g * kLanes, to.adds ? load(sum + g * kLanes) + gates[g] : gates[g]);
      }
    }
  }

  // From the gates' gradients to those of the h|h' that the cells read.
  GRIDLSTM_INLINE void pass_back(const Site* sites, Index height, Rows<const Stored> d_gates,
                                 Panels recurrent, Prefetches ahead) const {
    for (Index first = 0; first < units.vectors; first += kPanelVectors) {
      const Index vectors = min(kPanelVectors, units.vectors - first);
      alignas(64) float sums[kTileRows * kPanelWidth];
      const Rows<float> d_h{sums, kPanelWidth};
      multiply_tile(height, vectors, d_gates, recurrent.panel(0, first * kLanes), units.gates, {},
                    d_h, ahead.take(words(units.gates)));
      for (Index vector = 0; vector < vectors; ++vector) {
        const UnitVector v(units, first + vector);
        for (Index i = 0; i < height; ++i) v.store_to(sites[i], 0, load(d_h.at(i, vector * kLanes)));
      }
    }
  }
};

}  // namespace gridlstm::GRIDLSTM_ISA::layer
