// Transposes the gradient of a sweep's weights, which is summed the other way round. For a single
// image, torch's copy would take as long as the backward sweep.
#pragma once

#include "packing.h"
#include "pass.h"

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
      copy_transposed(Rows<float>{to, p.rows}, Rows<const float>{from, p.cols}, p.rows,
                      min(kLanes, p.cols - col));
    });
  }
};

inline void add_transpose(Kernels& kernels) { add_pass<TransposePass>(kernels, "transpose"); }

}  // namespace gridlstm::GRIDLSTM_ISA
