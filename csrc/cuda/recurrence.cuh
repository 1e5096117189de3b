// Runs the steps of a recurrence, each a product with an epilogue. A Pass supplies the rest:
//
//   Launch, kPrecision, kTiling, kHasBias, and the params, p
//   column(axis, gate, unit)        its row of weight_hh, and its place in the bias
//   max_rows(step)                  operand rows for each sample, at most
//   Item(pass, step, axis)          a lane's view of one axis in one step, with
//     rows()                        operand rows for each sample
//     samples_of(share)             how many of the block's samples have them
//     operand()                     the operand's buffer, as runs
//     operand_run(sample, row, run) the index of a run there, or -1 for zeros
//     locate(sample, row, present)  takes up the row that the lane finishes
//     load(unit)                    the `Inputs` of a quad's epilogue. Other blocks may still be in
//                                   the last step, so they must not write these.
//     finish(unit, inputs, sums)    the epilogue; all lanes call it together
//
// For backward, weight_hh comes transposed, so that the depth is contiguous. An epilogue, like a
// cell, leaves the compiler no product to fuse with a sum: cells.cuh says why.
#pragma once

#include "launch.h"
#include "tile.cuh"

namespace gridlstm::cuda {

// A poll is a trip to L2, so these take many seconds, where a step takes microseconds. Unlike a
// clock, their count stands still while a debugger or another process has the GPU.
constexpr int kMaxPolls = 1 << 27;

// Copies `count` chunks of each quarter of the block's weights, from chunk `first` on, as
// (tile, quarter, chunk, column).
template <int Bands, typename Pass>
GRIDLSTM_DEVICE void load_weights(const Pass& pass, const Tiling& tiling, const Plan& plan,
                                  const Share& share, Word to, int first, int count) {
  constexpr int kColumns = Bands * kBandColumns, kGates = Pass::kTiling.bands();
  // A warp takes eight columns at a time, which fills every bank once.
  const Word thread = unhoisted(thread_index());
  const int piece = thread % kPieces;
  GRIDLSTM_ROLLED
  for (int block_column = thread / kPieces; block_column < share.tiles * kQuarters * kColumns;
       block_column += plan.warps * kWarpLanes / kPieces) {
    const int part = block_column / kColumns, column = block_column % kColumns,
              band = column / kBandColumns;
    const int tile = share.first_tile + part / kQuarters;
    const int unit = tiling.first_unit(tile) + band / kGates * kBandColumns +
                     unit_of_column(column % kBandColumns);
    const Quarter quarter = tiling.quarter(part % kQuarters);
    const Index row = pass.column(tiling.axis_of(tile), band % kGates, unit);
    const char* from = static_cast<const char*>(pass.p.weight_hh) + row * tiling.depth_bytes() +
                       quarter.run * tiling.run_bytes() + quarter.first;
    const Word start =
        to + part * plan.window * kColumns * kChunkBytes + piece_offset(column, piece);
    GRIDLSTM_ROLLED
    for (int chunk = 0; chunk < count; ++chunk) {
      const int byte = (first + chunk) * kChunkBytes + piece * kPieceBytes;
      copy_async(start + chunk * kColumns * kChunkBytes, from + byte,
                 unit < tiling.hidden && byte < quarter.bytes);
    }
  }
  commit_copies();
  await_copies<0>();
  sync_block();  // every warp reads columns that others copied
}

// A block group's barrier has two halves, so that a block can prepare its next step in between.
// After the first, the block's own writes are visible to it.
GRIDLSTM_DEVICE void arrive(const Schedule& launch, const Share& share) {
  sync_block();
  // The release stalls its warp, and the last one is the likeliest to be idle.
  if (launch.plan.slices > 1 && thread_index() == launch.plan.warps * kWarpLanes - 1) {
    signal(launch.arrivals + share.block_group);
  }
}

// Returns once every block of the block group has arrived `times` times, with their writes visible.
GRIDLSTM_DEVICE void await_group(const Schedule& launch, const Share& share, unsigned times) {
  if (launch.plan.slices == 1) return;
  if (thread_index() == 0) {
    GRIDLSTM_ROLLED
    for (int polls = 0; poll(launch.arrivals + share.block_group) < times * launch.plan.slices;) {
      if (++polls == kMaxPolls) fail("gridlstm: a block waited in vain for the rest of its group");
    }
  }
  sync_block();
}

// Finds the tile's rows, from `first_row` on, of which `rows` exist. Each lane finds one, since
// that takes a division, and then gets its own from the others.
template <typename Item>
GRIDLSTM_DEVICE Operand locate_rows(Item& item, const Tiling& tiling, const Share& share,
                                    int first_row, int rows, int quarter_index, int lane) {
  const Quarter quarter = tiling.quarter(quarter_index);
  const unsigned operand_row = lane < rows ? first_row + lane : 0, each = item.rows();
  const int sample = share.first_sample + operand_row / each, row = operand_row % each;
  const Index run = lane < rows ? item.operand_run(sample, row, quarter.run) : -1;

  Operand operand{static_cast<const char*>(item.operand()) + quarter.first, quarter.bytes, {}};
  GRIDLSTM_UNROLL
  for (int i = 0; i < kLaneRows; ++i) {
    operand.rows[i] = shuffle(run * tiling.run_bytes(), row_of_lane(quarter_index, lane, i));
  }
  const int lane_row = row_of_lane(quarter_index, lane, 0);
  item.locate(shuffle(sample, lane_row), shuffle(row, lane_row), lane_row < rows);
  return operand;
}

// The bias travels during the exchange. Any earlier, its registers would spill.
template <Precision P, int Bands, int Stages, typename Pass>
GRIDLSTM_DEVICE void add_quarters_and_bias(WarpTile<P, Bands, Stages>& product, const Pass& pass,
                                           const Tiling& tiling, int axis, int first_unit) {
  if constexpr (Pass::kHasBias) {
    constexpr int kGates = Pass::kTiling.gates;
    Packed<P> bias[Bands];
    GRIDLSTM_UNROLL
    for (int band = 0; band < Bands; ++band) {
      const int unit = first_unit + band / kGates * kBandColumns;
      bias[band] = Buffer<P, true>{pass.p.bias}.packed(pass.column(axis, band % kGates, unit),
                                                       pass.p.bias && unit < tiling.hidden);
    }
    product.add_quarters();
    GRIDLSTM_UNROLL
    for (int band = 0; band < Bands; ++band) bias[band].add_to(product.sums[0][band]);
  } else {
    product.add_quarters();
  }
}

template <typename Pass, int Shape>
GRIDLSTM_KERNEL(kMaxWarps, 1)
void recurrence_kernel(GRIDLSTM_ARGUMENT(typename Pass::Launch) launch) {
  constexpr Tiling kTiling = Pass::kTiling.in_shape(Shape);
  constexpr int kWidth = kTiling.width(), kBands = kTiling.bands();
  using Tile = WarpTile<Pass::kPrecision, kBands, kTiling.stages()>;

  Tiling tiling = kTiling;
  tiling.hidden = static_cast<int>(launch.p.hidden);
  const Plan& plan = launch.plan;
  const Share share = plan.share(block_index(), tiling.tiles(), launch.p.samples);
  const Pass pass(launch, share.direction);

  // The shuffle tells the compiler that all lanes agree, and so take each branch together.
  const int warp = shuffle(thread_index() / kWarpLanes, 0) & (kMaxWarps - 1);
  const int quarter = warp % kQuarters;
  const Word weights = shared_base() + plan.warps * Tile::kRingBytes;
  const bool resident = plan.window == tiling.chunks();
  if (resident) load_weights<kBands>(pass, tiling, plan, share, weights, 0, plan.window);

  for (int step = launch.first_step; step < launch.last_step; ++step) {
    if (step > launch.first_step) arrive(launch, share);
    // Backward's first operand is zero.
    const int chunks = step > 0 || !tiling.backward ? tiling.chunks() : 0;

    // The warpgroups take items in rounds. An idle one still takes part in the block's barriers.
    const int items = ceil_div(share.samples * pass.max_rows(step), kTileRows) * share.tiles;
    for (int round = 0; round < items; round += plan.warps / kQuarters) {
      const int lane = unhoisted(thread_index()) % kWarpLanes;
      const unsigned item_index = round + warp / kQuarters, tiles = share.tiles;
      const int tile_in_slice = item_index % tiles, tile = share.first_tile + tile_in_slice;
      const int first_row = item_index / tiles * kTileRows;
      typename Pass::Item item(pass, step, tiling.axis_of(tile));
      const int rows = item.samples_of(share) * item.rows() - first_row;
      const bool waits = round == 0 && step > launch.first_step;
      if (rows <= 0 && resident && !waits) continue;

      // The epilogue's inputs travel while the block waits for its group, or else for the operand.
      Tile product(locate_rows(item, tiling, share, first_row, rows, quarter, lane), shared_base(),
                   warp, lane);
      if (!waits && rows > 0 && chunks > 0) product.start();
      const int unit = tiling.first_unit(tile) + lane % 4 * kQuadUnits;
      typename Pass::Item::Inputs inputs[kWidth];
      GRIDLSTM_UNROLL
      for (int w = 0; w < kWidth; ++w) inputs[w] = item.load(unit + w * kBandColumns);
      if (waits) await_group(launch, share, step - launch.first_step);

      GRIDLSTM_ROLLED
      for (int first = 0; first < chunks; first += plan.window) {
        const int count = smaller(plan.window, chunks - first);
        if (rows > 0 && (waits || first > 0)) product.start();
        if (!resident) {
          sync_block();  // every warp has used up the last window
          load_weights<kBands>(pass, tiling, plan, share, weights, first, count);
        }
        const int part = tile_in_slice * kQuarters + quarter;
        const Word warp_weights = weights + part * plan.window * Tile::kWeightChunkBytes;
        if (rows > 0) product.multiply(count, warp_weights);
      }
      if (rows <= 0) continue;
      add_quarters_and_bias(product, pass, tiling, tiling.axis_of(tile), unit);
      GRIDLSTM_UNROLL
      for (int w = 0; w < kWidth; ++w) {
        item.finish(unit + w * kBandColumns, inputs[w], product.sums[0] + w * kBands / kWidth);
      }
    }
  }
}

template <typename Forward, typename Backward>
RecurrenceKernels recurrence_kernels() {
  const auto address = [](auto* kernel) { return reinterpret_cast<const void*>(kernel); };
  constexpr Tiling kTiling = Forward::kTiling;
  return {kTiling.axes,
          kTiling.gates,
          kTiling.element_bytes,
          {address(&recurrence_kernel<Forward, 0>), address(&recurrence_kernel<Forward, 1>)},
          {address(&recurrence_kernel<Backward, 0>), address(&recurrence_kernel<Backward, 1>)}};
}

}  // namespace gridlstm::cuda
