// How forward saves the gates' activations for backward. Rounded to 16 bits, a gate near 1 would
// lose its distance from 1, which sets its slope, and a forget gate's span. docs/kernels.md gives
// the encoding that keeps it. Floats are saved as they are.
#pragma once

#include "quad.cuh"

namespace gridlstm::cuda {

constexpr Word kSignBit = 0x80000000u;
constexpr float kAboveOne = 1.0f + 0x1p-15f;  // a tanh of 1 is saved as 2^15, which float16 holds

// Stores the activations of g, if `is_tanh`, and else those of a sigmoid gate.
template <Precision P>
GRIDLSTM_DEVICE void save_gate(Buffer<P> to, Index offset, const Quad& gate, bool is_tanh) {
  Quad saved;
  GRIDLSTM_UNROLL
  for (int u = 0; u < kQuadUnits; ++u) {
    const float x = gate[u];
    if (element_bytes(P) == 4) {
      saved[u] = x;
    } else if (is_tanh) {
      saved[u] = x * fast_reciprocal(kAboveOne - fabsf(x));
    } else {
      saved[u] = x > 0.5f ? as_float(as_word(1.0f - x) | kSignBit) : x;
    }
  }
  to.store(offset, saved);
}

// The inverse. Zeros that stand for an unwanted load stay zeros.
template <Precision P>
GRIDLSTM_DEVICE void restore_gate(const Packed<P>& saved, Quad& gate, bool is_tanh) {
  saved.unpack(gate);
  if constexpr (element_bytes(P) == 2) {
    GRIDLSTM_UNROLL
    for (int u = 0; u < kQuadUnits; ++u) {
      const float x = gate[u];
      if (is_tanh) {
        gate[u] = x * kAboveOne * fast_reciprocal(1.0f + fabsf(x));
      } else {
        gate[u] = as_word(x) & kSignBit ? 1.0f + x : x;
      }
    }
  }
}

}  // namespace gridlstm::cuda
