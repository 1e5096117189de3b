// Lists the sweeps of grid_lstm and attention_grid_lstm, which differ only in their cell.
#pragma once

#include "grid_lstm_bwd.h"
#include "grid_lstm_fwd.h"

namespace gridlstm::GRIDLSTM_ISA {

template <typename Cell>
void add_sweeps(Kernels& kernels) {
  add_pass<GridForward<Cell>>(kernels, "grid_lstm_fwd", Cell::kName);
  add_pass<GridBackward<Cell>>(kernels, "grid_lstm_bwd", Cell::kName);
}

inline void add_grid_lstm(Kernels& kernels) {
  add_sweeps<LstmCell>(kernels);
  add_sweeps<AttentionCell>(kernels);
}

}  // namespace gridlstm::GRIDLSTM_ISA
