// Cuts the work of grid_lstm_2d into pieces.
//
// A *stack* is a few images that are swept side by side, so that short diagonals fill the tiles of
// a product. A large grid is cut into *patches*, whose diagonals stay in cache, and which hand
// their states on at their edges. Both cuts depend on the sizes alone, and so backward finds what
// forward saved, on any number of threads.
#pragma once

#include "../common/grid_lstm_2d.h"
#include "arena.h"
#include "cells.h"
#include "matmul.h"

namespace gridlstm::GRIDLSTM_ISA::layer {

using Layer = LayerParams<Stored>;

constexpr int kGates = LstmCell::kGates;
static_assert(kGates == kPanelVectors, "a panel must hold the gates of one vector of units");

// Cells that share one pass over some weights.
constexpr Index kBlockCells = 16 * kTileRows;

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

// A direction's 2H hidden units, h and then h', as one run of vectors. Both LSTMs read the same
// input, so a vector may hold units of both, and only the last one has spare lanes.
struct Units {
  Index hidden, count, vectors, padded;
  Index gates;  // of a cell, in the order vector, gate, lane

  explicit Units(Index hidden)
      : hidden(hidden),
        count(2 * hidden),
        vectors(ceil_div(count, kLanes)),
        padded(vectors * kLanes),
        gates(kGates * padded) {}

  // The lanes of a vector that belong to an axis.
  Range lanes(Index vector, Index axis) const {
    const auto lane_of = [&](Index unit) { return max(min(unit - vector * kLanes, kLanes), 0); };
    return {lane_of(axis * hidden), lane_of((axis + 1) * hidden)};
  }

  // The row, among the (2,4H) of a weight, of one gate of a lane on that axis.
  Index weight_row(Index vector, Index axis, Index gate, Index lane) const {
    return (axis * (kGates - 1) + gate) * hidden + vector * kLanes + lane;
  }
};

// Rows and columns, counted from the corner where a direction starts.
struct Patch {
  Range rows, cols;
};

class Plan {
 public:
  explicit Plan(const Layer& p)
      : samples_(p.samples),
        rows_(p.rows),
        cols_(p.cols),
        down_(ceil_div(p.rows, max(kPatchSide, kPatchSide * kPatchSide / p.cols))),
        across_(ceil_div(p.cols, max(kPatchSide, kPatchSide * kPatchSide / p.rows))) {
    // An even number, since most machines have an even number of threads.
    const Index wanted = ceil_div(p.samples, ceil_div(kDiagonalCells, min(p.rows, p.cols)));
    stacks_ = min(round_up(wanted, 2), p.samples);
  }

  Index stacks() const { return stacks_; }
  Range images(Index stack) const { return share(samples_, stack, stacks_); }
  Index most_images() const { return ceil_div(samples_, stacks_); }
  Index area() const { return rows_ * cols_; }

  // The patches of an anti-diagonal need only those of the one before.
  Index patch_diagonals() const { return down_ + across_ - 1; }
  Index patches_on(Index diagonal) const { return min(diagonal + 1, down_) - top(diagonal); }
  Index most_patches_at_once() const { return min(down_, across_); }

  Patch patch(Index diagonal, Index index) const {
    const Index i = top(diagonal) + index;
    return {share(rows_, i, down_), share(cols_, diagonal - i, across_)};
  }

  // How many of an image's cells lie in earlier patches, in the order of rows.
  Index cells_before(const Patch& patch) const {
    return patch.rows.begin * cols_ + patch.rows.size() * patch.cols.begin;
  }

 private:
  static constexpr Index kPatchSide = 32;
  static constexpr Index kDiagonalCells = 6 * kTileRows;  // in a stack's longest diagonal

  Index top(Index diagonal) const { return max(diagonal - across_ + 1, 0); }

  Index samples_, rows_, cols_, down_, across_, stacks_;
};

// Some threads that work on the same stacks, with a barrier after each step. A thread always gets
// the same items, so the sums that it keeps repeat bit for bit.
struct Crew {
  Index first_thread, threads;

  // Calls work(thread, item) for each item.
  template <typename Work>
  void for_each(Index items, const Work& work) const {
    const Index busy = min(threads, items);
    parallel(busy, static_cast<int>(busy), [&](Index member) {
      const Range mine = share(items, member, busy);
      for (Index item = mine.begin; item < mine.end; ++item) work(first_thread + member, item);
    });
  }
};

}  // namespace gridlstm::GRIDLSTM_ISA::layer
