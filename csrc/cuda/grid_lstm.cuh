// What the sweeps of grid_lstm and attention_grid_lstm share: where a direction's cells lie in the
// buffers.
//
// A *line* is a row of the grid on the horizontal axis (0), and a column on the vertical axis (1).
#pragma once

#include "saved_gates.cuh"

namespace gridlstm::cuda {

template <Precision P, int G, bool Backward>
class GridPass {
 public:
  static_assert(G == 2 || G == 4, "the attention cell has two gates, and the LSTM cell four");
  using Launch = SweepLaunch;
  static constexpr Precision kPrecision = P;
  static constexpr Tiling kTiling{Backward, 2, G, 0, element_bytes(P)};
  static constexpr bool kHasBias = G == 4 && !Backward;

  static GRIDLSTM_DEVICE int gates(const Launch&) { return G; }

  GRIDLSTM_DEVICE GridPass(const Launch& launch, int direction)
      : p(launch.p), launch(launch), direction(direction), R(p.rows), S(p.cols), H(p.hidden) {}

  GRIDLSTM_DEVICE int column(int axis, int gate, int unit) const {
    return ((direction * 2 + axis) * (Backward ? 1 : G) + gate) * H + unit;
  }

  const SweepOf<void>& p;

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
  GRIDLSTM_DEVICE Index cell(Index sample, Place at) const {
    return (sample * R + at.row) * S + at.col;
  }

  // In (D,N,R,S).
  GRIDLSTM_DEVICE Index saved(Index cell) const { return direction * p.samples * R * S + cell; }

  // In (N,R,S,D) or (N,R,S).
  GRIDLSTM_DEVICE Index output(Index cell) const {
    return p.stacked ? cell * p.directions + direction : cell;
  }

  // In (D,N,R+S).
  GRIDLSTM_DEVICE Index line(Index sample, Place at, int axis) const {
    return (direction * p.samples + sample) * (R + S) + (axis == 0 ? at.row : R + at.col);
  }

  // Nonzero if the cell exists and is not masked. Testing it waits for the load, so do that late.
  GRIDLSTM_DEVICE Word liveness(Index cell, bool exists) const {
    if constexpr (G == 2) return exists;
    const auto address = reinterpret_cast<Index>(p.mask) + cell;
    return load_byte(reinterpret_cast<const std::uint8_t*>(address), exists && p.mask, exists);
  }

  const Launch& launch;
  const int direction, R, S, H;
};

}  // namespace gridlstm::cuda
