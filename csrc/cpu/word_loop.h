// The gates of a decoder's upper layer at one position: equations 21-26 of "Image Caption
// Generation with Hierarchical Contextual Visual Spatial Attention". The products come from
// matmul.h.
#pragma once

#include "cells.h"
#include "threads.h"

namespace gridlstm::GRIDLSTM_ISA {

struct DecoderCellPass : PlainPass<DecoderCell> {
  using PlainPass::PlainPass;

  // Calls work(row, caption, unit, lanes), where `caption` is negative unless the prefix ends here.
  template <typename Work>
  GRIDLSTM_INLINE void for_units(const Work& work) const {
    parallel(threads, threads, [&](Index part) {
      const Range own = share(p.rows, part, threads);
      for (Index row = own.begin; row < own.end; ++row) {
        for_vectors(H, [&](Index unit, Index n) __attribute__((always_inline)) {
          work(row, row - (p.rows - p.ending), unit, n);
        });
      }
    });
  }

  GRIDLSTM_INLINE void add_gates(Vec (&gates)[4], const Stored* from, Index n) const {
    GRIDLSTM_UNROLL
    for (int i = 0; i < 4; ++i) gates[i] += load(from + i * H, n);
  }

  GRIDLSTM_INLINE void store_gates(Stored* to, const Vec (&gates)[4], Index n) const {
    GRIDLSTM_UNROLL
    for (int i = 0; i < 4; ++i) store(to + i * H, gates[i], n);
  }

  GRIDLSTM_INLINE void save_gates(Stored* to, const Vec (&gates)[4], Index n) const {
    GRIDLSTM_UNROLL
    for (int i = 0; i < 4; ++i) save_gate(to + i * H, gates[i], i == 2, n);
  }

  GRIDLSTM_INLINE void restore_gates(Vec (&gates)[4], const Stored* from, Index n) const {
    GRIDLSTM_UNROLL
    for (int i = 0; i < 4; ++i) gates[i] = restore_gate(from + i * H, i == 2, n);
  }

  const Index H = p.hidden, context_width = (p.leftward ? 8 : 4) * H;
};

struct DecoderCellForward : DecoderCellPass {
  using DecoderCellPass::DecoderCellPass;

  void run() const {
    for_units([&](Index row, Index caption, Index unit, Index n) __attribute__((always_inline)) {
      const Index at = row * 4 * H + unit, state = row * H + unit;
      const Stored* from_context = p.from_context + p.captions[row] * context_width + unit;
      Vec gates[4] = {};
      add_gates(gates, p.inputs + at, n), add_gates(gates, from_context, n);
      if (p.c_in) add_gates(gates, p.gates + at, n);
      const Vec c = LstmCell::forward(gates, p.c_in ? load(p.c_in + state, n) : Vec{}, 0.0f);
      Vec h = gates[3] * tanh(c);
      save_gates(p.gates + at, gates, n);
      if (row < p.continuing) store(p.h + state, h, n), store(p.c + state, c, n);
      if (caption < 0) return;
      if (p.leftward) {  // one step from a zero state
        Vec others[4] = {};
        add_gates(others, p.inputs + at, n), add_gates(others, from_context + 4 * H, n);
        const Vec other_c = LstmCell::forward(others, Vec{}, 0.0f);
        h += others[3] * tanh(other_c);
        save_gates(p.leftward + caption * 4 * H + unit, others, n);
      }
      store(p.output + caption * H + unit, h, n);
    });
  }
};

struct DecoderCellBackward : DecoderCellPass {
  using DecoderCellPass::DecoderCellPass;

  void run() const {
    for_units([&](Index row, Index caption, Index unit, Index n) __attribute__((always_inline)) {
      const Index at = row * 4 * H + unit, state = row * H + unit;
      Vec d_output{}, unused{};
      if (caption >= 0) {
        d_output = load(p.d_output + caption * H + unit, n);
        if (caption < p.queried) d_output += load(p.d_queried + caption * H + unit, n);
      }
      State d{d_output, Vec{}};
      if (row < p.continuing) d = {d.h + load(p.d_h + state, n), load(p.d_c + state, n)};
      Vec gates[4];
      restore_gates(gates, p.gates + at, n);
      LstmCell::backward(gates, p.c_in ? load(p.c_in + state, n) : Vec{}, 0.0f, d, unused);
      store_gates(p.d_gates + at, gates, n);
      store(p.d_c + state, d.c, n);
      if (caption < 0 || !p.leftward) return;
      Vec others[4];
      restore_gates(others, p.leftward + caption * 4 * H + unit, n);
      d = {d_output, Vec{}};
      LstmCell::backward(others, Vec{}, 0.0f, d, unused);
      store_gates(p.d_from_context + caption * context_width + 4 * H + unit, others, n);
    });
  }
};

}  // namespace gridlstm::GRIDLSTM_ISA
