// Computes the large products outside the recurrence: input projections and weight gradients. They
// run on the sweeps' micro-kernel because torch's BLAS reaches only half its rate on Zen 5.
#pragma once

#include "packing.h"
#include "pass.h"

namespace gridlstm::GRIDLSTM_ISA {

// c (m, n) = a (m, k) times b (k, n), plus the bias (n) if there is one. a and b have any strides;
// the rows of c are contiguous.
struct MatmulParams {
  Index m, n, k;
  Strided<const Stored> a, b;
  const Stored* bias;
  Stored* c;
  Index c_stride;
};

inline void read_params(const Keywords& keywords, MatmulParams& p) {
  GRIDLSTM_READ(m), GRIDLSTM_READ(n), GRIDLSTM_READ(k);
  GRIDLSTM_READ(bias), GRIDLSTM_READ(c), GRIDLSTM_READ(c_stride);
  keywords.read("a", p.a.data), keywords.read("b", p.b.data);
  keywords.read("a_row_stride", p.a.row_stride), keywords.read("a_col_stride", p.a.col_stride);
  keywords.read("b_row_stride", p.b.row_stride), keywords.read("b_col_stride", p.b.col_stride);
}

// A block of b stays in L2 while the tiles of a pass through L1.
constexpr Index kBlockWords = 256;
constexpr Index kBlockDepth = kBlockWords * kPerWord;
constexpr Index kBlockCols = 8 * kPanelWidth;
constexpr Index kBlockRows = 16 * kTileRows;
constexpr Index kPackedRowWords = kBlockWords + kLineFloats;  // keeps rows in different cache sets

static_assert(kBlockRows % kLanes == 0, "pack_rows writes whole squares");

// The cache lines of a block of a matrix that a later product will read. Each of its runs lies in a
// page of its own, where the hardware does not look ahead.
class Upcoming {
 public:
  static constexpr Index kMaxAtOnce = kBlockWords / 2;

  Upcoming() = default;
  Upcoming(Strided<const Stored> block, Index rows, Index cols) {
    const bool by_rows = block.col_stride == 1;
    if (!by_rows && block.row_stride != 1) return;
    runs_ = {block.data, by_rows ? block.row_stride : block.col_stride};
    run_lines_ = ceil_div(by_rows ? cols : rows, kLine);
    left_ = (by_rows ? rows : cols) * run_lines_;
  }

  Index size() const { return left_; }

  Prefetches take(Index count) {
    count = min(min(count, kMaxAtOnce), left_);
    left_ -= count;
    for (Index i = 0; i < count; ++i) {
      lines_[i] = runs_[run_] + line_ * kLine;
      if (++line_ == run_lines_) line_ = 0, ++run_;
    }
    return {lines_, count};
  }

 private:
  static constexpr Index kLine = kLineFloats * kPerWord;

  Rows<const Stored> runs_;
  Index run_lines_ = 0, left_ = 0, run_ = 0, line_ = 0;
  const void* lines_[kMaxAtOnce];
};

// As multiply_tile, for any width up to a panel's.
template <typename Left, typename Out>
GRIDLSTM_INLINE void multiply_any_tile(Index height, Index width, Left a, Rows<const float> panel,
                                       Index depth, Rows<const float> start, Rows<Out> c,
                                       Prefetches ahead = {}) {
  const Index vectors = ceil_div(width, kLanes);
  if (width % kLanes == 0) return multiply_tile(height, vectors, a, panel, depth, start, c, ahead);
  alignas(64) float sums[kTileRows * kPanelWidth] = {};
  const Rows<float> tile{sums, kPanelWidth};
  for (Index i = 0; start.data && i < height; ++i) copy(tile[i], start[i], width);
  multiply_tile(height, vectors, a, panel, depth, tile, tile, ahead);
  for (Index i = 0; i < height; ++i) copy(c[i], tile[i], width);
}

// c (height, cols) = a (height, depth) times b, plus `start` if it has data. The tiles share out
// the prefetches of `upcoming`, which is an Upcoming or a list of Prefetches.
template <typename Left = Rows<const Stored>, typename Out, typename Lines = Upcoming>
void multiply_block(Left a, Panels b, Index height, Index depth, Index cols,
                    Rows<const float> start, Rows<Out> c, Lines upcoming = {}) {
  const Index tiles = ceil_div(height, kTileRows) * ceil_div(cols, kPanelWidth);
  const Index lines = ceil_div(upcoming.size(), max(tiles, 1));
  for (Index row = 0; row < height; row += kTileRows) {
    for (Index col = 0; col < cols; col += kPanelWidth) {
      const Index rows = min(kTileRows, height - row);
      // Or the tile would end by waiting for them.
      for (Index i = 0; i < rows; ++i) prefetch_run(c.at(row + i, col), kPanelWidth);
      multiply_any_tile(rows, min(kPanelWidth, cols - col), a.from(row, 0), b.panel(0, col), depth,
                        start.from(row, col), c.from(row, col), upcoming.take(lines));
    }
  }
}

// A thread takes a rectangle of c and sums over all of k, so the result does not depend on how
// many threads there are.
class Product {
 public:
  using Params = MatmulParams;

  static Index packed_size(const MatmulParams& p) { return panels_size(p.k, p.n); }

  static Index workspace_size(const MatmulParams& p, int threads) {
    return threads * kScratch + (kPerWord > 1 && p.k > kBlockDepth ? p.m * sums_stride(p) : 0);
  }

  static void pack(const MatmulParams& p, float* packed, int threads) {
    pack_matrix(packed, p.b, p.k, p.n, threads);
  }

  Product(const MatmulParams& matmul, const Resources& resources)
      : p(matmul), resources(resources) {}

  void run() const {
    const Index threads = resources.threads;
    // The largest rectangle sets the time. Packing costs about as much as 32 more rows and columns.
    const auto cost = [&](Index across) {
      return (round_up(ceil_div(p.m, threads / across), kTileRows) + 32) *
             (round_up(ceil_div(p.n, across), kPanelWidth) + 32);
    };
    Index across = 1;
    for (Index other = 2; other <= threads; ++other) {
      if (cost(other) < cost(across)) across = other;
    }
    const auto rectangle = [&](Index thread, Range rows, Range cols) {
      for (Index col = cols.begin; col < cols.end; col += kBlockCols) {
        multiply(rows, col, min(kBlockCols, cols.end - col),
                 resources.workspace + thread * kScratch);
      }
    };
    // A piece of the columns packs a again, if at all, and a piece of the rows packs b.
    if (across == threads) {
      const Index panels = ceil_div(p.n, kPanelWidth),
                  least = p.a.col_stride == 1 ? 2 : kBlockCols / kPanelWidth;
      return share_out(panels, least, panels, resources.threads, [&](Index thread, Range piece) {
        rectangle(thread, {0, p.m}, {piece.begin * kPanelWidth, min(piece.end * kPanelWidth, p.n)});
      });
    }
    const Index tiles = ceil_div(p.m, kTileRows),
                least = resources.packed ? kFewestTiles : 2 * kBlockRows / kTileRows;
    share_out(
        across * tiles, least, across * tiles, resources.threads, [&](Index thread, Range items) {
          for_runs(items, tiles, [&](Index part, Range row_tiles) {
            rectangle(thread, {row_tiles.begin * kTileRows, min(row_tiles.end * kTileRows, p.m)},
                      share(p.n, part, across, kPanelWidth));
          });
        });
  }

 private:
  static constexpr Index kScratch = kBlockWords * kBlockCols + kBlockRows * kPackedRowWords;

  // A transposed a is read in place if b has too few columns to repay packing it, unless its own
  // columns lie so far apart that they crowd into a few cache sets.
  static constexpr Index kFewColumns = 2 * kPanelWidth, kNearColumns = 512;

  static Index sums_stride(const MatmulParams& p) { return round_up(p.n, kLineFloats); }

  // Where the sums wait between blocks of the depth. In c they would be rounded each time.
  Rows<float> unfinished() const {
    if constexpr (kPerWord == 1) return {reinterpret_cast<float*>(p.c), p.c_stride};
    if (p.k <= kBlockDepth) return {};
    return {resources.workspace + resources.threads * kScratch, sums_stride(p)};
  }

  Panels panels(Index k, Index col, Index depth, Index width, float* scratch) const {
    if (resources.packed) return Panels{resources.packed, p.k}.from(k, col);
    pack_panels({scratch, depth}, p.b.from(k, col), depth, width);
    return {scratch, depth};
  }

  // Calls work(block), with the block in place or packed into `to`.
  template <typename Work>
  void with_block_of_a(Strided<const Stored> a, Index height, Index depth, float* to,
                       const Work& work) const {
    if (a.col_stride == 1) return work(Rows<const Stored>{a.data, a.row_stride});
    if constexpr (kPerWord == 1) {
      if (a.row_stride == 1 && a.col_stride <= kNearColumns && p.n <= kFewColumns) {
        return work(Columns{a.data, a.col_stride});
      }
    }
    pack_rows({to, kPackedRowWords}, a, height, depth);
    work(Rows<const Stored>{reinterpret_cast<const Stored*>(to), kPackedRowWords * kPerWord});
  }

  Upcoming block_of_a_after(Range rows, Index row, Index k) const {
    row += kBlockRows;
    if (row >= rows.end) row = rows.begin, k += kBlockDepth;
    if (k >= p.k) return {};
    return {p.a.from(row, k), min(kBlockRows, rows.end - row), min(kBlockDepth, p.k - k)};
  }

  void multiply(Range rows, Index col, Index width, float* scratch) const {
    alignas(64) float bias[kBlockCols];
    if (p.bias) copy(bias, p.bias + col, width);
    for (Index k = 0; k < p.k; k += kBlockDepth) {
      const Index depth = min(kBlockDepth, p.k - k);
      const Panels b = panels(k, col, depth, width, scratch);
      for (Index row = rows.begin; row < rows.end; row += kBlockRows) {
        const Index height = min(kBlockRows, rows.end - row);
        const Rows<float> sums = unfinished().from(row, col);
        const Rows<float> start = k > 0 ? sums : Rows<float>{p.bias ? bias : nullptr, 0};
        float* room = scratch + kBlockWords * kBlockCols;
        with_block_of_a(p.a.from(row, k), height, depth, room, [&](auto a) {
          const auto into = [&](auto c) {
            multiply_block(a, b, height, depth, width, start, c, block_of_a_after(rows, row, k));
          };
          k + depth < p.k ? into(sums) : into(Rows<Stored>{p.c, p.c_stride}.from(row, col));
        });
      }
    }
  }

  const MatmulParams p;
  const Resources resources;
};

inline void add_matmul(Kernels& kernels) { add_pass<Product>(kernels, "matmul"); }

}  // namespace gridlstm::GRIDLSTM_ISA
