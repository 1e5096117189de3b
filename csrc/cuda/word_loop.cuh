// Runs the gates of a decoder's upper layer at one position: equations 21-26 of "Image Caption
// Generation with Hierarchical Contextual Visual Spatial Attention". The products are torch's. A
// lane takes four units of one prefix, and shares nothing with another.
#pragma once

#include "../common/word_loop.h"
#include "cells.cuh"
#include "warp.cuh"

namespace gridlstm::cuda {

template <Precision P, typename Cell>
struct DecoderLane {
  using Values = Buffer<P>;
  static constexpr int G = Cell::kGates;

  GRIDLSTM_DEVICE explicit DecoderLane(const DecoderCellParams<void>& p)
      : H(p.hidden),
        state((warp_in_grid() * kWarpLanes + thread_index() % kWarpLanes) * kQuadUnits),
        row(state / H),
        unit(state % H),
        caption(row - (p.rows - p.ending)),
        context_width((p.leftward ? 2 * G : G) * H) {}

  GRIDLSTM_DEVICE void add(Quad (&gates)[G], const void* from, Index offset,
                           bool wanted = true) const {
    GRIDLSTM_UNROLL
    for (int i = 0; i < G; ++i) Values{from}.add(gates[i], offset + i * H + unit, wanted);
  }

  GRIDLSTM_DEVICE void store(void* to, Index offset, const Quad (&gates)[G]) const {
    GRIDLSTM_UNROLL
    for (int i = 0; i < G; ++i) Values{to}.store(offset + i * H + unit, gates[i]);
  }

  GRIDLSTM_DEVICE void save(void* to, Index offset, const Quad (&gates)[G]) const {
    GRIDLSTM_UNROLL
    for (int i = 0; i < G; ++i) save_gate<Cell>(Values{to}, offset + i * H + unit, gates, i);
  }

  GRIDLSTM_DEVICE void restore(Quad (&gates)[G], const void* from, Index offset,
                               bool wanted = true) const {
    Packed<P> saved[G];
    GRIDLSTM_UNROLL
    for (int i = 0; i < G; ++i) saved[i] = Values{from}.packed(offset + i * H + unit, wanted);
    restore_gates<Cell>(gates, saved);
  }

  const Index H, state, row, unit;  // `state` is the offset in (P,H)
  const Index caption;              // negative unless the prefix ends here
  const Index context_width;
};

template <Precision P, typename Cell>
GRIDLSTM_KERNEL(kBlockWarps, 3)
void word_loop_cell_fwd_kernel(GRIDLSTM_ARGUMENT(DecoderCellParams<void>) p) {
  using Values = Buffer<P>;
  constexpr int G = Cell::kGates;
  const DecoderLane<P, Cell> lane(p);
  if (lane.row >= p.rows) return;
  const bool both_ways = p.leftward && lane.caption >= 0;
  const Index offset = lane.row * G * lane.H;
  const Index context = load_int(p.captions, lane.row) * lane.context_width;
  Quad gates[G] = {}, leftward[G] = {}, c, h;
  lane.add(gates, p.inputs, offset);
  lane.add(gates, p.from_context, context);
  lane.add(gates, p.gates, offset, p.c_in);
  lane.add(leftward, p.inputs, offset, both_ways);
  lane.add(leftward, p.from_context, context + G * lane.H, both_ways);
  Floats{p.c_in}.load(c, lane.state, p.c_in);

  GRIDLSTM_UNROLL
  for (int u = 0; u < kQuadUnits; ++u) {
    const CellOutputs outputs = forward_unit<Cell>(gates, u, c[u]);
    h[u] = outputs.h, c[u] = outputs.c;
  }
  lane.save(p.gates, offset, gates);
  if (lane.row < p.continuing) Values{p.h}.store(lane.state, h), Floats{p.c}.store(lane.state, c);
  if (both_ways) {  // one step from a zero state
    GRIDLSTM_UNROLL
    for (int u = 0; u < kQuadUnits; ++u) h[u] += forward_unit<Cell>(leftward, u, 0.0f).h;
    lane.save(p.leftward, lane.caption * G * lane.H, leftward);
  }
  if (lane.caption >= 0) Values{p.output}.store(lane.caption * lane.H + lane.unit, h);
}

template <Precision P, typename Cell>
GRIDLSTM_KERNEL(kBlockWarps, 3)
void word_loop_cell_bwd_kernel(GRIDLSTM_ARGUMENT(DecoderCellParams<void>) p) {
  using Values = Buffer<P>;
  constexpr int G = Cell::kGates;
  const DecoderLane<P, Cell> lane(p);
  if (lane.row >= p.rows) return;
  const bool ends = lane.caption >= 0, both_ways = p.leftward && ends;
  const Index offset = lane.row * G * lane.H, output = lane.caption * lane.H + lane.unit;
  Quad gates[G], leftward[G], c_in, d_output, d_h, d_c;
  lane.restore(gates, p.gates, offset);
  lane.restore(leftward, p.leftward, lane.caption * G * lane.H, both_ways);
  Floats{p.c_in}.load(c_in, lane.state, p.c_in);
  Values{p.d_output}.load(d_output, output, ends);
  Values{p.d_queried}.add(d_output, output, ends && lane.caption < p.queried);
  Values{p.d_h}.load(d_h, lane.state, lane.row < p.continuing);
  Floats{p.d_c}.load(d_c, lane.state, lane.row < p.continuing);

  GRIDLSTM_UNROLL
  for (int u = 0; u < kQuadUnits; ++u) {
    d_c[u] = backward_unit<Cell>(gates, u, c_in[u], {d_h[u] + d_output[u], d_c[u]}).c;
  }
  lane.store(p.d_gates, offset, gates);
  Floats{p.d_c}.store(lane.state, d_c);
  if (!both_ways) return;
  GRIDLSTM_UNROLL
  for (int u = 0; u < kQuadUnits; ++u) backward_unit<Cell>(leftward, u, 0.0f, {d_output[u]});
  lane.store(p.d_from_context, lane.caption * lane.context_width + G * lane.H, leftward);
}

template <Precision P>
bool launch_decoder_cell(const DecoderCellParams<void>& p, const Request& request) {
  const Index warps = ceil_div<Index>(p.rows * p.hidden, kWarpUnits);
  using Cell = LstmCellWith<PlainRounding>;
  if (request.backward) return launch_warps(&word_loop_cell_bwd_kernel<P, Cell>, p, warps, request);
  return launch_warps(&word_loop_cell_fwd_kernel<P, Cell>, p, warps, request);
}

template <Precision P>
void add_word_loop(Launchers& launchers) {
  add_launcher<DecoderCellParams<void>, launch_decoder_cell<P>>(launchers, "word_loop_cell");
}

}  // namespace gridlstm::cuda
