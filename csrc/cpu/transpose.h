// Transposes the gradient of a sweep's weights, which is summed the other way round. For a single
// image, torch's copy would take as long as the backward sweep.
#pragma once

#include "pass.h"
#include "stored.h"

namespace gridlstm::GRIDLSTM_ISA {

// `count` matrices of floats, from (rows, cols) to (cols, rows).
struct TransposeParams {
  Index count, rows, cols;
  const float* source;
  float* out;
};

inline void read_params(const Keywords& keywords, TransposeParams& p) {
  GRIDLSTM_READ(count), GRIDLSTM_READ(rows), GRIDLSTM_READ(cols);
  GRIDLSTM_READ(source), GRIDLSTM_READ(out);
}

struct TransposePass : PlainPass<TransposeParams> {
  using PlainPass::PlainPass;

  void run() const {
    const Index strips = ceil_div(p.cols, kLanes), size = p.rows * p.cols;
    parallel(p.count * strips, threads, [&](Index part) {
      const Index col = part % strips * kLanes;
      const float* from = p.source + part / strips * size + col;
      float* to = p.out + part / strips * size + col * p.rows;
      for (Index row = 0; row < p.rows; row += kLanes) {
        Vec square[kLanes];
        for (Index i = 0; i < kLanes; ++i) {
          square[i] = row + i < p.rows ? load(from + (row + i) * p.cols, p.cols - col) : Vec{};
        }
        transpose(square);
        for (Index i = 0; i < min(kLanes, p.cols - col); ++i)
          store(to + i * p.rows + row, square[i], p.rows - row);
      }
    });
  }
};

inline void add_transpose(Kernels& kernels) { add_pass<TransposePass>(kernels, "transpose"); }

}  // namespace gridlstm::GRIDLSTM_ISA
