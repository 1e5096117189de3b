// Finds a direction's cells in the buffers, for the forward and the backward sweep.
//
// A *line* is a row of the grid on the horizontal axis (0), and a column on the vertical axis (1).
#pragma once

#include "../common/grid_lstm.h"
#include "cells.cuh"

namespace gridlstm::cuda {

// Unlike in Python's params, `out` is stacked unless there is only one direction, and `d_alpha` is
// (N,R,S,alpha_parts), which the caller sums, so that no atomics are needed.
struct SweepLaunch : Schedule {
  SweepParams<void> p;
  // (2,D,N,R+S,H), forward only: the h of `states`, in the products' type. Other warps still read a
  // cell's h while one writes the next, so step k reads copy k % 2 and writes the other.
  void* h_states;
};

inline void read_params(const Keywords& keywords, SweepLaunch& p) {
  read_params(keywords, p.p), GRIDLSTM_READ(arrivals), GRIDLSTM_READ(h_states);
}

template <Precision P, typename Cell, bool Backward>
class GridPass {
 public:
  static_assert(!Cell::kHasSentinel, "a sweep has no buffer for a sentinel");
  // A sweep with alpha has `images`, but no bias, mask or out.
  static constexpr bool kHasImages = Cell::kReadsAlpha, kHasBias = !Cell::kReadsAlpha && !Backward;
  static constexpr bool kHasMask = !Cell::kReadsAlpha, kHasOut = !Cell::kReadsAlpha;
  static constexpr int G = Cell::kGates;

  using Launch = SweepLaunch;
  static constexpr Precision kPrecision = P;
  static constexpr Tiling kTiling{Backward, 2, G, 0, element_bytes(P)};

  GRIDLSTM_DEVICE GridPass(const Launch& launch, int direction)
      : p(launch.p), launch(launch), direction(direction), R(p.rows), S(p.cols), H(p.hidden) {}

  GRIDLSTM_DEVICE int column(int axis, int gate, int unit) const {
    return ((direction * 2 + axis) * (Backward ? 1 : G) + gate) * H + unit;
  }

  const SweepParams<void>& p;

 protected:
  struct Place {
    int row, col;  // in image coordinates
  };

  // The cell that this direction reaches after i steps down its columns and j along its rows.
  GRIDLSTM_DEVICE Place place(int i, int j) const {
    const unsigned flips = p.flips >> 2 * direction;
    return {flips & 1 ? R - 1 - i : i, flips & 2 ? S - 1 - j : j};
  }

  // In (N,R,S).
  GRIDLSTM_DEVICE Index cell(Index sample, Place site) const {
    return (sample * R + site.row) * S + site.col;
  }

  // In (D,N,R,S).
  GRIDLSTM_DEVICE Index saved(Index cell) const { return direction * p.samples * R * S + cell; }

  // In (N,R,S,D) or (N,R,S).
  GRIDLSTM_DEVICE Index output(Index cell) const {
    return p.stacked ? cell * p.directions + direction : cell;
  }

  // In (D,N,R+S).
  GRIDLSTM_DEVICE Index line(Index sample, Place site, int axis) const {
    return (direction * p.samples + sample) * (R + S) + (axis == 0 ? site.row : R + site.col);
  }

  // Nonzero if the cell exists and is not masked. Testing it waits for the load, so do that late.
  GRIDLSTM_DEVICE Word liveness(Index cell, bool exists) const {
    if constexpr (!kHasMask) return exists;
    const auto address = reinterpret_cast<Index>(p.mask) + cell;
    return load_byte(reinterpret_cast<const std::uint8_t*>(address), exists && p.mask, exists);
  }

  const Launch& launch;
  const int direction, R, S, H;
};

}  // namespace gridlstm::cuda
