// Walks the grids by anti-diagonals and shares their cells among threads.
//
// No two cells of a diagonal lie in the same row or column, so each updates its row's and its
// column's entry of `states` in place, and the threads need one barrier a diagonal.
//
// *Sweep order* runs over diagonals, then down each diagonal, then over samples. What forward saves
// is in that order, so backward streams it, and the cells on an edge of the grid lie together.
#pragma once

#include "../common/grid_lstm.h"
#include "cells.h"
#include "pass.h"
#include "tile.h"

namespace gridlstm::GRIDLSTM_ISA {

using Sweep = SweepParams<Stored>;

// Cells that share one pass over the weights. Their inputs stay in L2 meanwhile.
constexpr Index kBlockCells = 16 * kTileRows;

// One vector of hidden units on one axis. The packed weights keep its gates side by side.
struct Group {
  Index axis, unit, count;

  static Index total(Index hidden) { return 2 * ceil_div(hidden, kLanes); }

  static Group at(Index index, Index hidden) {
    const Index per_axis = total(hidden) / 2, axis = index >= per_axis;
    const Index unit = (index - axis * per_axis) * kLanes;
    return {axis, unit, min(hidden - unit, kLanes)};
  }

  // Where it starts in a cell's saved gates. Its G gates lie side by side there too, `count` apart.
  Index saved_gates(Index G, Index hidden) const { return (axis * hidden + unit) * G; }

  // Whether it is the first of its cache line. The others find theirs fetched.
  bool starts_line() const { return unit % (kLineFloats * kPerWord) == 0; }
};

// A set of the two axes: bit 0 is the horizontal one, and bit 1 the vertical.
using Axes = unsigned;

// The cells of all samples on one anti-diagonal.
struct Diagonal {
  Index index, top;  // `top` is how far down its first cell lies
  Range cells;       // in sweep order

  static Index count(const Sweep& p) { return p.rows + p.cols - 1; }
  static Diagonal first(const Sweep& p) { return {0, 0, {0, p.samples}}; }

  static Diagonal last(const Sweep& p) {
    const Index end = p.samples * p.rows * p.cols;
    return {count(p) - 1, p.rows - 1, {end - p.samples, end}};
  }

  // The next one for a `step` of 1, and the one before for -1.
  Diagonal neighbour(const Sweep& p, int step) const {
    const Index k = index + step, top = max(0, k - p.cols + 1);
    const Index size = (min(k, p.rows - 1) - top + 1) * p.samples;
    const Index begin = step > 0 ? cells.end : cells.begin - size;
    return {k, top, {begin, begin + size}};
  }
};

// Where one cell's data lies. The indices count cells, not floats.
struct Site {
  Index cell;        // in (N, R, S): mask and alpha
  Index projected;   // in (images, R, S)
  Index saved;       // in (D, sweep order): gates, h_in and c_in
  Index out;         // in (N, R, S) or (N, R, S, D)
  float* states[2];  // h|c of its row and of its column
  bool live;         // not masked
  float alpha;
  Axes inputs, outputs;  // those whose h may be other than zero, and those whose results are read
};

inline Site locate(const Sweep& p, Index direction, const Diagonal& diagonal, Index position) {
  const Index along = position - diagonal.cells.begin, sample = along % p.samples;
  const Index i = diagonal.top + along / p.samples, j = diagonal.index - i;
  const unsigned flips = p.flips >> 2 * direction;
  const Index row = flips & 1 ? p.rows - 1 - i : i;
  const Index col = flips & 2 ? p.cols - 1 - j : j;
  const Index area = p.rows * p.cols, within = row * p.cols + col;
  const Index cell = sample * area + within;
  const Index image = p.images ? p.images[sample] : sample / p.samples_per_image;
  float* states = p.states + (direction * p.samples + sample) * (p.rows + p.cols) * 2 * p.hidden;
  const Axes passed_on = Axes{j < p.cols - 1} | Axes{i < p.rows - 1} << 1;
  return {cell,
          image * area + within,
          direction * p.samples * area + position,
          p.stacked ? cell * p.directions + direction : cell,
          {states + row * 2 * p.hidden, states + (p.rows + col) * 2 * p.hidden},
          !p.mask || p.mask[cell],
          p.alpha ? p.alpha[cell] : 0.0f,
          p.from_zero ? Axes{j > 0} | Axes{i > 0} << 1 : 3,
          p.last_cell_only && passed_on ? passed_on : 3};
}

// The axes that any cell of a tile has among its inputs or outputs.
inline Axes any_of(const Site* sites, Index count, Axes Site::* which) {
  Axes axes = 0;
  for (Index cell = 0; cell < count; ++cell) axes |= sites[cell].*which;
  return axes;
}

// Their units among the 2H of h|h', widened to multiples of `step`.
inline Range units_of(Axes axes, Index hidden, Index step) {
  if (!axes) return {0, 0};
  return {axes & 1 ? 0 : hidden / step * step, round_up(axes & 2 ? 2 * hidden : hidden, step)};
}

// Calls work(thread, direction, sites, count) for blocks that cover `cells` of a diagonal in some
// directions. A thread takes as few directions as it can, and so reads fewer weights.
template <typename Work>
void share_cells(const Sweep& p, Range directions, const Diagonal& diagonal, Range cells,
                 int threads, const Work& work) {
  const Index tiles = ceil_div(cells.size(), kTileRows);
  share_out(directions.size() * tiles, kFewestTiles, kBlockCells / kTileRows, threads,
            [&](Index thread, Range items) {
              for_runs(items, tiles, [&](Index d, Range run_tiles) {
                const Index first = cells.begin + run_tiles.begin * kTileRows,
                            direction = directions.begin + d;
                const Index count = min(run_tiles.size() * kTileRows, cells.end - first);
                Site sites[kBlockCells];
                Index cell = 0;
                do {  // no run is empty, which g++ cannot tell, and so would warn of sites[0]
                  sites[cell] = locate(p, direction, diagonal, first + cell);
                } while (++cell < count);
                work(thread, direction, sites, count);
              });
            });
}

// The rows of weight_hh for one gate of one group. Strips run over directions, groups and gates.
template <typename Cell>
struct Strip {
  Index row, count;

  static Index total(const Sweep& p) {
    return p.directions * Group::total(p.hidden) * Cell::kGates;
  }

  static Strip at(const Sweep& p, Index index) {
    const Index G = Cell::kGates, H = p.hidden, groups = Group::total(H);
    const auto [axis, unit, count] = Group::at(index / G % groups, H);
    return {((index / G / groups * 2 + axis) * G + index % G) * H + unit, count};
  }
};

// What both passes have. In the workspace, each thread has a block with one row of h|h' a cell.
class SweepPass {
 public:
  using Params = Sweep;

  static Index workspace_size(const Sweep& p, int threads) {
    return threads * kBlockCells * block_stride(p);
  }

  SweepPass(const Sweep& sweep, const Resources& resources)
      : p(sweep), resources(resources), H(sweep.hidden) {}

 protected:
  Rows<float> block_of(Index thread) const {
    return {resources.workspace + workspace_size(p, thread), block_stride(p)};
  }

  const Sweep p;
  const Resources resources;
  const Index H;

 private:
  static Index block_stride(const Sweep& p) {
    return round_up(2 * p.hidden, kPanelWidth) + kLineFloats;
  }
};

}  // namespace gridlstm::GRIDLSTM_ISA
