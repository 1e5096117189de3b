// The gates of a decoder's upper layer at one position: equations 21-26 of "Image Caption
// Generation with Hierarchical Contextual Visual Spatial Attention". The products are torch's. A
// lane takes four units of one prefix, and shares nothing with another.
#pragma once

#include "saved_gates.cuh"
#include "warp.cuh"

namespace gridlstm::cuda {

template <Precision P>
struct DecoderLane {
  using Values = Buffer<P>;

  GRIDLSTM_DEVICE explicit DecoderLane(const DecoderCellOf<void>& p)
      : H(p.hidden),
        state((warp_in_grid() * kWarpLanes + thread_index() % kWarpLanes) * kQuadUnits),
        row(state / H),
        unit(state % H),
        caption(row - (p.rows - p.ending)),
        context_width((p.leftward ? 8 : 4) * H) {}

  GRIDLSTM_DEVICE void add(Quad (&gates)[4], const void* from, Index offset,
                           bool wanted = true) const {
    GRIDLSTM_UNROLL
    for (int i = 0; i < 4; ++i) Values{from}.add(gates[i], offset + i * H + unit, wanted);
  }

  GRIDLSTM_DEVICE void store(void* to, Index offset, const Quad (&gates)[4]) const {
    GRIDLSTM_UNROLL
    for (int i = 0; i < 4; ++i) Values{to}.store(offset + i * H + unit, gates[i]);
  }

  GRIDLSTM_DEVICE void save(void* to, Index offset, const Quad (&gates)[4]) const {
    GRIDLSTM_UNROLL
    for (int i = 0; i < 4; ++i) save_gate(Values{to}, offset + i * H + unit, gates[i], i == 2);
  }

  GRIDLSTM_DEVICE void restore(Quad (&gates)[4], const void* from, Index offset,
                               bool wanted = true) const {
    GRIDLSTM_UNROLL
    for (int i = 0; i < 4; ++i) {
      restore_gate(Values{from}.packed(offset + i * H + unit, wanted), gates[i], i == 2);
    }
  }

  const Index H, state, row, unit;  // `state` is the offset in (P,H)
  const Index caption;              // negative unless the prefix ends here
  const Index context_width;
};

// Turns the sums into activations, takes c a step further, and adds the step's h to `h`.
GRIDLSTM_DEVICE void lstm_forward(Quad (&gates)[4], Quad& c, Quad& h) {
  GRIDLSTM_UNROLL
  for (int u = 0; u < kQuadUnits; ++u) {
    GRIDLSTM_UNROLL
    for (int i = 0; i < 4; ++i) gates[i][u] = i == 2 ? tanh(gates[i][u]) : sigmoid(gates[i][u]);
    c[u] = gates[1][u] * c[u] + gates[0][u] * gates[2][u];
    h[u] += gates[3][u] * tanh(c[u]);
  }
}

// Turns the activations into the gradients of the sums, and takes d_c back to c_in.
GRIDLSTM_DEVICE void lstm_backward(Quad (&gates)[4], const Quad& c_in, const Quad& d_h, Quad& d_c) {
  GRIDLSTM_UNROLL
  for (int u = 0; u < kQuadUnits; ++u) {
    const float i = gates[0][u], f = gates[1][u], g = gates[2][u], o = gates[3][u];
    const float tanh_c = tanh(f * c_in[u] + i * g),
                dc = d_c[u] + d_h[u] * o * (1.0f - tanh_c * tanh_c);
    gates[0][u] = dc * g * i * (1.0f - i);
    gates[1][u] = dc * c_in[u] * f * (1.0f - f);
    gates[2][u] = dc * i * (1.0f - g * g);
    gates[3][u] = d_h[u] * tanh_c * o * (1.0f - o);
    d_c[u] = dc * f;
  }
}

template <Precision P>
GRIDLSTM_KERNEL(kAttentionWarps, 3)
void word_loop_cell_fwd_kernel(GRIDLSTM_ARGUMENT(DecoderCellOf<void>) p) {
  using Values = Buffer<P>;
  const DecoderLane<P> own(p);
  if (own.row >= p.rows) return;
  const bool both_ways = p.leftward && own.caption >= 0;
  const Index at = own.row * 4 * own.H, context = load_int(p.captions, own.row) * own.context_width;
  Quad gates[4] = {}, others[4] = {}, c, h = {};
  own.add(gates, p.inputs, at), own.add(gates, p.from_context, context),
      own.add(gates, p.gates, at, p.c_in);
  own.add(others, p.inputs, at, both_ways),
      own.add(others, p.from_context, context + 4 * own.H, both_ways);
  Floats{p.c_in}.load(c, own.state, p.c_in);

  lstm_forward(gates, c, h);
  own.save(p.gates, at, gates);
  if (own.row < p.continuing) Values{p.h}.store(own.state, h), Floats{p.c}.store(own.state, c);
  if (both_ways) {  // one step from a zero state
    Quad zero = {};
    lstm_forward(others, zero, h);
    own.save(p.leftward, own.caption * 4 * own.H, others);
  }
  if (own.caption >= 0) Values{p.output}.store(own.caption * own.H + own.unit, h);
}

template <Precision P>
GRIDLSTM_KERNEL(kAttentionWarps, 3)
void word_loop_cell_bwd_kernel(GRIDLSTM_ARGUMENT(DecoderCellOf<void>) p) {
  using Values = Buffer<P>;
  const DecoderLane<P> own(p);
  if (own.row >= p.rows) return;
  const bool ends = own.caption >= 0, both_ways = p.leftward && ends;
  const Index at = own.row * 4 * own.H, output = own.caption * own.H + own.unit;
  Quad gates[4], others[4], c_in, d_output, d_h, d_c;
  own.restore(gates, p.gates, at);
  own.restore(others, p.leftward, own.caption * 4 * own.H, both_ways);
  Floats{p.c_in}.load(c_in, own.state, p.c_in);
  Values{p.d_output}.load(d_output, output, ends);
  Values{p.d_queried}.add(d_output, output, ends && own.caption < p.queried);
  Values{p.d_h}.load(d_h, own.state, own.row < p.continuing);
  Floats{p.d_c}.load(d_c, own.state, own.row < p.continuing);

  GRIDLSTM_UNROLL
  for (int u = 0; u < kQuadUnits; ++u) d_h[u] += d_output[u];
  lstm_backward(gates, c_in, d_h, d_c);
  own.store(p.d_gates, at, gates);
  Floats{p.d_c}.store(own.state, d_c);
  if (!both_ways) return;
  Quad zero = {}, unused = {};
  lstm_backward(others, zero, d_output, unused);
  own.store(p.d_from_context, own.caption * own.context_width + 4 * own.H, others);
}

}  // namespace gridlstm::cuda
