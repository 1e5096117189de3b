// Computes a warpgroup's product of kTileRows operand rows with one tile of weights. It knows
// nothing of grids.
//
// The weights are in shared memory. Each warp multiplies a quarter of the depth, and streams that
// part of the operand from L2 through a ring of its own. Then the warps exchange their sums, and
// each is left with the totals of eight rows.
#pragma once

#include "quad.cuh"

namespace gridlstm::cuda {

constexpr int kPieces = kChunkBytes / kPieceBytes;
// A lane copies, and sums, one row in every eight.
constexpr int kLaneRows = kTileRows / 8;

static_assert(kPieces == 4 && kPieces * kQuadUnits == kBandColumns,
              "four lanes must cover one row of a chunk, and one row of a band");
static_assert(kLaneRows == kQuarters, "each warp must be left with one row a lane");

// Which of the tile's rows is a lane's row i. Each warp starts with those that it will be left
// with, so all warps keep the same registers and give away the others.
GRIDLSTM_DEVICE int row_of_lane(int quarter, int lane, int i) {
  return 8 * (i ^ quarter) + lane / 4;
}

// Where a piece lies in a chunk of shared memory. The swizzle spreads the same piece of any eight
// aligned rows, which is what ldmatrix reads at once, over all 32 banks.
GRIDLSTM_DEVICE Word piece_offset(int row, int piece) {
  return row * kChunkBytes + (piece ^ (row >> 1 & 3)) * kPieceBytes;
}

// mma gives lane t the columns 2t and 2t + 1 of each half of a band. Putting the weights in this
// order makes those four the consecutive units 4t to 4t + 3.
GRIDLSTM_DEVICE int unit_of_column(int column) {
  return column % 8 / 2 * 4 + column / 8 * 2 + column % 2;
}

// One warp's quarter of the operand.
struct Operand {
  const char* base;
  int bytes;              // of the quarter, in each row
  Index rows[kLaneRows];  // a lane's, as bytes from the base. If negative, the row is zeros.
};

template <Precision P, int Bands, int Stages>
class WarpTile {
 public:
  static_assert(Bands >= 1 && Bands <= 8, "the sums must fit in registers");
  static_assert(Stages == 2 || Stages == 4, "the ring is filled and drained in unrolled loops");
  static constexpr int kRingBytes = Stages * kStageBytes;
  static constexpr int kWeightChunkBytes = Bands * kBandColumns * kChunkBytes;

  Quad sums[kLaneRows][Bands] = {};

  // The rings of the block's warps lie one after another, from `rings` on.
  GRIDLSTM_DEVICE WarpTile(const Operand& operand, Word rings, int warp, int lane)
      : rings_(rings), warp_(warp), lane_(lane) {
    const int byte = lane % kPieces * kPieceBytes;
    GRIDLSTM_UNROLL
    for (int i = 0; i < kLaneRows; ++i) {
      next_[i] = operand.base + operand.rows[i] + byte;
      left_[i] = operand.rows[i] < 0 ? 0 : operand.bytes - byte;
    }
  }

  // Starts to fill the ring with the operand's next chunks.
  GRIDLSTM_DEVICE void start() const {
    GRIDLSTM_UNROLL
    for (int stage = 0; stage < Stages; ++stage) fetch(stage, stage);
  }

  // After `start`, adds the product of `count` chunks, whose weights lie from `weights` on.
  GRIDLSTM_DEVICE void multiply(int count, Word weights) {
    await_copies<Stages - 1>();
    sync_warp();
    GRIDLSTM_ROLLED
    for (; count > Stages; count -= Stages, weights += Stages * kWeightChunkBytes) {
      GRIDLSTM_UNROLL
      for (int stage = 0; stage < Stages; ++stage) {
        use_up(stage, weights);
        fetch(stage, Stages + stage);
      }
      advance(Stages);
    }
    GRIDLSTM_UNROLL
    for (int stage = 0; stage < Stages; ++stage) {
      if (stage > 0 && stage == count) break;
      use_up(stage, weights);
      commit_copies();  // of nothing, so that the count to wait for stays the same
    }
    advance(count);
    await_copies<0>();  // copies may still be on their way to stages that were not needed
    sync_warp();
  }

  // Leaves the totals of the lane's row 0 in sums[0]. All warps of the warpgroup call it together.
  // Addition commutes, so a total is (q0 + q1) + (q2 + q3) whichever warp forms it.
  GRIDLSTM_DEVICE void add_quarters() {
    // The sums travel in pairs, since mma leaves the halves of a quad in registers that lie apart.
    constexpr int kPairBytes = 8, kSlotBytes = kWarpLanes * kPairBytes, kOthers = kQuarters - 1;
    constexpr int kPairs = 2 * Bands, kBatch = kRingBytes / (kOthers * kSlotBytes);
    const auto slot = [&](int warp, int pair, int i) {
      return ring(warp) + (pair % kBatch * kOthers + i - 1) * kSlotBytes + lane_ * kPairBytes;
    };
    const auto sum = [&](int pair, int i) { return sums[i][pair / 2] + pair % 2 * 2; };
    GRIDLSTM_UNROLL
    for (int first = 0; first < kPairs; first += kBatch) {
      GRIDLSTM_UNROLL
      for (int pair = first; pair < smaller(first + kBatch, kPairs); ++pair) {
        GRIDLSTM_UNROLL
        for (int i = 1; i < kQuarters; ++i) {
          store_shared(slot(warp_, pair, i), {sum(pair, i)[0], sum(pair, i)[1]});
        }
      }
      sync_warpgroup(warp_ / kQuarters);
      GRIDLSTM_UNROLL
      for (int pair = first; pair < smaller(first + kBatch, kPairs); ++pair) {
        float others[kOthers][2], *total = sum(pair, 0);
        GRIDLSTM_UNROLL
        for (int i = 1; i < kQuarters; ++i) load_shared(others[i - 1], slot(warp_ ^ i, pair, i));
        GRIDLSTM_UNROLL
        for (int u = 0; u < 2; ++u)
          total[u] = (total[u] + others[0][u]) + (others[1][u] + others[2][u]);
      }
      sync_warpgroup(warp_ / kQuarters);  // the rings are written again
    }
  }

 private:
  GRIDLSTM_DEVICE Word ring(int warp) const { return rings_ + warp * kRingBytes; }

  GRIDLSTM_DEVICE void advance(int chunks) {
    GRIDLSTM_UNROLL
    for (int i = 0; i < kLaneRows; ++i) {
      next_[i] += chunks * kChunkBytes, left_[i] -= chunks * kChunkBytes;
    }
  }

  // Every address is a register plus a constant, and the end of a row needs no branch.
  GRIDLSTM_DEVICE void fetch(int stage, int ahead) const {
    const Word to = ring(warp_) + piece_offset(lane_ / kPieces, lane_ % kPieces);
    GRIDLSTM_UNROLL
    for (int i = 0; i < kLaneRows; ++i) {
      copy_async(to + stage * kStageBytes + 8 * i * kChunkBytes, next_[i] + ahead * kChunkBytes,
                 left_[i] > ahead * kChunkBytes);
    }
    commit_copies();
  }

  // Multiplies one stage. Afterwards no lane reads it any more, and all have the next one.
  GRIDLSTM_DEVICE void use_up(int stage, Word weights) {
    const Word rows = ring(warp_) + stage * kStageBytes;
    if constexpr (P == Precision::kFloat32) {
      multiply_exactly(rows, weights + stage * kWeightChunkBytes);
    } else {
      multiply_on_tensor_cores(rows, weights + stage * kWeightChunkBytes);
    }
    await_copies<Stages - 2>();
    sync_warp();
  }

  static GRIDLSTM_DEVICE void load_fragment(Word (&fragment)[4], Word row) {
    load_matrices(fragment, row);
    if constexpr (P == Precision::kTf32) {
      for (Word& word : fragment) word = round_to_tf32(word);
    }
  }

  GRIDLSTM_DEVICE void multiply_on_tensor_cores(Word rows, Word weights) {
    const Word a_start = piece_offset(lane_ % 16, lane_ / 16);
    const Word b_start = piece_offset(lane_ / 16 * 8 + lane_ % 8, lane_ / 8 % 2);
    // Unrolled, the loads of both halves of a chunk are hoisted, and spill beside eight bands.
    GRIDLSTM_UNROLL_BY(Bands == 8 ? 1 : 2)
    for (Word byte = 0; byte < kChunkBytes; byte += kChunkBytes / 2) {
      const Word a_row = rows + (a_start ^ byte), b_row = weights + (b_start ^ byte);
      Word a[2][4];
      GRIDLSTM_UNROLL
      for (int half = 0; half < 2; ++half) load_fragment(a[half], a_row + half * 16 * kChunkBytes);
      GRIDLSTM_UNROLL
      for (int band = 0; band < Bands; ++band) {
        Word b[4];
        load_fragment(b, b_row + band * kBandColumns * kChunkBytes);
        GRIDLSTM_UNROLL
        for (int half = 0; half < 2; ++half) {
          Quad &upper = sums[2 * half][band], &lower = sums[2 * half + 1][band];
          mma<P>(upper[0], upper[1], lower[0], lower[1], a[half], b[0], b[1]);
          mma<P>(upper[2], upper[3], lower[2], lower[3], a[half], b[2], b[3]);
        }
      }
    }
  }

  // The same sums in the same lanes, by fused multiply-adds.
  GRIDLSTM_DEVICE void multiply_exactly(Word rows, Word weights) {
    GRIDLSTM_ROLLED  // unrolled, the loads of all four pieces are hoisted, and spill
    for (int piece = 0; piece < kPieces; ++piece) {
      float a[kLaneRows][4];
      GRIDLSTM_UNROLL
      for (int i = 0; i < kLaneRows; ++i) {
        load_shared(a[i], rows + piece_offset(lane_ / 4 + 8 * i, piece));
      }
      GRIDLSTM_UNROLL
      for (int element = 0; element < Bands * kQuadUnits; ++element) {
        const int band = element / kQuadUnits, u = element % kQuadUnits;
        const int column = band * kBandColumns + u / 2 * 8 + u % 2 + lane_ % 4 * 2;
        float b[4];
        load_shared(b, weights + piece_offset(column, piece));
        GRIDLSTM_UNROLL
        for (int i = 0; i < kLaneRows; ++i) {
          GRIDLSTM_UNROLL
          for (int k = 0; k < 4; ++k) sums[i][band][u] = fmaf(a[i][k], b[k], sums[i][band][u]);
        }
      }
    }
  }

  const Word rings_;
  const int warp_, lane_;
  const char* next_[kLaneRows];  // the lane's piece of the next chunk, in each of its rows
  int left_[kLaneRows];          // the bytes from there to the end of the quarter
};

}  // namespace gridlstm::cuda
