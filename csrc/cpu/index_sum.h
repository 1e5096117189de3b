// Sums rows by an index, which is the gradient of gathering them. torch's index_add_ takes three
// times as long, and rounds bfloat16 after every row.
#pragma once

#include "pass.h"
#include "stored.h"

namespace gridlstm::GRIDLSTM_ISA {

// Row i of `out` (count, width) sums the rows of `source` (rows, width) whose index is i, in order.
struct IndexSumParams {
  Index rows, count, width, out_stride;
  const Stored* source;
  const std::int64_t* index;
  Stored* out;
};

inline void read_params(const Keywords& keywords, IndexSumParams& p) {
  GRIDLSTM_READ(rows), GRIDLSTM_READ(count), GRIDLSTM_READ(width), GRIDLSTM_READ(out_stride);
  GRIDLSTM_READ(source), GRIDLSTM_READ(index), GRIDLSTM_READ(out);
}

// Each thread takes some columns, so it owns their sums.
struct IndexSumPass : PlainPass<IndexSumParams> {
  static Index workspace_size(const IndexSumParams& p, int /*threads*/) {
    return kPerWord == 1 ? 0 : p.count * p.width;
  }

  IndexSumPass(const IndexSumParams& params, const Resources& resources)
      : PlainPass(params, resources),
        sums(kPerWord == 1 ? reinterpret_cast<float*>(p.out) : resources.workspace),
        stride(kPerWord == 1 ? p.out_stride : p.width) {}

  void run() const {
    parallel(threads, threads, [&](Index part) {
      const Range cols = share(p.width, part, threads, 64);
      for (Index i = 0; i < p.count; ++i) fill_zeros(sums + i * stride + cols.begin, cols.size());
      for (Index row = 0; row < p.rows; ++row) {
        add(sums + p.index[row] * stride + cols.begin, p.source + row * p.width + cols.begin,
            cols.size());
      }
      for (Index i = 0; kPerWord > 1 && i < p.count; ++i) {
        copy(p.out + i * p.out_stride + cols.begin, sums + i * stride + cols.begin, cols.size());
      }
    });
  }

  float* const sums;
  const Index stride;
};

inline void add_index_sum(Kernels& kernels) { add_pass<IndexSumPass>(kernels, "index_sum"); }

}  // namespace gridlstm::GRIDLSTM_ISA
