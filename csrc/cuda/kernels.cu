// Lists the ops of the GPU. Compiled once for each precision, with GRIDLSTM_PRECISION naming it.
#include "adaptive_attention.cuh"
#include "grid_lstm.cuh"
#include "grid_lstm_2d.cuh"
#include "sentinel_lstm.cuh"
#include "spatial_attention.cuh"
#include "word_loop.cuh"

namespace gridlstm::cuda {

template <Precision P>
Launchers list_launchers() {
  Launchers launchers;
  add_grid_lstm<P>(launchers);
  add_grid_lstm_2d<P>(launchers);
  add_sentinel_lstm<P>(launchers);
  if constexpr (P != Precision::kTf32) {  // these multiply no matrices
    add_adaptive_attention<P>(launchers);
    add_spatial_attention<P>(launchers);
    add_word_loop<P>(launchers);
  }
  return launchers;
}

template Launchers list_launchers<Precision::GRIDLSTM_PRECISION>();

}  // namespace gridlstm::cuda
