// Saves a cell's activations for backward, each as its kind of gate needs. Rounded to bfloat16, a
// gate near 1 would lose its distance from 1, which sets its slope, and a forget gate's span.
// docs/kernels.md gives the encoding that keeps it. Floats are saved as they are.
#pragma once

#include "stored.h"

namespace gridlstm::GRIDLSTM_ISA {

constexpr std::uint32_t kSignBit = 0x80000000u;
constexpr float kAboveOne = 1.0f + 0x1p-15f;  // so that a tanh of 1 is saved as a finite number

GRIDLSTM_INLINE Vec magnitude(Vec x) { return (Vec)((Bits)x & ~kSignBit); }

GRIDLSTM_INLINE Vec encode_gate(Vec gate, bool is_tanh) {
  if constexpr (kPerWord == 1) return gate;
  if (is_tanh) return gate / (kAboveOne - magnitude(gate));
  return gate > 0.5f ? (Vec)((Bits)(1.0f - gate) | kSignBit) : gate;
}

GRIDLSTM_INLINE Vec decode_gate(Vec saved, bool is_tanh) {
  if constexpr (kPerWord == 1) return saved;
  if (is_tanh) return saved * kAboveOne / (1.0f + magnitude(saved));
  return (Bits)saved >= kSignBit ? 1.0f + saved : saved;
}

// Stores `count` lanes of each of a cell's activations, `stride` apart.
template <typename Cell>
GRIDLSTM_INLINE void save_gates(Stored* to, Index stride, const Vec* gates, Index count) {
  GRIDLSTM_UNROLL
  for (int gate = 0; gate < Cell::kGates; ++gate) {
    store(to + gate * stride, encode_gate(gates[gate], Cell::is_tanh(gate)), count);
  }
}

template <typename Cell>
GRIDLSTM_INLINE void restore_gates(Vec* gates, const Stored* from, Index stride, Index count) {
  GRIDLSTM_UNROLL
  for (int gate = 0; gate < Cell::kGates; ++gate) {
    gates[gate] = decode_gate(load(from + gate * stride, count), Cell::is_tanh(gate));
  }
}

}  // namespace gridlstm::GRIDLSTM_ISA
