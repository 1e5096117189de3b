// Launches the sweeps of grid_lstm and attention_grid_lstm, which differ only in their cell.
#pragma once

#include "grid_lstm_bwd.cuh"
#include "grid_lstm_fwd.cuh"
#include "recurrence.cuh"

namespace gridlstm::cuda {

template <Precision P, typename Cell>
RecurrenceKernels sweep_kernels() {
  return recurrence_kernels<GridForward<P, Cell>, GridBackward<P, Cell>>();
}

template <Precision P, typename Cell>
bool launch_sweep(const SweepLaunch& launch, const Request& request) {
  const SweepParams<void>& p = launch.p;
  const RecurrenceKernels kernels = sweep_kernels<P, Cell>();
  const Tiling tiling = kernels.tiling(request.backward, p.hidden);
  return run_recurrence(launch, {tiling, p.directions, p.samples, p.rows, p.cols}, kernels,
                        request);
}

template <Precision P, typename Cell>
void add_sweep(Launchers& launchers) {
  add_launcher<SweepLaunch, launch_sweep<P, Cell>>(launchers, "grid_lstm", Cell::kName,
                                                   sweep_kernels<P, Cell>());
}

template <Precision P>
void add_grid_lstm(Launchers& launchers) {
  add_sweep<P, LstmCell>(launchers);
  add_sweep<P, AttentionCell>(launchers);
}

}  // namespace gridlstm::cuda
