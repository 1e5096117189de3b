// Launches the kernels of grid_lstm_2d.
#pragma once

#include "grid_lstm_2d_bwd.cuh"
#include "grid_lstm_2d_fwd.cuh"
#include "launch.h"

namespace gridlstm::cuda {

// Backward holds as many steps as fit, since each addition to the weights' gradients reads and
// writes them all. More than these would take from L1 what the weights need.
constexpr int kMostHeldSteps = 8;

template <Precision P>
bool launch_directions(const DirectionParams& p, const Request& request) {
  const OnDevice on(request.device);
  const Device device = properties(request.device);
  int held = request.backward ? kMostHeldSteps : 0;
  while (held > 1 && DirectionLayout(p, element_bytes(P), held).bytes > device.shared_bytes) --held;
  const DirectionLaunch launch{p, {p, element_bytes(P), held}};
  const void* kernel = reinterpret_cast<const void*>(request.backward ? grid_lstm_2d_bwd_kernel<P>
                                                                      : grid_lstm_2d_fwd_kernel<P>);
  prepare(kernel, device);
  launch_plainly(kernel, launch, p.parts * p.directions, kMaxWarps, launch.layout.bytes,
                 request.stream);
  return true;
}

template <Precision P>
void add_grid_lstm_2d(Launchers& launchers) {
  add_launcher<DirectionParams, launch_directions<P>>(launchers, "grid_lstm_2d");
}

}  // namespace gridlstm::cuda
