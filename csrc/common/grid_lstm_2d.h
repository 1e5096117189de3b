// Declares the params of the kernels of grid_lstm_2d. gridlstm/_ops/grid_lstm_2d/params.py defines
// the buffers.
#pragma once

#include "params.h"

namespace gridlstm {

// One pass of the whole layer, from its input to its output or back.
template <typename Stored>
struct LayerParams {
  Index directions, samples, rows, cols, hidden, channels, out_channels;
  unsigned flips;       // bit 2d: direction d runs upwards; bit 2d + 1: leftwards
  bool channels_first;  // x, out and their gradients are (N,channels,R,S)

  const Stored *x, *weight_ih, *weight_hh, *bias, *weight_out, *bias_out;
  const std::uint8_t* mask;
  float* states;
  Stored *gates, *h_in;  // written by forward, read by backward
  float* c_in;

  Stored* out;  // forward only

  const Stored* d_out;  // backward only
  Stored* d_x;
  float *d_states, *d_weight_ih, *d_weight_hh, *d_bias, *d_weight_out, *d_bias_out;
};

template <typename Stored>
void read_params(const Keywords& keywords, LayerParams<Stored>& p) {
  GRIDLSTM_READ(directions), GRIDLSTM_READ(samples), GRIDLSTM_READ(rows), GRIDLSTM_READ(cols);
  GRIDLSTM_READ(hidden), GRIDLSTM_READ(channels), GRIDLSTM_READ(out_channels);
  GRIDLSTM_READ(flips), GRIDLSTM_READ(channels_first);
  GRIDLSTM_READ(x), GRIDLSTM_READ(weight_ih), GRIDLSTM_READ(weight_hh), GRIDLSTM_READ(bias);
  GRIDLSTM_READ(weight_out), GRIDLSTM_READ(bias_out), GRIDLSTM_READ(mask), GRIDLSTM_READ(states);
  GRIDLSTM_READ(gates), GRIDLSTM_READ(h_in), GRIDLSTM_READ(c_in), GRIDLSTM_READ(out);
  GRIDLSTM_READ(d_out), GRIDLSTM_READ(d_x), GRIDLSTM_READ(d_states), GRIDLSTM_READ(d_weight_ih);
  GRIDLSTM_READ(d_weight_hh), GRIDLSTM_READ(d_bias), GRIDLSTM_READ(d_weight_out);
  GRIDLSTM_READ(d_bias_out);
}

}  // namespace gridlstm
