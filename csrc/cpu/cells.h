// The gate arithmetic of one axis of a cell, on one vector of hidden units. Equation numbers are
// those of "Image Caption Generation with Hierarchical Contextual Visual Spatial Attention".
//
// forward() turns the gates' sums into activations, in place, and returns c. The last two gates
// are g and o, and h is o * tanh(c).
// backward() turns activations into the gradients of the sums, in place, and takes `d.c` back to
// the cell's input. It computes c again, which is cheaper than having stored it.
#pragma once

#include "saved_gates.h"

namespace gridlstm::GRIDLSTM_ISA {

struct State {
  Vec h, c;
};

// Equations 1-12. The gates are i, f, g, o.
struct LstmCell {
  static constexpr int kGates = 4;
  static constexpr bool kAttends = false;

  static GRIDLSTM_INLINE Vec forward(Vec (&gates)[kGates], Vec c_in, float /*alpha*/) {
    auto& [i, f, g, o] = gates;
    i = sigmoid(i), f = sigmoid(f), g = tanh(g), o = sigmoid(o);
    return f * c_in + i * g;
  }

  static GRIDLSTM_INLINE void backward(Vec (&gates)[kGates], Vec c_in, float /*alpha*/, State& d,
                                       Vec& /*d_alpha*/) {
    const Vec i = gates[0], f = gates[1], g = gates[2], o = gates[3];
    const Vec tanh_c = tanh(f * c_in + i * g);
    const Vec dc = d.c + d.h * o * (1.0f - tanh_c * tanh_c);
    gates[0] = dc * g * i * (1.0f - i);
    gates[1] = dc * c_in * f * (1.0f - f);
    gates[2] = dc * i * (1.0f - g * g);
    gates[3] = d.h * tanh_c * o * (1.0f - o);
    d.c = dc * f;
  }
};

// Equations 19-20: alpha replaces the input gate, and 1 - alpha the forget gate. Its gates: g, o.
struct AttentionCell {
  static constexpr int kGates = 2;
  static constexpr bool kAttends = true;

  static GRIDLSTM_INLINE Vec forward(Vec (&gates)[kGates], Vec c_in, float alpha) {
    auto& [g, o] = gates;
    g = tanh(g), o = sigmoid(o);
    return (1.0f - alpha) * c_in + alpha * g;
  }

  static GRIDLSTM_INLINE void backward(Vec (&gates)[kGates], Vec c_in, float alpha, State& d,
                                       Vec& d_alpha) {
    const Vec g = gates[0], o = gates[1];
    const Vec tanh_c = tanh((1.0f - alpha) * c_in + alpha * g);
    const Vec dc = d.c + d.h * o * (1.0f - tanh_c * tanh_c);
    gates[0] = dc * alpha * (1.0f - g * g);
    gates[1] = d.h * tanh_c * o * (1.0f - o);
    d_alpha += dc * (g - c_in);
    d.c = dc * (1.0f - alpha);
  }
};

}  // namespace gridlstm::GRIDLSTM_ISA
