// Defines how the recurrent product is cut into tiles, and how a launch shares them out. The host
// plans by these definitions and the device works by them.
//
// Every step multiplies an *operand*, one row a cell, by the weights. Forward, the operand is h|h'
// and the result the gates' sums. Backward, it is the gate gradients, and the result the gradient
// of h. The result's columns are cut into *tiles*, each on one axis, and the depth into four
// *quarters* of whole *chunks*. A *warpgroup* computes kTileRows rows of one tile, and each of its
// four warps takes one quarter. A scan is planned as a one-row grid of one axis.
#pragma once

#include "../common/params.h"

#if defined(__CUDACC__)
#define GRIDLSTM_ANYWHERE __host__ __device__ __forceinline__
#else
#define GRIDLSTM_ANYWHERE inline
#endif

namespace gridlstm::cuda {

constexpr int kWarpLanes = 32;
constexpr int kMaxWarps = 8;      // leaves each thread 255 registers
constexpr int kQuarters = 4;      // of the depth, and so the warps of a warpgroup
constexpr int kTileRows = 32;     // two mma instructions high
constexpr int kBandColumns = 16;  // a tile is one to eight *bands*, each two mma instructions wide
constexpr int kPieceBytes = 16;   // what one lane copies at a time
constexpr int kChunkBytes = 64;   // two mma instructions deep, in any precision
constexpr int kStageBytes = kTileRows * kChunkBytes;
constexpr int kShapes = 2;             // in which each recurrence kernel is compiled
constexpr int kHiddenMultiple = 8;     // keeps every run of H values 16-byte aligned
constexpr int kMaxBlockGroups = 1024;  // counters in the caller's buffer
constexpr int kQuadUnits = 4;          // that a lane computes with

template <typename T>
GRIDLSTM_ANYWHERE constexpr T smaller(T a, T b) {
  return a < b ? a : b;
}

template <typename T>
GRIDLSTM_ANYWHERE constexpr T larger(T a, T b) {
  return a > b ? a : b;
}

template <typename T>
GRIDLSTM_ANYWHERE constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

// A quarter of the depth, as bytes of one run of an operand row.
struct Quarter {
  int run, first, bytes;
};

struct Tiling {
  bool backward;
  int axes, gates, hidden, element_bytes;
  // Shape 0 has tiles of 16 units. A sweep's shape 1 joins two of them, which then share each
  // operand, unless a lane's registers cannot hold them. There, and in a scan, whose few rows gain
  // nothing by that, shape 1 has half the ring, to leave room for the weights.
  int shape = 0;

  GRIDLSTM_ANYWHERE constexpr Tiling in_shape(int other) const {
    return {backward, axes, gates, hidden, element_bytes, other};
  }
  GRIDLSTM_ANYWHERE constexpr int width() const {
    return shape == 1 && axes == 2 && (backward || gates * element_bytes <= 8) ? 2 : 1;
  }
  // Chunks of the operand that a warp keeps in shared memory, in its *ring*.
  GRIDLSTM_ANYWHERE constexpr int stages() const { return shape == 1 && width() == 1 ? 2 : 4; }
  GRIDLSTM_ANYWHERE constexpr int ring_bytes() const { return stages() * kStageBytes; }

  // 16 units have a band for each gate forward, and one band backward.
  GRIDLSTM_ANYWHERE constexpr int bands() const { return width() * (backward ? 1 : gates); }
  GRIDLSTM_ANYWHERE constexpr int units() const { return width() * kBandColumns; }
  GRIDLSTM_ANYWHERE constexpr int tiles_per_axis() const { return ceil_div(hidden, units()); }
  GRIDLSTM_ANYWHERE constexpr int tiles() const { return axes * tiles_per_axis(); }
  GRIDLSTM_ANYWHERE constexpr int axis_of(int tile) const { return tile >= tiles_per_axis(); }
  GRIDLSTM_ANYWHERE constexpr int first_unit(int tile) const {
    return (tile - axis_of(tile) * tiles_per_axis()) * units();
  }

  GRIDLSTM_ANYWHERE constexpr int depth() const { return axes * hidden * (backward ? gates : 1); }
  GRIDLSTM_ANYWHERE constexpr int depth_bytes() const { return depth() * element_bytes; }
  // An operand row lies in equally long *runs* of memory, since h and h' are kept apart.
  GRIDLSTM_ANYWHERE constexpr int runs() const { return backward ? 1 : axes; }
  GRIDLSTM_ANYWHERE constexpr int run_bytes() const { return depth_bytes() / runs(); }
  // Of a quarter. Zeros fill up those that end early.
  GRIDLSTM_ANYWHERE constexpr int chunks() const {
    return ceil_div(depth_bytes(), kQuarters * kChunkBytes);
  }
  // It depends on neither the shape nor the plan, and so nor does the order of any sum.
  GRIDLSTM_ANYWHERE constexpr Quarter quarter(int index) const {
    const int in_run = kQuarters / runs(), most = chunks() * kChunkBytes;
    const int first = index % in_run * most;
    return {index / in_run, first, larger(smaller(run_bytes() - first, most), 0)};
  }
  // Of one tile's weights, for each chunk in a plan's window.
  GRIDLSTM_ANYWHERE constexpr int window_bytes() const {
    return kQuarters * bands() * kBandColumns * kChunkBytes;
  }
};

// A cell's d_alpha is left in so many parts, one for each 16 units of each axis.
GRIDLSTM_ANYWHERE constexpr int alpha_parts(int hidden) {
  return 2 * ceil_div(hidden, kBandColumns);
}

// What one block computes: a *slice* of the tiles, for a *group* of samples, in one direction. The
// blocks that share a group and a direction are a *block group*, and depend on no other blocks.
struct Share {
  int block_group, direction;
  int first_tile, tiles;
  int first_sample, samples;
};

struct Plan {
  bool persistent;  // one launch for all steps; otherwise, one launch a step
  int shape, warps, slices, groups, blocks;
  int tiles_per_slice;
  int window;  // chunks of each quarter's weights that a block holds at a time; all if persistent
  int shared_bytes;

  GRIDLSTM_ANYWHERE Share share(int block, int tiles, Index samples) const {
    const int block_group = block / slices, group = block_group % groups;
    const int first_tile = block % slices * tiles_per_slice;
    const int first = static_cast<int>(samples * group / groups);
    const int last = static_cast<int>(samples * (group + 1) / groups);
    return {block_group, block_group / groups,
            first_tile,  smaller(tiles_per_slice, tiles - first_tile),
            first,       last - first};
  }
};

// Backward takes one more step than there are diagonals, for the states that entered the grid.
GRIDLSTM_ANYWHERE constexpr Index step_count(bool backward, Index rows, Index cols) {
  return rows + cols - 1 + backward;
}

// What a launch of the recurrence kernel holds beside its params.
struct Schedule {
  unsigned* arrivals;  // (kMaxBlockGroups): how often each block group has finished a step
  Plan plan;
  int first_step, last_step;  // the last is not included
};

enum class Precision { kFloat32, kTf32, kFloat16, kBfloat16 };

GRIDLSTM_ANYWHERE constexpr int element_bytes(Precision precision) {
  return precision == Precision::kFloat32 || precision == Precision::kTf32 ? 4 : 2;
}

}  // namespace gridlstm::cuda
