// What the bindings hand to the CPU kernels. Everything is float32, and nothing allocates or fails.
#pragma once

#include "../common/problems.h"

namespace gridlstm {

template <typename T>
struct Strided {
  T* data;
  Index row_stride, col_stride;

  Strided from(Index row, Index col) const {
    return {data + row * row_stride + col * col_stride, row_stride, col_stride};
  }
};

// c (m, n) = a (m, k) times b (k, n). a and b have any strides; the rows of c are contiguous.
struct Matmul {
  Index m, n, k;
  Strided<const float> a, b;
  float* c;
  Index c_stride;
};

using Sweep = SweepOf<float>;
using Scan = ScanOf<float>;
using Attention = AttentionOf<float>;

// Workspaces are counted in floats, and are 64-byte aligned.
template <typename Problem>
struct Passes {
  Index (*workspace)(const Problem&, int threads);
  void (*forward)(const Problem&, float* workspace, int threads);
  void (*backward)(const Problem&, float* workspace, int threads);
};

// The entry points of one instruction set.
struct Kernels {
  Index (*matmul_workspace)(int threads);
  void (*matmul)(const Matmul&, float* workspace, int threads);
  Passes<Sweep> sweep;
  Passes<Scan> scan;
  Passes<Attention> attention;
};

}  // namespace gridlstm
