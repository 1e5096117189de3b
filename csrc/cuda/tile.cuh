// One warp's product of kTileRows operand rows with one tile of weights. It knows nothing of grids.
//
// The weights are in shared memory. The operand streams from L2 through a ring that belongs to the
// warp alone, so the warps of a block never wait for each other inside a step.
#pragma once

#include "quad.cuh"

namespace gridlstm::cuda {

constexpr int kPieces = kChunkBytes / kPieceBytes;
// A lane copies, and gets the results of, rows lane / 4 + 8i.
constexpr int kLaneRows = kTileRows / 8;

static_assert(kPieces == 4 && kPieces * kQuadUnits == kBandColumns,
              "four lanes must cover one row of a chunk, and one row of a band");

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

// A lane's rows of the operand. Each row is two runs of memory, which are equally long.
struct Operand {
  const char* base;
  int bytes;                 // of a whole row
  Index runs[kLaneRows][2];  // byte offsets from the base
  bool present[kLaneRows];   // an absent row reads as zeros
};

template <Precision P, int Bands>
class WarpTile {
 public:
  static_assert(Bands >= 1 && Bands <= 5, "the sums must fit in registers");
  static constexpr int kWeightChunkBytes = Bands * kBandColumns * kChunkBytes;

  Quad sums[kLaneRows][Bands] = {};

  // `rows` of the tile's rows are in use. It must be the same in all lanes.
  GRIDLSTM_DEVICE WarpTile(Word ring, int lane, int rows)
      : ring_(ring), lane_(lane), second_half_(rows > kTileRows / 2) {}

  // Adds the product over `count` chunks, from `first` on, whose weights start at `weights`.
  GRIDLSTM_DEVICE void multiply(const Operand& operand, int first, int count, Word weights) {
    GRIDLSTM_UNROLL
    for (int ahead = 0; ahead < kStages - 1; ++ahead) fetch(operand, first, ahead, count);
    GRIDLSTM_ROLLED
    for (int at = 0; at < count; ++at) {
      await_copies<kStages - 2>();
      sync_warp();  // all lanes' pieces of this chunk are in, and the one before is used up
      fetch(operand, first, at + kStages - 1, count);
      if constexpr (P == Precision::kFloat32) {
        multiply_exactly(stage(at), weights + at * kWeightChunkBytes);
      } else {
        multiply_on_tensor_cores(stage(at), weights + at * kWeightChunkBytes);
      }
    }
    sync_warp();  // the next call fills the ring again
  }

 private:
  GRIDLSTM_DEVICE Word stage(int at) const {
    return ring_ + static_cast<Word>(at) % kStages * (kTileRows * kChunkBytes);
  }

  // Commits even when there is nothing left to copy, so that the count to wait for stays the same.
  GRIDLSTM_DEVICE void fetch(const Operand& operand, int first, int at, int count) const {
    if (at < count) {
      const int piece = lane_ % kPieces, byte = (first + at) * kChunkBytes + piece * kPieceBytes;
      const bool second = byte >= operand.bytes / 2;
      const int within = second ? byte - operand.bytes / 2 : byte;
      GRIDLSTM_UNROLL
      for (int i = 0; i < kLaneRows; ++i) {
        const bool wanted = operand.present[i] && byte < operand.bytes;
        const Index offset = (second ? operand.runs[i][1] : operand.runs[i][0]) + within;
        copy_async(stage(at) + piece_offset(lane_ / kPieces + 8 * i, piece),
                   operand.base + (wanted ? offset : 0), wanted);
      }
    }
    commit_copies();
  }

  static GRIDLSTM_DEVICE void load_fragment(Word (&fragment)[4], Word row) {
    load_matrices(fragment, row);
    if constexpr (P == Precision::kTf32) {
      for (Word& word : fragment) word = round_to_tf32(word);
    }
  }

  GRIDLSTM_DEVICE void multiply_on_tensor_cores(Word rows, Word weights) {
    GRIDLSTM_UNROLL
    for (int piece = 0; piece < kPieces; piece += 2) {
      Word a[2][4], b[Bands][4];
      const Word a_row = rows + piece_offset(lane_ % 16, piece + lane_ / 16);
      const Word b_row = weights + piece_offset(lane_ / 16 * 8 + lane_ % 8, piece + lane_ / 8 % 2);
      GRIDLSTM_UNROLL
      for (int half = 0; half < 2; ++half) load_fragment(a[half], a_row + half * 16 * kChunkBytes);
      GRIDLSTM_UNROLL
      for (int band = 0; band < Bands; ++band) {
        load_fragment(b[band], b_row + band * kBandColumns * kChunkBytes);
      }
      GRIDLSTM_UNROLL
      for (int half = 0; half < 2; ++half) {
        if (half == 1 && !second_half_) break;
        GRIDLSTM_UNROLL
        for (int band = 0; band < Bands; ++band) {
          Quad &upper = sums[2 * half][band], &lower = sums[2 * half + 1][band];
          mma<P>(upper[0], upper[1], lower[0], lower[1], a[half], b[band][0], b[band][1]);
          mma<P>(upper[2], upper[3], lower[2], lower[3], a[half], b[band][2], b[band][3]);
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
      for (int at = 0; at < Bands * kQuadUnits; ++at) {
        const int band = at / kQuadUnits, u = at % kQuadUnits;
        const int column = band * kBandColumns + u / 2 * 8 + u % 2 + lane_ % 4 * 2;
        float b[4];
        load_shared(b, weights + piece_offset(column, piece));
        GRIDLSTM_UNROLL
        for (int i = 0; i < kLaneRows; ++i) {
          GRIDLSTM_UNROLL
          for (int k = 0; k < 4; ++k) sums[i][band][u] += a[i][k] * b[k];
        }
      }
    }
  }

  const Word ring_;
  const int lane_;
  const bool second_half_;
};

}  // namespace gridlstm::cuda
