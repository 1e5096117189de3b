// Declares the params of the kernels of sentinel_lstm, lstm and packed_lstm.
// gridlstm/_ops/sentinel_lstm/params.py defines the buffers.
#pragma once

#include "params.h"

namespace gridlstm {

// One pass of an LSTM over sequences, forward or backward.
template <typename Stored>
struct ScanParams {
  Index samples, steps, hidden;
  bool from_zero;

  const Stored* weight_hh;
  const std::int32_t *lengths, *order, *starts;
  float *states, *c_in;
  Stored* gates;

  const Stored* bias;  // forward only
  Stored *h_in, *h, *s;

  const Stored *d_h, *d_s;  // backward only
  Stored* d_gates;
};

template <typename Stored>
void read_params(const Keywords& keywords, ScanParams<Stored>& p) {
  GRIDLSTM_READ(samples), GRIDLSTM_READ(steps), GRIDLSTM_READ(hidden);
  GRIDLSTM_READ(weight_hh), GRIDLSTM_READ(lengths), GRIDLSTM_READ(order), GRIDLSTM_READ(states);
  GRIDLSTM_READ(c_in), GRIDLSTM_READ(gates), GRIDLSTM_READ(bias), GRIDLSTM_READ(h_in);
  GRIDLSTM_READ(h), GRIDLSTM_READ(s), GRIDLSTM_READ(d_h), GRIDLSTM_READ(d_s);
  GRIDLSTM_READ(d_gates), GRIDLSTM_READ(from_zero), GRIDLSTM_READ(starts);
}

}  // namespace gridlstm
