// Walks over one patch of a stack in one direction, on one thread, for grid_lstm_2d.
//
// Each row and each column of an image has a *line*: its h, and then its c, which the cells update
// in place. Backward keeps their gradients there. A line is as long as both axes' units, and only
// its own axis's lanes count, so that every access is a whole vector.
#pragma once

#include "grid_lstm_2d_images.h"

namespace gridlstm::GRIDLSTM_ISA::layer {

// What forward leaves for backward, a row for each live cell, in the order of the sweep.
struct Saved {
  Rows<Stored> gates, h_in;
  Rows<float> c_in;
  bool streams;  // it is not read soon, and so is written past the caches

  static Saved in(const Units& units, Stored* gates, Stored* h_in, float* c_in, bool streams) {
    return {{gates, units.gates}, {h_in, units.padded}, {c_in, units.padded}, streams};
  }

  template <typename T>
  GRIDLSTM_INLINE void put(T* to, Vec value) const {
    streams ? stream(to, value) : store(to, value);
  }

  Saved from(Index row) const {
    return {gates.from(row, 0), h_in.from(row, 0), c_in.from(row, 0), streams};
  }

  // The same rows, from this one back to the first.
  Saved reversed() const {
    Saved back = *this;
    back.gates.stride *= -1, back.h_in.stride *= -1, back.c_in.stride *= -1;
    return back;
  }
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
        leftwards_(p.flips >> 2 * direction & 2),
        live_count(count_live_cells()) {}

 protected:
  static constexpr Index kMostSites = kBlockCells / 2;

  // Calls visit(sites, count) for the live cells, a part of a diagonal at a time. The lines that
  // start in this patch come from `entering`, and those that end go to `leaving`. Either may be
  // null.
  template <int Step, typename Visit>
  GRIDLSTM_INLINE void walk(float* entering, float* leaving, const Visit& visit) const {
    for_edge_lines(Step > 0, entering, [&](float* line, Index offset, const float* state) {
      fill_zeros(line, 2 * units.padded);
      if (!state) return;
      copy(line + offset, state, p.hidden);
      copy(line + units.padded + offset, state + p.hidden, p.hidden);
    });
    live_count > 0 ? walk_diagonals<Step>(visit) : clear_all_lines();
    if (!leaving) return;
    for_edge_lines(Step < 0, leaving, [&](const float* line, Index offset, float* state) {
      copy(state, line + offset, p.hidden);
      copy(state + p.hidden, line + units.padded + offset, p.hidden);
    });
  }

  // From a cell's row to that of the next cell to its side, which the next diagonal visits.
  Index sideways() const { return leftwards_ ? -1 : 1; }

  const Layer p;
  const Units units;
  const Index direction;

 private:
  template <int Step, typename Visit>
  GRIDLSTM_INLINE void walk_diagonals(const Visit& visit) const {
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
          Site& site = sites[count];  // in place, since a copy would wait for all earlier stores
          site.row = row[n * cell_step];
          site.lines[0] = row_line + n * line_step, site.lines[1] = col_line - n * line_step;
          site.row == kMasked ? clear_lines(site) : void(++count);
          if (count == kMostSites) visit(sites, count), count = 0;
        }
      });
      if (count > 0) visit(sites, count);
    });
  }

  Index count_live_cells() const {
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

  // As a walk over a patch of padding would leave them.
  void clear_all_lines() const {
    for (Index image = 0; image < live_.images.size(); ++image) {
      fill_zeros(line(image, patch_.rows.begin), patch_.rows.size() * lines_.stride);
      fill_zeros(line(image, p.rows + patch_.cols.begin), patch_.cols.size() * lines_.stride);
    }
  }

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

 protected:
  const Index live_count;
};

}  // namespace gridlstm::GRIDLSTM_ISA::layer
