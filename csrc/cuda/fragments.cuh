// Multiplies small matrices in one warp, on the tensor cores. The left-hand matrix is in shared
// memory. A *tile* of the result is 16 rows by 8 columns, in the lanes that `mma` describes.
#pragma once

#include "quad.cuh"

namespace gridlstm::cuda {

constexpr int kMmaRows = 16, kMmaCols = 8;
constexpr int kStepBytes = kChunkBytes / 2;  // of the depth, in one mma

// Rows in shared memory. The stride is an odd number of pieces, so ldmatrix meets no bank twice.
struct SharedRows {
  Word address;
  int stride;

  GRIDLSTM_DEVICE Word at(int row, int byte) const { return address + row * stride + byte; }
  GRIDLSTM_DEVICE SharedRows from(int row, int byte = 0) const { return {at(row, byte), stride}; }
};

// Which of 8 rows in shared memory is row g of an mma. Four neighbours lie two rows apart, so that
// 32 bytes of each fall in different banks.
GRIDLSTM_DEVICE int spread_row(int g) { return g % 4 * 2 + g / 4; }

// A lane's sums: two neighbouring columns, of a row and of the row eight below.
using TileSums = float[2][2];

// Float32 takes three products. Each factor is split into two TF32 numbers, and only the product of
// the small ones is dropped, which is 2^-22 of the whole.
template <Precision P>
GRIDLSTM_DEVICE void multiply_fragments(TileSums& c, const Word (&a)[4], Word b0, Word b1) {
  if constexpr (element_bytes(P) == 2) {
    mma<P>(c[0][0], c[0][1], c[1][0], c[1][1], a, b0, b1);
  } else {
    const auto add = [&](auto of_a, auto of_b) {
      const Word parts[4] = {of_a(a[0]), of_a(a[1]), of_a(a[2]), of_a(a[3])};
      mma<Precision::kTf32>(c[0][0], c[0][1], c[1][0], c[1][1], parts, of_b(b0), of_b(b1));
    };
    const auto large = [](Word x) { return round_to_tf32(x); };
    const auto small = [&](Word x) { return large(as_word(as_float(x) - as_float(large(x)))); };
    if constexpr (P == Precision::kFloat32) add(small, large), add(large, small);
    add(large, large);
  }
}

// A right-hand matrix in global memory, as `in_fragment_order` of _backends/cuda.py lays it out:
// for each tile's columns and each chunk of the depth, 16 bytes for each lane.
struct Fragments {
  const char* base;
  int chunks;

  GRIDLSTM_DEVICE const char* at(int tile, int chunk, int lane) const {
    return base + ((tile * chunks + chunk) * kWarpLanes + lane) * kPieceBytes;
  }
};

// Adds 16 rows of `a` times some tiles of `b`, which are `tile_step` apart. The weights come
// through L1, which keeps those of a narrow layer.
template <Precision P, int Tiles>
GRIDLSTM_DEVICE void multiply_weights(TileSums (&sums)[Tiles], SharedRows a, Fragments b,
                                      int first_tile, int tile_step, int lane) {
  const Word row = a.at(spread_row(lane % 8) + (lane & 8), lane / kMmaRows * kPieceBytes);
  GRIDLSTM_UNROLL_BY(2)
  for (int chunk = 0; chunk < b.chunks; ++chunk) {
    Word weights[Tiles][4];
    GRIDLSTM_UNROLL
    for (int i = 0; i < Tiles; ++i) {
      load_global<true>(weights[i], b.at(first_tile + i * tile_step, chunk, lane), true);
    }
    GRIDLSTM_UNROLL
    for (int step = 0; step < 2; ++step) {
      Word rows[4];
      load_matrices(rows, row + chunk * kChunkBytes + step * kStepBytes);
      GRIDLSTM_UNROLL
      for (int i = 0; i < Tiles; ++i) {
        multiply_fragments<P>(sums[i], rows, weights[i][2 * step], weights[i][2 * step + 1]);
      }
    }
  }
}

// Loads 16 columns of a matrix whose rows are one step of the depth. As a left-hand fragment, that
// is its transpose. Words i and i + 2 are also the right-hand fragment of tile i.
template <Precision P>
GRIDLSTM_DEVICE void load_columns(Word (&to)[4], SharedRows from, int lane) {
  if constexpr (element_bytes(P) == 2) {
    load_transposed_matrices(to, from.at(lane % 8 + lane / 16 * 8, lane / 8 % 2 * kPieceBytes));
  } else {
    GRIDLSTM_UNROLL
    for (int i = 0; i < 4; ++i) {
      float value[1];
      const int row = spread_row(lane % 4 + i / 2 * 4), col = lane / 4 + i % 2 * 8;
      load_shared(value, from.at(row, col * sizeof(float)));
      to[i] = as_word(value[0]);
    }
  }
}

// Stores a lane's two columns of one row, as elements of precision P.
template <Precision P>
GRIDLSTM_DEVICE void store_pair_if(bool takes_part, Word to, const float (&pair)[2]) {
  if constexpr (element_bytes(P) == 2) {
    const float word[1] = {as_float(pack_pair<P>(pair[0], pair[1]))};
    store_shared_if(takes_part, to, word);
  } else {
    store_shared_if(takes_part, to, pair);
  }
}

}  // namespace gridlstm::cuda
