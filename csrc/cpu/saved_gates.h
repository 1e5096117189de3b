// How forward saves the gates' activations for backward. Rounded to bfloat16, a gate near 1 would
// lose its distance from 1, which sets its slope, and a forget gate's span. docs/kernels.md gives
// the encoding that keeps it. Floats are saved as they are.
#pragma once

#include "stored.h"

namespace gridlstm::GRIDLSTM_ISA {

constexpr std::uint32_t kSignBit = 0x80000000u;
constexpr float kAboveOne = 1.0f + 0x1p-15f;  // so that a tanh of 1 is saved as a finite number

GRIDLSTM_INLINE Vec magnitude(Vec x) { return (Vec)((Bits)x & ~kSignBit); }

// Stores the activations of g, if `is_tanh`, and else those of a sigmoid gate.
GRIDLSTM_INLINE void save_gate(Stored* to, Vec gate, bool is_tanh, Index count) {
  if constexpr (kPerWord > 1) {
    if (is_tanh) {
      gate /= kAboveOne - magnitude(gate);
    } else {
      gate = gate > 0.5f ? (Vec)((Bits)(1.0f - gate) | kSignBit) : gate;
    }
  }
  store(to, gate, count);
}

// The inverse.
GRIDLSTM_INLINE Vec restore_gate(const Stored* from, bool is_tanh, Index count) {
  const Vec saved = load(from, count);
  if constexpr (kPerWord == 1) return saved;
  if (is_tanh) return saved * kAboveOne / (1.0f + magnitude(saved));
  return (Bits)saved >= kSignBit ? 1.0f + saved : saved;
}

}  // namespace gridlstm::GRIDLSTM_ISA
