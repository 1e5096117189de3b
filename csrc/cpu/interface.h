// Declares what the bindings and the builds of the CPU kernels hand each other. No pass allocates
// or fails.
#pragma once

#include "../common/params.h"

namespace gridlstm {

// torch_parallel_for, of torch's stable C interface: it calls `work` on torch's threads, for ranges
// that cover [begin, end). Python hands over its address before any kernel runs.
using ParallelFor = std::int32_t (*)(Index begin, Index end, Index grain,
                                     void (*work)(Index begin, Index end, void* context),
                                     void* context);
inline ParallelFor parallel_for = nullptr;

// What a pass may use beside its params. Both buffers are 64-byte aligned.
struct Resources {
  const float* packed;  // its weights, as `pack` left them. A matmul can do without.
  float* workspace;
  int threads;
};

// The entry points of a pass. Sizes are counted in floats.
struct Pass : Binding {
  Index (*packed_size)(const AnyParams&);
  Index (*workspace_size)(const AnyParams&, int threads);
  void (*pack)(const AnyParams&, float* packed, int threads);
  void (*run)(const AnyParams&, const Resources&);
};

// The passes of one build, which has one instruction set and one stored type. module.cpp defines
// both of these, so that no build compiles the standard library's code with its own instructions.
struct Kernels;
void add_entry_points(Kernels& kernels, const Pass& pass);

}  // namespace gridlstm
