// Declares the params of the kernels of word_loop.
// gridlstm/_ops/word_loop/params.py defines the buffers.
#pragma once

#include "params.h"

namespace gridlstm {

// The gates of a decoder's upper layer, at one position.
template <typename Stored>
struct DecoderCellParams {
  Index rows, ending, continuing, queried, hidden;

  Stored *gates, *leftward;  // written by forward, read by backward
  const float* c_in;

  const Stored *inputs, *from_context;  // forward only
  const std::int32_t* captions;
  float* c;
  Stored *h, *output;

  const Stored *d_h, *d_output, *d_queried;  // backward only
  float* d_c;
  Stored *d_gates, *d_from_context;
};

template <typename Stored>
void read_params(const Keywords& keywords, DecoderCellParams<Stored>& p) {
  GRIDLSTM_READ(rows), GRIDLSTM_READ(ending), GRIDLSTM_READ(continuing);
  GRIDLSTM_READ(queried), GRIDLSTM_READ(hidden), GRIDLSTM_READ(gates);
  GRIDLSTM_READ(leftward), GRIDLSTM_READ(c_in), GRIDLSTM_READ(inputs);
  GRIDLSTM_READ(from_context), GRIDLSTM_READ(captions), GRIDLSTM_READ(c);
  GRIDLSTM_READ(h), GRIDLSTM_READ(output), GRIDLSTM_READ(d_h);
  GRIDLSTM_READ(d_output), GRIDLSTM_READ(d_queried), GRIDLSTM_READ(d_c);
  GRIDLSTM_READ(d_gates), GRIDLSTM_READ(d_from_context);
}

}  // namespace gridlstm
