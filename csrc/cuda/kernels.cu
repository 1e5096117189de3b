// The kernels of one precision. Compiled once for each, with GRIDLSTM_PRECISION naming it.
#include "attention.cuh"
#include "backward.cuh"
#include "forward.cuh"
#include "recurrence.cuh"
#include "scan.cuh"

namespace gridlstm::cuda {

template <typename Function>
static const void* address(Function* kernel) {
  return reinterpret_cast<const void*>(kernel);
}

template <typename Pass>
static const void* recurrence() {
  return address(&recurrence_kernel<Pass>);
}

template <Precision P>
Kernels find_kernels() {
  Kernels found{};
  found.grid = {recurrence<Forward<P, 4>>(), recurrence<Backward<P, 4>>()};
  found.attention_grid = {recurrence<Forward<P, 2>>(), recurrence<Backward<P, 2>>()};
  found.lstm = {recurrence<ScanForward<P, 4>>(), recurrence<ScanBackward<P>>()};
  found.sentinel_lstm = {recurrence<ScanForward<P, 5>>(), found.lstm.backward};
  if constexpr (P != Precision::kTf32) {
    found.attention = address(&attention_kernel<P>);
    found.attention_scores_bwd = address(&attention_scores_bwd_kernel<P>);
    found.attention_tanh_bwd = address(&attention_tanh_bwd_kernel<P>);
  }
  return found;
}

template Kernels find_kernels<Precision::GRIDLSTM_PRECISION>();

}  // namespace gridlstm::cuda
