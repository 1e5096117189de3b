// Computes what spatial_attention needs around its sweep: the weights before it, and the context
// after. Equation numbers are those of "Image Caption Generation with Hierarchical Contextual
// Visual Spatial Attention". The inner tanh stays in registers, and backward computes it again.
#pragma once

#include "../common/spatial_attention.h"
#include "pass.h"
#include "reductions.h"

namespace gridlstm::GRIDLSTM_ISA {

struct AttentionWeightsForward : PlainPass<AttentionWeightsParams<Stored>> {
  using PlainPass::PlainPass;

  void run() const {
    const Index N = p.cells, A = p.key_size;
    parallel(p.rows, threads, [&](Index row) {
      const Stored* keys = p.keys + p.images[row] * N * A;
      float* scores = p.scores + row * N;
      for (Index n = 0; n < N; ++n) {  // equation 17
        scores[n] = additive_score(p.weight, keys + n * A, p.query + row * A, A);
      }
      for (Index cell = 0; p.bias && cell < N; cell += kLanes) {
        store(scores + cell, tanh(load(scores + cell, N - cell) + *p.bias), N - cell);
      }
      copy(p.alpha + row * N, scores, N);
      softmax(p.alpha + row * N, N);  // equation 18
    });
  }
};

struct AttentionWeightsBackward : PlainPass<AttentionWeightsParams<Stored>> {
  using PlainPass::PlainPass;

  void run() const {
    const Index N = p.cells, A = p.key_size;
    parallel(p.rows, threads, [&](Index row) {
      const float *alpha = p.alpha + row * N, *scores = p.scores + row * N;
      float *d_scores = p.d_scores + row * N, mean = 0;
      for (Index n = 0; n < N; ++n) {
        d_scores[n] = p.d_alpha[row * N + n] + (p.d_alpha_grid ? p.d_alpha_grid[row * N + n] : 0);
        mean += alpha[n] * d_scores[n];
      }
      for (Index n = 0; n < N; ++n) {
        d_scores[n] = alpha[n] * (d_scores[n] - mean) * (p.bias ? 1 - scores[n] * scores[n] : 1);
      }
      const Stored *keys = p.keys + p.images[row] * N * A, *query = p.query + row * A;
      sum_rows(
          N, A,
          [&](Index cell, Index unit, Index n) __attribute__((always_inline)) {
            const Vec squashed = tanh(load(keys + cell * A + unit, n) + load(query + unit, n));
            return d_scores[cell] * (1.0f - squashed * squashed);
          },
          [&](Index unit, Index n, Vec sum) {
            store(p.d_query + row * A + unit, sum * load(p.weight + unit, n), n);
          });
    });
  }
};

// What both passes of the context have.
struct ContextPass : PlainPass<ContextParams<Stored>> {
  using PlainPass::PlainPass;

  // The entries of `states` that hold the h|c of an axis's lines, and those that the readout sums.
  Range lines(int axis) const { return {axis * p.grid_rows, p.grid_rows + axis * p.grid_cols}; }
  Range read_lines(int axis) const {
    return {p.edges ? lines(axis).begin : lines(axis).end - 1, lines(axis).end};
  }
  float* state(Index row, Index line) const {
    return p.states + (row * (p.grid_rows + p.grid_cols) + line) * E / 2;
  }
  const Stored* values(Index row) const { return p.values + p.images[row] * N * E; }

  const Index N = p.grid_rows * p.grid_cols, E = 4 * p.hidden;
};

struct ContextForward : ContextPass {
  using ContextPass::ContextPass;

  void run() const {
    parallel(p.rows, threads, [&](Index row) {
      if (p.states) read_out(row);
      const float *readout = p.readout + row * E, *alpha = p.alpha + row * N;
      sum_rows(
          p.values ? N : 0, E,
          [&](Index cell, Index unit, Index n) __attribute__((always_inline)) {
            return alpha[cell] * load(values(row) + cell * E + unit, n);
          },
          [&](Index unit, Index n, Vec soft) {
            Vec from_grid = p.states ? load(readout + unit, n) : Vec{};
            if (p.norm_weight)
              from_grid = from_grid * load(p.norm_weight + unit, n) + load(p.norm_bias + unit, n);
            store(p.context + row * E + unit, from_grid + soft, n);
          });
    });
  }

  void read_out(Index row) const {
    float* readout = p.readout + row * E;
    for (int axis = 0; axis < 2; ++axis) {
      const Range read = read_lines(axis);
      sum_rows(
          read.size(), E / 2,
          [&](Index i, Index unit, Index n) { return load(state(row, read.begin + i) + unit, n); },
          [&](Index unit, Index n, Vec sum) { store(readout + axis * E / 2 + unit, sum, n); });
    }
    if (!p.norm_weight) return;
    const float mean =
        sum_over(E, [&](Index unit, Index n) { return load(readout + unit, n); }) / E;
    const float squares = sum_over(E, [&](Index unit, Index n) {
      store(readout + unit, load(readout + unit, n) - mean, n);
      return load(readout + unit, n) * load(readout + unit, n);
    });
    const float scale = p.scale[row] = 1 / __builtin_sqrtf(squares / E + p.eps);
    for_vectors(
        E, [&](Index unit, Index n) { store(readout + unit, load(readout + unit, n) * scale, n); });
  }
};

struct ContextBackward : ContextPass {
  using ContextPass::ContextPass;

  void run() const {
    parallel(p.rows, threads, [&](Index row) {
      if (p.states) start_sweep(row);
      for (Index cell = 0; p.values && cell < N; ++cell) {
        p.d_alpha[row * N + cell] += dot(values(row) + cell * E, p.d_context + row * E, E);
      }
    });
  }

  // Back through the LayerNorm, to the states that left the grid.
  void start_sweep(Index row) const {
    const auto normalized = [&](Index unit, Index n) {
      return load(p.readout + row * E + unit, n);
    };
    const auto d_normalized = [&](Index unit, Index n) {
      const Vec d_context = load(p.d_context + row * E + unit, n);
      return p.norm_weight ? d_context * load(p.norm_weight + unit, n) : d_context;
    };
    float mean = 0, slope = 0;
    if (p.norm_weight) {
      mean = sum_over(E, d_normalized) / E;
      slope = sum_over(E, [&](Index unit,
                              Index n) { return d_normalized(unit, n) * normalized(unit, n); }) /
              E;
    }
    for (int axis = 0; axis < 2; ++axis) {
      const Range all = lines(axis), read = read_lines(axis);
      fill_zeros(state(row, all.begin), (read.begin - all.begin) * E / 2);
      for_vectors(E / 2, [&](Index unit, Index n) {
        const Index readout_unit = axis * E / 2 + unit;
        Vec d = d_normalized(readout_unit, n);
        if (p.norm_weight) d = (d - mean - normalized(readout_unit, n) * slope) * p.scale[row];
        for (Index line = read.begin; line < read.end; ++line) store(state(row, line) + unit, d, n);
      });
    }
  }
};

// A thread takes one cell of one image through all of that image's queries, so it owns every sum.
struct MemoryGradientsPass : PlainPass<MemoryGradientsParams<Stored>> {
  using PlainPass::PlainPass;

  void run() const {
    const Index N = p.cells, A = p.key_size, E = p.value_size;
    parallel(p.images * N, threads, [&](Index cell) {
      const std::int32_t* rows = p.order + p.starts[cell / N];
      const Index count = p.starts[cell / N + 1] - p.starts[cell / N], within = cell % N;
      float *d_keys = p.d_keys + cell * A, *d_weight = p.d_weight + cell * A;
      fill_zeros(d_keys, A), fill_zeros(d_weight, A);
      for (Index i = 0; i < count; ++i) {
        const Stored *key = p.keys + cell * A, *query = p.query + rows[i] * A, *weight = p.weight;
        const float d_score = p.d_scores[rows[i] * N + within];
        for_vectors(A, [&](Index unit, Index n) __attribute__((always_inline)) {
          const Vec squashed = tanh(load(key + unit, n) + load(query + unit, n));
          const Vec d_sum = d_score * load(weight + unit, n) * (1.0f - squashed * squashed);
          store(d_keys + unit, load(d_keys + unit, n) + d_sum, n);
          store(d_weight + unit, load(d_weight + unit, n) + d_score * squashed, n);
        });
      }
      if (!p.d_values) return;
      sum_rows(
          count, E,
          [&](Index i, Index unit, Index n) __attribute__((always_inline)) {
            return p.alpha[rows[i] * N + within] * load(p.d_context + rows[i] * E + unit, n);
          },
          [&](Index unit, Index n, Vec sum) { store(p.d_values + cell * E + unit, sum, n); });
    });
  }
};

inline void add_spatial_attention(Kernels& kernels) {
  add_pass<AttentionWeightsForward>(kernels, "spatial_attention_fwd");
  add_pass<AttentionWeightsBackward>(kernels, "spatial_attention_bwd");
  add_pass<ContextForward>(kernels, "spatial_attention_context_fwd");
  add_pass<ContextBackward>(kernels, "spatial_attention_context_bwd");
  add_pass<MemoryGradientsPass>(kernels, "spatial_attention_memory_bwd");
}

}  // namespace gridlstm::GRIDLSTM_ISA
