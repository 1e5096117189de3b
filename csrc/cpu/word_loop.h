// Runs the gates of a decoder's upper layer at one position: equations 21-26 of "Image Caption
// Generation with Hierarchical Contextual Visual Spatial Attention". The products come from
// matmul.h.
#pragma once

#include "../common/word_loop.h"
#include "cells.h"
#include "pass.h"

namespace gridlstm::GRIDLSTM_ISA {

struct DecoderCellPass : PlainPass<DecoderCellParams<Stored>> {
  using PlainPass::PlainPass;
  using Cell = LstmCell;
  static constexpr int G = Cell::kGates;

  // Calls work(row, caption, unit, lanes), where `caption` is negative unless the prefix ends here.
  template <typename Work>
  GRIDLSTM_INLINE void for_units(const Work& work) const {
    parallel(threads, threads, [&](Index part) {
      const Range rows = share(p.rows, part, threads);
      for (Index row = rows.begin; row < rows.end; ++row) {
        for_vectors(H, [&](Index unit, Index n) __attribute__((always_inline)) {
          work(row, row - (p.rows - p.ending), unit, n);
        });
      }
    });
  }

  GRIDLSTM_INLINE void add_gates(Vec (&gates)[G], const Stored* from, Index n) const {
    GRIDLSTM_UNROLL
    for (int i = 0; i < G; ++i) gates[i] += load(from + i * H, n);
  }

  GRIDLSTM_INLINE void store_gates(Stored* to, const Vec (&gates)[G], Index n) const {
    GRIDLSTM_UNROLL
    for (int i = 0; i < G; ++i) store(to + i * H, gates[i], n);
  }

  const Index H = p.hidden, context_width = (p.leftward ? 2 : 1) * G * H;
};

struct DecoderCellForward : DecoderCellPass {
  using DecoderCellPass::DecoderCellPass;

  void run() const {
    for_units([&](Index row, Index caption, Index unit, Index n) __attribute__((always_inline)) {
      const Index offset = row * G * H + unit, state = row * H + unit;
      const Stored* from_context = p.from_context + p.captions[row] * context_width + unit;
      Vec gates[G] = {};
      add_gates(gates, p.inputs + offset, n), add_gates(gates, from_context, n);
      if (p.c_in) add_gates(gates, p.gates + offset, n);
      const Vec c = Cell::forward(gates, p.c_in ? load(p.c_in + state, n) : Vec{}, 0.0f);
      Vec h = gated_output(gates[Cell::kOutputGate], c);
      save_gates<Cell>(p.gates + offset, H, gates, n);
      if (row < p.continuing) store(p.h + state, h, n), store(p.c + state, c, n);
      if (caption < 0) return;
      if (p.leftward) {  // one step from a zero state
        Vec leftward[G] = {};
        add_gates(leftward, p.inputs + offset, n), add_gates(leftward, from_context + G * H, n);
        const Vec leftward_c = Cell::forward(leftward, Vec{}, 0.0f);
        h += gated_output(leftward[Cell::kOutputGate], leftward_c);
        save_gates<Cell>(p.leftward + caption * G * H + unit, H, leftward, n);
      }
      store(p.output + caption * H + unit, h, n);
    });
  }
};

struct DecoderCellBackward : DecoderCellPass {
  using DecoderCellPass::DecoderCellPass;

  void run() const {
    for_units([&](Index row, Index caption, Index unit, Index n) __attribute__((always_inline)) {
      const Index offset = row * G * H + unit, state = row * H + unit;
      Vec d_output{};
      if (caption >= 0) {
        d_output = load(p.d_output + caption * H + unit, n);
        if (caption < p.queried) d_output += load(p.d_queried + caption * H + unit, n);
      }
      CellGradients d{d_output};
      if (row < p.continuing) d = {d.h + load(p.d_h + state, n), load(p.d_c + state, n)};
      Vec gates[G];
      restore_gates<Cell>(gates, p.gates + offset, H, n);
      Cell::backward(gates, p.c_in ? load(p.c_in + state, n) : Vec{}, 0.0f, d);
      store_gates(p.d_gates + offset, gates, n);
      store(p.d_c + state, d.c, n);
      if (caption < 0 || !p.leftward) return;
      Vec leftward[G];
      restore_gates<Cell>(leftward, p.leftward + caption * G * H + unit, H, n);
      d = {d_output};
      Cell::backward(leftward, Vec{}, 0.0f, d);
      store_gates(p.d_from_context + caption * context_width + G * H + unit, leftward, n);
    });
  }
};

inline void add_word_loop(Kernels& kernels) {
  add_pass<DecoderCellForward>(kernels, "word_loop_cell_fwd");
  add_pass<DecoderCellBackward>(kernels, "word_loop_cell_bwd");
}

}  // namespace gridlstm::GRIDLSTM_ISA
