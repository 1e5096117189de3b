// Defines each cell's equations, on one vector of hidden units. The cells touch no memory, so a
// kernel may run them on sums that are still in registers. A kernel takes its cell as a template
// parameter, and asks it for:
//
//   kName                            the value of the keyword `cell` that chooses it
//   kGates, is_tanh(gate)            its gates, each a tanh or else a sigmoid
//   kOutputGate                      the one that gives h = gated_output(gates[kOutputGate], c)
//   kReadsAlpha                      whether it has the input alpha
//   kHasSentinel                     whether it has the output s, given likewise by kSentinelGate
//   forward(gates, c_in, alpha)      turns the gates' sums into activations, in place. Returns c
//   backward(gates, c_in, alpha, d)  turns the activations into the gradients of the sums. It
//                                    computes c again, which is cheaper than having stored it
//
// Unless stated, equation numbers are those of "Image Caption Generation with Hierarchical
// Contextual Visual Spatial Attention".
#pragma once

#include "saved_gates.h"

namespace gridlstm::GRIDLSTM_ISA {

// backward() reads those of the outputs h, c and s. It replaces that of c by that of c_in, and adds
// to that of alpha.
struct CellGradients {
  Vec h = {}, c = {}, s = {}, alpha = {};
};

// Not a part of forward(), so that a kernel can start other rows' gates while c is under way.
GRIDLSTM_INLINE Vec gated_output(Vec gate, Vec c) { return gate * tanh(c); }

// Takes d.h back through gated_output: adds to d.c, and returns the gradient of the gate's sum.
GRIDLSTM_INLINE Vec output_backward(Vec o, Vec c, CellGradients& d) {
  const Vec tanh_c = tanh(c);
  d.c += d.h * o * (1.0f - tanh_c * tanh_c);
  return d.h * tanh_c * o * (1.0f - o);
}

// Equations 1-12 on either axis of a grid, and the usual LSTM. The gates are i, f, g, o.
struct LstmCell {
  static constexpr const char* kName = "lstm";
  static constexpr int kGates = 4, kOutputGate = 3;
  static constexpr bool kReadsAlpha = false, kHasSentinel = false;

  static constexpr bool is_tanh(int gate) { return gate == 2; }

  static GRIDLSTM_INLINE Vec forward(Vec* gates, Vec c_in, float /*alpha*/) {
    gates[0] = sigmoid(gates[0]), gates[1] = sigmoid(gates[1]);
    gates[2] = tanh(gates[2]), gates[3] = sigmoid(gates[3]);
    return memory(gates, c_in);
  }

  static GRIDLSTM_INLINE void backward(Vec* gates, Vec c_in, float /*alpha*/, CellGradients& d) {
    const Vec i = gates[0], f = gates[1], g = gates[2];
    gates[3] = output_backward(gates[3], memory(gates, c_in), d);
    gates[0] = d.c * g * i * (1.0f - i);
    gates[1] = d.c * c_in * f * (1.0f - f);
    gates[2] = d.c * i * (1.0f - g * g);
    d.c *= f;
  }

  // c, from the activations.
  static GRIDLSTM_INLINE Vec memory(const Vec* gates, Vec c_in) {
    const Vec i = gates[0], f = gates[1], g = gates[2];
    return f * c_in + i * g;
  }
};

// The LSTM with a fifth gate, for the sentinel s: equations 9 and 10 of "Knowing When to Look:
// Adaptive Attention via A Visual Sentinel for Image Captioning".
struct SentinelCell : LstmCell {
  static constexpr const char* kName = "sentinel";
  static constexpr int kGates = 5, kSentinelGate = 4;
  static constexpr bool kHasSentinel = true;

  static GRIDLSTM_INLINE Vec forward(Vec* gates, Vec c_in, float alpha) {
    gates[kSentinelGate] = sigmoid(gates[kSentinelGate]);
    return LstmCell::forward(gates, c_in, alpha);
  }

  static GRIDLSTM_INLINE void backward(Vec* gates, Vec c_in, float alpha, CellGradients& d) {
    const Vec tanh_c = tanh(memory(gates, c_in));
    const Vec gate = gates[kSentinelGate], d_tanh_c = d.s * gate;
    d.c += d_tanh_c * (1.0f - tanh_c * tanh_c);
    gates[kSentinelGate] = d_tanh_c * tanh_c * (1.0f - gate);
    LstmCell::backward(gates, c_in, alpha, d);
  }
};

// Equations 19-20: alpha replaces the input gate, and 1 - alpha the forget gate. Its gates: g, o.
struct AttentionCell {
  static constexpr const char* kName = "attention";
  static constexpr int kGates = 2, kOutputGate = 1;
  static constexpr bool kReadsAlpha = true, kHasSentinel = false;

  static constexpr bool is_tanh(int gate) { return gate == 0; }

  static GRIDLSTM_INLINE Vec forward(Vec* gates, Vec c_in, float alpha) {
    gates[0] = tanh(gates[0]), gates[1] = sigmoid(gates[1]);
    return memory(gates[0], c_in, alpha);
  }

  static GRIDLSTM_INLINE void backward(Vec* gates, Vec c_in, float alpha, CellGradients& d) {
    const Vec g = gates[0];
    gates[1] = output_backward(gates[1], memory(g, c_in, alpha), d);
    gates[0] = d.c * alpha * (1.0f - g * g);
    d.alpha += d.c * (g - c_in);
    d.c *= 1.0f - alpha;
  }

 private:
  static GRIDLSTM_INLINE Vec memory(Vec g, Vec c_in, float alpha) {
    return (1.0f - alpha) * c_in + alpha * g;
  }
};

}  // namespace gridlstm::GRIDLSTM_ISA
