// Saves a cell's activations for backward, each as its kind of gate needs. Rounded to 16 bits, a
// gate near 1 would lose its distance from 1, which sets its slope, and a forget gate's span.
// docs/kernels.md gives the encoding that keeps it. Floats are saved as they are.
#pragma once

#include "quad.cuh"

namespace gridlstm::cuda {

constexpr Word kSignBit = 0x80000000u;
constexpr float kAboveOne = 1.0f + 0x1p-15f;  // a tanh of 1 is saved as 2^15, which float16 holds

GRIDLSTM_DEVICE float encode_gate(float gate, bool is_tanh) {
  if (is_tanh) return gate * fast_reciprocal(kAboveOne - fabsf(gate));
  return gate > 0.5f ? as_float(as_word(1.0f - gate) | kSignBit) : gate;
}

// Zeros that stand for an unwanted load stay zeros.
GRIDLSTM_DEVICE float decode_gate(float saved, bool is_tanh) {
  if (is_tanh) return saved * kAboveOne * fast_reciprocal(1.0f + fabsf(saved));
  return as_word(saved) & kSignBit ? 1.0f + saved : saved;
}

// Stores the activations of one of a cell's gates.
template <typename Cell, Precision P>
GRIDLSTM_DEVICE void save_gate(Buffer<P> to, Index offset, const Quad* gates, int gate) {
  Quad saved;
  GRIDLSTM_UNROLL
  for (int u = 0; u < kQuadUnits; ++u) {
    const float value = gates[gate][u];
    saved[u] = element_bytes(P) == 2 ? encode_gate(value, Cell::is_tanh(gate)) : value;
  }
  to.store(offset, saved);
}

// The inverse, for all of its gates.
template <typename Cell, Precision P>
GRIDLSTM_DEVICE void restore_gates(Quad* gates, const Packed<P>* saved) {
  GRIDLSTM_UNROLL
  for (int gate = 0; gate < Cell::kGates; ++gate) {
    saved[gate].unpack(gates[gate]);
    if constexpr (element_bytes(P) == 2) {
      GRIDLSTM_UNROLL
      for (float& value : gates[gate]) value = decode_gate(value, Cell::is_tanh(gate));
    }
  }
}

}  // namespace gridlstm::cuda
