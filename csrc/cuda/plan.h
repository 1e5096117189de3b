// Plans a recurrence's launch, as a pure function of its sizes and of the device's properties.
#pragma once

#include <algorithm>
#include <optional>

#include "geometry.h"

namespace gridlstm::cuda {

struct RecurrenceSizes {
  Tiling tiling;
  Index directions, samples, rows, cols;
};

struct Device {
  int multiprocessors;
  int shared_bytes;  // the most that a block may opt in to
  bool cooperative;
};

// The bytes that all blocks' operands take through L2, if no row is zero.
inline Index operand_bytes(const RecurrenceSizes& p, const Plan& plan) {
  const Tiling tiling = p.tiling.in_shape(plan.shape);
  return p.directions * p.samples * p.rows * p.cols * tiling.tiles() * tiling.depth_bytes();
}

// The rounds that a block takes over `rows` operand rows.
inline Index round_count(const Plan& plan, Index rows) {
  return ceil_div<Index>(ceil_div<Index>(rows, kTileRows) * plan.tiles_per_slice,
                         plan.warps / kQuarters);
}

// Only ranks the plans, so a poor constant costs time and never correctness. The constants are in
// clock cycles, and none is fitted to timings.
inline double estimated_cycles(const RecurrenceSizes& p, const Plan& plan, const Device& device) {
  const Tiling tiling = p.tiling.in_shape(plan.shape);
  // The stall counts in the bfloat16 kernels for sm_90, which docs/gpu-resources.md lists: of a
  // chunk, and of the rest of a round, which finds the rows, exchanges the sums and runs the gates.
  const double chunk = 24 + 47 * tiling.bands();
  const double epilogue = 1000 + 300 * tiling.width() + 160 * tiling.bands();
  // These are reasoned from published figures.
  constexpr double kLatency = 500;       // of a ring's filling, from L2
  constexpr double kBytesPerCycle = 48;  // from L2 to one multiprocessor
  constexpr double kBarrier = 2000, kLaunch = 5000;

  const Index steps = step_count(tiling.backward, p.rows, p.cols);
  const int windows = ceil_div(tiling.chunks(), plan.window);
  const int fillings = ceil_div(tiling.chunks(), tiling.stages());
  const double weights = kLatency + 1.0 * plan.tiles_per_slice * tiling.chunks() *
                                        tiling.window_bytes() / kBytesPerCycle;
  // Diagonals grow and then shrink alike, so a few from the first half stand for all.
  constexpr int kDiagonals = 3;
  double step = 0;
  for (int diagonal = 0; diagonal < kDiagonals; ++diagonal) {
    const Index length =
        std::min({steps * (2 * diagonal + 1) / (4 * kDiagonals) + 1, p.rows, p.cols});
    const Index rows = ceil_div<Index>(p.samples, plan.groups) * length;
    const Index items = ceil_div<Index>(rows, kTileRows) * plan.tiles_per_slice;
    const Index rounds = round_count(plan, rows);
    // The warpgroups share the tensor cores, but wait and finish side by side.
    const double product = rounds * windows * kLatency + items * tiling.chunks() * chunk;
    const double copy = 1.0 * rows * plan.tiles_per_slice * tiling.depth_bytes() / kBytesPerCycle;
    const double reloads = plan.persistent ? 0 : windows > 1 ? rounds * weights : weights;
    step += std::max({product, copy, rounds * fillings * kLatency}) + rounds * epilogue + reloads;
  }
  step /= kDiagonals;
  if (plan.persistent) return weights + steps * (step + (plan.slices > 1 ? kBarrier : 0));
  return steps * (kLaunch + ceil_div(plan.blocks, device.multiprocessors) * step);
}

// Each block keeps `tiles` tiles of the weights for all steps. A block group's blocks wait for each
// other, so all blocks must be resident at once, and there is at most one for each multiprocessor.
inline std::optional<Plan> plan_persistent(const RecurrenceSizes& p, const Device& device,
                                           int shape, int warps, int tiles) {
  const Tiling tiling = p.tiling.in_shape(shape);
  const int slices = ceil_div(tiling.tiles(), tiles), directions = static_cast<int>(p.directions);
  int groups = std::min(device.multiprocessors / slices, kMaxBlockGroups) / directions;
  if (slices == 1) {
    groups = std::max(groups, 1);  // a block with all the weights waits for no one
  } else if (!device.cooperative || groups == 0) {
    return std::nullopt;
  }
  groups = static_cast<int>(std::min<Index>(groups, p.samples));
  const int bytes = warps * tiling.ring_bytes() + tiles * tiling.chunks() * tiling.window_bytes();
  return Plan{true,  shape,           warps, slices, groups, slices * groups * directions,
              tiles, tiling.chunks(), bytes};
}

// Each launch reads the weights again, `window` chunks at a time. A block gets enough samples to
// be worth that reading, or fewer if that fills the device.
inline Plan plan_stepwise(const RecurrenceSizes& p, const Device& device, int shape, int warps,
                          int window) {
  constexpr Index kRows = 8 * kTileRows;
  const Tiling tiling = p.tiling.in_shape(shape);
  const int tiles = tiling.tiles();
  const Index samples = std::max<Index>(kRows / std::min(p.rows, p.cols), 1);
  const Index to_fill = device.multiprocessors / (tiles * p.directions);
  const int groups =
      static_cast<int>(std::min(std::max(ceil_div(p.samples, samples), to_fill), p.samples));
  const int blocks = static_cast<int>(tiles * groups * p.directions);
  const int bytes = warps * tiling.ring_bytes() + window * tiling.window_bytes();
  return {false, shape, warps, tiles, groups, blocks, 1, window, bytes};
}

// The quickest plan of one launch, or else the quickest that goes by steps. That needs 48 KB of
// shared memory, which every GPU has.
inline Plan make_plan(const RecurrenceSizes& p, const Device& device, bool may_persist) {
  std::optional<Plan> best;
  double least = 0;
  const auto consider = [&](const std::optional<Plan>& plan) {
    if (!plan || (best && best->persistent && !plan->persistent)) return;
    const double cycles = estimated_cycles(p, *plan, device);
    if (!best || plan->persistent != best->persistent || cycles < least)
      best = plan, least = cycles;
  };
  for (int shape = 0; shape < kShapes; ++shape) {
    const Tiling tiling = p.tiling.in_shape(shape);
    for (int warps = kMaxWarps; warps >= kQuarters; warps -= kQuarters) {
      const int room = (device.shared_bytes - warps * tiling.ring_bytes()) / tiling.window_bytes();
      if (room <= 0) continue;
      consider(plan_stepwise(p, device, shape, warps, std::min(room, tiling.chunks())));
      const int most = may_persist ? std::min(room / tiling.chunks(), tiling.tiles()) : 0;
      for (int tiles = 1; tiles <= most; ++tiles) {
        consider(plan_persistent(p, device, shape, warps, tiles));
      }
    }
  }
  return best.value();
}

}  // namespace gridlstm::cuda
