// Lists the ops of the CPU. Compiled once for each build, with GRIDLSTM_ISA naming the namespace.
#include "adaptive_attention.h"
#include "grid_lstm.h"
#include "grid_lstm_2d.h"
#include "index_sum.h"
#include "matmul.h"
#include "sentinel_lstm.h"
#include "spatial_attention.h"
#include "transpose.h"
#include "word_loop.h"

namespace gridlstm::GRIDLSTM_ISA {

// The bindings call this only where the processor has this build's instructions.
void add_ops(Kernels& kernels) {
  add_adaptive_attention(kernels);
  add_grid_lstm(kernels);
  add_grid_lstm_2d(kernels);
  add_index_sum(kernels);
  add_matmul(kernels);
  add_sentinel_lstm(kernels);
  add_spatial_attention(kernels);
  add_transpose(kernels);
  add_word_loop(kernels);
}

}  // namespace gridlstm::GRIDLSTM_ISA
