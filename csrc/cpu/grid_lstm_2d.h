// Lists the passes of grid_lstm_2d.
#pragma once

#include "grid_lstm_2d_bwd.h"

namespace gridlstm::GRIDLSTM_ISA {

inline void add_grid_lstm_2d(Kernels& kernels) {
  add_pass<layer::LayerForward>(kernels, "grid_lstm_2d_fwd");
  add_pass<layer::LayerBackward>(kernels, "grid_lstm_2d_bwd");
}

}  // namespace gridlstm::GRIDLSTM_ISA
