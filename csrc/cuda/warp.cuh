// Serves the kernels whose warps each work alone. A warp reads nothing that another writes in the
// same launch, so its loads may go through L1.
#pragma once

#include "launch.h"
#include "quad.cuh"

namespace gridlstm::cuda {

constexpr int kBlockWarps = 4;
constexpr int kWarpUnits = kWarpLanes * kQuadUnits;

using CachedFloats = Buffer<Precision::kFloat32, true>;

// Over the lanes that differ only in their bits from `lowest` up. All of them get the result.
GRIDLSTM_DEVICE float sum_lanes(float value, int lowest = 1) {
  GRIDLSTM_UNROLL
  for (int mask = lowest; mask < kWarpLanes; mask *= 2) value += shuffle_xor(value, mask);
  return value;
}

GRIDLSTM_DEVICE Index warp_in_grid() {
  return Index{block_index()} * kBlockWarps + thread_index() / kWarpLanes;
}

GRIDLSTM_DEVICE float max_lanes(float value) {
  GRIDLSTM_UNROLL
  for (int mask = 1; mask < kWarpLanes; mask *= 2) value = larger(value, shuffle_xor(value, mask));
  return value;
}

GRIDLSTM_DEVICE int load_int(const std::int32_t* from, Index index, bool wanted = true) {
  return static_cast<int>(as_word(CachedFloats{from}.load_one(index, wanted)));
}

// Returns true, as a recurrence does that took one launch.
template <typename Kernel, typename Params>
bool launch_warps(Kernel* kernel, const Params& p, Index warps, const Request& request) {
  const OnDevice on(request.device);
  launch_plainly(reinterpret_cast<const void*>(kernel), p, ceil_div<Index>(warps, kBlockWarps),
                 kBlockWarps, 0, request.stream);
  return true;
}

}  // namespace gridlstm::cuda
