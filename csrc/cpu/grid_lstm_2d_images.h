// Moves cells between the caller's images and the rows that the products of grid_lstm_2d work on.
// Only the *live* cells, which are not masked, get a row, so padding costs no arithmetic.
#pragma once

#include "grid_lstm_2d_plan.h"

namespace gridlstm::GRIDLSTM_ISA::layer {

constexpr Index kMasked = -1;

// Consecutive rows of a stack, and the cell of each, among the (N,R,S) of the batch.
struct Block {
  Range rows;
  const Index* cells;
};

// Numbers the live cells of a stack, in the order of the images' rows.
struct alignas(64) LiveCells {
  Range images, cells;  // of the batch
  Index count;
  Index* row_of;   // for each of `cells`; or kMasked
  Index* cell_of;  // for each row

  void number(const std::uint8_t* mask) {
    count = 0;
    for (Index cell = cells.begin; cell < cells.end; ++cell) {
      const bool is_live = !mask || mask[cell];
      row_of[cell - cells.begin] = is_live ? count : kMasked;
      cell_of[count] = cell;
      count += is_live;
    }
  }

  // Calls visit(block) for one of `parts` shares of the rows.
  template <typename Visit>
  void for_blocks(Index part, Index parts, const Visit& visit) const {
    const Range mine = share(count, part, parts, kTileRows);
    for (Index row = mine.begin; row < mine.end; row += kBlockCells) {
      visit(Block{{row, min(row + kBlockCells, mine.end)}, cell_of + row});
    }
  }
};

// A batch of images, (N,R,S,channels) or (N,channels,R,S).
template <typename T>
class Images {
 public:
  Images(const Layer& p, T* data, Index channels)
      : data_(data), channels_(channels), area_(p.rows * p.cols), planar_(p.channels_first) {}

  void gather(const Block& block, Rows<Stored> to) const {
    for_neighbours(block, [&](Index row, Index count, Rows<T> run) {
      if (planar_) return copy_transposed(to.from(row, 0), run, channels_, count);
      for (Index i = 0; i < count; ++i) copy(to[row + i], run[i], channels_);
    });
  }

  void scatter(const Block& block, Rows<const Stored> from) const {
    for_neighbours(block, [&](Index row, Index count, Rows<T> run) {
      if (planar_) return copy_transposed(run, from.from(row, 0), count, channels_);
      for (Index i = 0; i < count; ++i) copy(run[i], from[row + i], channels_);
    });
  }

  // The lines of a block's first image, for an earlier product to fetch. Masked cells may be among
  // them, and then some live ones are not.
  Upcoming lines_of(const Index* cells, Index count) const {
    if (count <= 0) return {};
    const Rows<T> run = starting_at(cells[0]);
    if (planar_)
      return {{run.data, run.stride, 1}, channels_, min(count, area_ - cells[0] % area_)};
    return {{run.data, 0, 1}, 1, count * channels_};
  }

  // Zeroes the masked cells in one of `parts` shares of a stack.
  void clear_masked(const LiveCells& live, Index part, Index parts) const {
    if (live.count == live.cells.size()) return;
    for_runs(share(live.cells.size(), part, parts), area_, [&](Index image, Range within) {
      const Index* rows = live.row_of + image * area_;
      for (Index first = within.begin, end; first < within.end; first = end + 1) {
        for (end = first; end < within.end && rows[end] == kMasked;) ++end;
        if (end > first) clear(live.cells.begin + image * area_ + first, end - first);
      }
    });
  }

 private:
  // Its rows are the channels if those come first, and otherwise the cells.
  Rows<T> starting_at(Index cell) const {
    if (!planar_) return {data_ + cell * channels_, channels_};
    return {data_ + cell / area_ * area_ * channels_ + cell % area_, area_};
  }

  // Calls visit(row, count, run) for the block's runs of neighbours in one image.
  template <typename Visit>
  void for_neighbours(const Block& block, const Visit& visit) const {
    for (Index row = 0, count; row < block.rows.size(); row += count) {
      const Index first = block.cells[row];
      const Index most = min(block.rows.size() - row, area_ - first % area_);
      for (count = 1; count < most && block.cells[row + count] == first + count;) ++count;
      visit(row, count, starting_at(first));
    }
  }

  void clear(Index cell, Index count) const {
    const Rows<T> run = starting_at(cell);
    if (!planar_) return fill_zeros(run.data, count * channels_);
    for (Index channel = 0; channel < channels_; ++channel) fill_zeros(run[channel], count);
  }

  T* data_;
  Index channels_, area_;
  bool planar_;
};

}  // namespace gridlstm::GRIDLSTM_ISA::layer
