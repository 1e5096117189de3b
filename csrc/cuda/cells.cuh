// Defines each cell's equations, on one hidden unit. The cells touch no memory, so a kernel may run
// them on sums that are still in registers, in any layout. A kernel takes its cell as a template
// parameter, and asks it for:
//
//   kName                            the value of the keyword `cell` that chooses it
//   kGates, is_tanh(gate)            its gates, each a tanh or else a sigmoid
//   kReadsAlpha, kHasSentinel        whether it has the input alpha, and the output s
//   forward(gates, c_in, alpha)      turns the gates' sums into activations, in place
//   backward(gates, c_in, alpha, d)  turns the activations into the gradients of the sums. It
//                                    computes c again, which is cheaper than having stored it
//
// Unless stated, equation numbers are those of "Image Caption Generation with Hierarchical
// Contextual Visual Spatial Attention".
#pragma once

#include "saved_gates.cuh"

namespace gridlstm::cuda {

struct CellOutputs {
  float h, c, s;
};

// backward() reads those of the outputs. It replaces that of c by that of c_in, and adds to that of
// alpha.
struct CellGradients {
  float h, c, s, alpha;
};

// A cell's rounding sets the last bit of its results, and so whether a seeded training repeats.
// The two shapes of a recurrence are compiled apart, and must give the same bits. So they spell out
// each `fmaf`, and leave the compiler no product that it could fuse with a sum.
struct RecurrenceRounding {
  static GRIDLSTM_DEVICE float multiply_add(float a, float b, float c) { return fmaf(a, b, c); }
  static GRIDLSTM_DEVICE float product(float d, float gate, float x) { return d * gate * x; }
};

// A kernel that has only one shape may leave the fusing to the compiler.
struct PlainRounding {
  static GRIDLSTM_DEVICE float multiply_add(float a, float b, float c) { return a * b + c; }
  static GRIDLSTM_DEVICE float product(float d, float gate, float x) { return d * x * gate; }
};

// The derivative of tanh, from its value.
template <typename R = RecurrenceRounding>
GRIDLSTM_DEVICE float tanh_slope(float value) {
  return R::multiply_add(-value, value, 1.0f);
}

// For an output gate * tanh_c with the gradient `d_output`: turns the gate into the gradient of its
// sum, and returns that of tanh_c.
template <typename R = RecurrenceRounding>
GRIDLSTM_DEVICE float output_backward(float& gate, float tanh_c, float d_output) {
  const float d_tanh_c = d_output * gate;
  gate = R::product(d_output, gate, tanh_c) * (1.0f - gate);
  return d_tanh_c;
}

// Equations 1-12 on either axis of a grid, and the usual LSTM. The gates are i, f, g, o.
template <typename R>
struct LstmCellWith {
  static constexpr const char* kName = "lstm";
  static constexpr int kGates = 4;
  static constexpr bool kReadsAlpha = false, kHasSentinel = false;

  static GRIDLSTM_DEVICE constexpr bool is_tanh(int gate) { return gate == 2; }

  static GRIDLSTM_DEVICE CellOutputs forward(float* gates, float c_in, float /*alpha*/) {
    gates[0] = sigmoid(gates[0]), gates[1] = sigmoid(gates[1]);
    gates[2] = tanh(gates[2]), gates[3] = sigmoid(gates[3]);
    const float c = memory(gates, c_in);
    return {gates[3] * tanh(c), c, 0.0f};
  }

  static GRIDLSTM_DEVICE void backward(float* gates, float c_in, float /*alpha*/,
                                       CellGradients& d) {
    const float tanh_c = tanh(memory(gates, c_in));
    memory_backward(gates, c_in, tanh_c, output_backward<R>(gates[3], tanh_c, d.h), d);
  }

 protected:
  static GRIDLSTM_DEVICE float memory(const float* gates, float c_in) {
    const float i = gates[0], f = gates[1], g = gates[2];
    return R::multiply_add(f, c_in, i * g);
  }

  // From the gradients of tanh(c) and of c to those of i, f, g and c_in.
  static GRIDLSTM_DEVICE void memory_backward(float* gates, float c_in, float tanh_c,
                                              float d_tanh_c, CellGradients& d) {
    const float i = gates[0], f = gates[1], g = gates[2];
    const float d_c = R::multiply_add(d_tanh_c, tanh_slope<R>(tanh_c), d.c);
    gates[0] = R::product(d_c, i, g) * (1.0f - i);
    gates[1] = R::product(d_c, f, c_in) * (1.0f - f);
    gates[2] = d_c * i * tanh_slope<R>(g);
    d.c = d_c * f;
  }
};

struct LstmCell : LstmCellWith<RecurrenceRounding> {};

// The LSTM with a fifth gate, for the sentinel s: equations 9 and 10 of "Knowing When to Look:
// Adaptive Attention via A Visual Sentinel for Image Captioning".
struct SentinelCell : LstmCell {
  static constexpr const char* kName = "sentinel";
  static constexpr int kGates = 5;
  static constexpr bool kHasSentinel = true;

  static GRIDLSTM_DEVICE CellOutputs forward(float* gates, float c_in, float alpha) {
    gates[4] = sigmoid(gates[4]);
    const CellOutputs lstm = LstmCell::forward(gates, c_in, alpha);
    return {lstm.h, lstm.c, gates[4] * tanh(lstm.c)};
  }

  static GRIDLSTM_DEVICE void backward(float* gates, float c_in, float /*alpha*/,
                                       CellGradients& d) {
    const float tanh_c = tanh(memory(gates, c_in));
    const float d_tanh_c = fmaf(d.s, gates[4], output_backward(gates[3], tanh_c, d.h));
    output_backward(gates[4], tanh_c, d.s);  // its share of d_tanh_c is in the fmaf
    memory_backward(gates, c_in, tanh_c, d_tanh_c, d);
  }
};

// Equations 19-20: alpha replaces the input gate, and 1 - alpha the forget gate. Its gates: g, o.
struct AttentionCell {
  static constexpr const char* kName = "attention";
  static constexpr int kGates = 2;
  static constexpr bool kReadsAlpha = true, kHasSentinel = false;

  static GRIDLSTM_DEVICE constexpr bool is_tanh(int gate) { return gate == 0; }

  static GRIDLSTM_DEVICE CellOutputs forward(float* gates, float c_in, float alpha) {
    gates[0] = tanh(gates[0]), gates[1] = sigmoid(gates[1]);
    const float c = memory(gates[0], c_in, alpha);
    return {gates[1] * tanh(c), c, 0.0f};
  }

  static GRIDLSTM_DEVICE void backward(float* gates, float c_in, float alpha, CellGradients& d) {
    const float g = gates[0], tanh_c = tanh(memory(g, c_in, alpha));
    const float d_c = fmaf(output_backward(gates[1], tanh_c, d.h), tanh_slope(tanh_c), d.c);
    gates[0] = d_c * alpha * tanh_slope(g);
    d.c = d_c * (1.0f - alpha);
    d.alpha = fmaf(d_c, g - c_in, d.alpha);
  }

 private:
  static GRIDLSTM_DEVICE float memory(float g, float c_in, float alpha) {
    return fmaf(1.0f - alpha, c_in, alpha * g);
  }
};

// Runs a cell forward on unit u of a quad for each gate.
template <typename Cell>
GRIDLSTM_DEVICE CellOutputs forward_unit(Quad* gates, int u, float c_in, float alpha = 0.0f) {
  float unit[Cell::kGates];
  GRIDLSTM_UNROLL
  for (int gate = 0; gate < Cell::kGates; ++gate) unit[gate] = gates[gate][u];
  const CellOutputs outputs = Cell::forward(unit, c_in, alpha);
  GRIDLSTM_UNROLL
  for (int gate = 0; gate < Cell::kGates; ++gate) gates[gate][u] = unit[gate];
  return outputs;
}

// Runs it backward there, and returns `d` as the cell leaves it.
template <typename Cell>
GRIDLSTM_DEVICE CellGradients backward_unit(Quad* gates, int u, float c_in, CellGradients d,
                                            float alpha = 0.0f) {
  float unit[Cell::kGates];
  GRIDLSTM_UNROLL
  for (int gate = 0; gate < Cell::kGates; ++gate) unit[gate] = gates[gate][u];
  Cell::backward(unit, c_in, alpha, d);
  GRIDLSTM_UNROLL
  for (int gate = 0; gate < Cell::kGates; ++gate) gates[gate][u] = unit[gate];
  return d;
}

}  // namespace gridlstm::cuda
