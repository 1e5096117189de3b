// Declares the params of the kernels of grid_lstm and attention_grid_lstm.
// gridlstm/_ops/grid_lstm/params.py defines the buffers.
#pragma once

#include "params.h"

namespace gridlstm {

// One pass over the grids, forward or backward.
template <typename Stored>
struct SweepParams {
  Index directions, samples, rows, cols, hidden;
  Index samples_per_image;  // consecutive samples that share one grid of `projected`
  unsigned flips;           // bit 2d: direction d runs upwards; bit 2d + 1: leftwards
  bool stacked;             // `out` or `d_out` keeps the directions apart
  bool from_zero, last_cell_only;

  const Stored* weight_hh;
  const std::uint8_t* mask;
  const float* alpha;          // for a cell that reads it
  const std::int32_t* images;  // each sample's grid of `projected`, if they are in no order
  float* states;
  Stored *gates, *h_in;  // written by forward, read by backward
  float* c_in;

  const Stored *projected, *bias;  // forward only
  Stored* out;

  const Stored* d_out;  // backward only
  Stored* d_gates;
  float *d_alpha, *d_weight_hh, *d_bias, *d_projected;
};

template <typename Stored>
void read_params(const Keywords& keywords, SweepParams<Stored>& p) {
  GRIDLSTM_READ(directions), GRIDLSTM_READ(samples), GRIDLSTM_READ(rows), GRIDLSTM_READ(cols);
  GRIDLSTM_READ(hidden), GRIDLSTM_READ(samples_per_image), GRIDLSTM_READ(flips);
  GRIDLSTM_READ(stacked), GRIDLSTM_READ(weight_hh), GRIDLSTM_READ(mask), GRIDLSTM_READ(alpha);
  GRIDLSTM_READ(states), GRIDLSTM_READ(gates), GRIDLSTM_READ(h_in), GRIDLSTM_READ(c_in);
  GRIDLSTM_READ(projected), GRIDLSTM_READ(bias), GRIDLSTM_READ(images), GRIDLSTM_READ(out);
  GRIDLSTM_READ(d_out), GRIDLSTM_READ(d_gates), GRIDLSTM_READ(d_alpha);
  GRIDLSTM_READ(d_weight_hh), GRIDLSTM_READ(d_bias), GRIDLSTM_READ(d_projected);
  GRIDLSTM_READ(from_zero), GRIDLSTM_READ(last_cell_only);
}

}  // namespace gridlstm
