// Runs an LSTM over sequences, with or without the sentinel.
//
// The rows are packed, so a step is a plain product of consecutive rows. At the paper's size the
// weights are far larger than a step's rows, so the threads divide the hidden units, and each reads
// only its own share of the weights. A barrier follows each product.
#pragma once

#include <initializer_list>

#include "../common/sentinel_lstm.h"
#include "cells.h"
#include "matmul.h"

namespace gridlstm::GRIDLSTM_ISA {

using Scan = ScanParams<Stored>;

// The rows of one step.
struct Step {
  Index t, first, count;

  Step next(const Scan& p) const {
    if (p.starts) return from_starts(p, t + 1);
    Index reaching = count;
    while (reaching > 0 && p.lengths[p.order[reaching - 1]] <= t + 1) --reaching;
    return {t + 1, t < 0 ? 0 : first + count, reaching};
  }

  Step previous(const Scan& p) const {
    if (p.starts) return from_starts(p, t - 1);
    Index reaching = count;
    while (reaching < p.samples && p.lengths[p.order[reaching]] > t - 1) ++reaching;
    return {t - 1, first - reaching, reaching};
  }

  static Step from_starts(const Scan& p, Index t) {
    return {t, p.starts[t], t < p.steps ? p.starts[t + 1] - p.starts[t] : 0};
  }

  static Step initial(const Scan& p) { return Step{-1, 0, p.samples}.next(p); }
};

// Calls work(thread, rows, units) for rectangles that cover a step, one for each thread.
template <typename Work>
void share_step(Index rows, Index hidden, int threads, const Work& work) {
  const Index across = min(threads, ceil_div(hidden, kPanelWidth));
  const Index down = min(threads / across, ceil_div(rows, kTileRows));
  parallel(down * across, threads, [&](Index part) {
    work(part, share(rows, part / across, down, kTileRows),
         share(hidden, part % across, across, kPanelWidth));
  });
}

// What both passes have.
class ScanPass {
 public:
  using Params = Scan;

  ScanPass(const Scan& scan, const Resources& resources)
      : p(scan), resources(resources), H(scan.hidden) {}

 protected:
  Index sample_of(Index i) const { return p.starts ? i : p.order[i]; }

  // Of the i-th sample of a step, in h, s and their gradients.
  Index out_row(Step step, Index i) const {
    return p.starts ? step.first + i : p.order[i] * p.steps + step.t;
  }
  bool starts_from_zero(Step step) const { return p.from_zero && step.t == 0; }

  const Scan p;
  const Resources resources;
  const Index H;
};

template <typename Cell>
class ScanForward : public ScanPass {
  static constexpr int G = Cell::kGates;

 public:
  using ScanPass::ScanPass;

  // For each panel's width of units, one panel a gate.
  static Index packed_size(const Scan& p) { return G * panels_size(p.hidden, p.hidden); }

  static Index workspace_size(const Scan&, int threads) {
    return threads * kBlockRows * kSumsStride;
  }

  static void pack(const Scan& p, float* packed, int threads) {
    const Index H = p.hidden;
    parallel(ceil_div(H, kPanelWidth) * G, threads, [&](Index panel) {
      const Index unit = panel / G * kPanelWidth;
      pack_panels(PanelsOf<float>{packed, H}.from(0, panel * kPanelWidth),
                  {p.weight_hh + (panel % G * H + unit) * H, 1, H}, H, min(kPanelWidth, H - unit));
    });
  }

  void run() const {
    for (Index sample = 0; !p.starts && sample < p.samples; ++sample) clear_padding(sample);
    for (Step step = Step::initial(p), next; step.count > 0; step = next) {
      next = step.next(p);
      share_step(step.count, H, resources.threads, [&](Index thread, Range rows, Range units) {
        const Rows<float> sums{resources.workspace + workspace_size(p, thread), kSumsStride};
        for (Index row = rows.begin; row < rows.end; row += kBlockRows) {
          for (Index unit = units.begin; unit < units.end; unit += kPanelWidth) {
            forward_block(step, next, {row, min(row + kBlockRows, rows.end)}, unit, sums);
          }
        }
      });
    }
  }

 private:
  static constexpr Index kSumsStride = G * kPanelWidth;

  void clear_padding(Index sample) const {
    const Index from = (sample * p.steps + p.lengths[sample]) * H;
    const Index count = (p.steps - p.lengths[sample]) * H;
    fill_zeros(p.h + from, count);
    if constexpr (Cell::kHasSentinel) fill_zeros(p.s + from, count);
  }

  // One panel's width of units: every gate's product, then the gates while the sums are in cache.
  void forward_block(Step step, Step next, Range rows, Index unit, Rows<float> sums) const {
    const Index first = step.first + rows.begin, width = min(kPanelWidth, H - unit);
    for (Index gate = 0; gate < G; ++gate) {
      const Panels weights = Panels{resources.packed, H}.from(0, unit * G + gate * kPanelWidth);
      const Upcoming inputs({p.gates + (first * G + gate) * H + unit, G * H, 1}, rows.size(),
                            width);
      multiply_block({p.h_in + first * H, H}, weights, rows.size(), starts_from_zero(step) ? 0 : H,
                     kPanelWidth, {}, sums.from(0, gate * kPanelWidth), inputs);
    }
    for (Index i = rows.begin; i < rows.end; ++i) {
      for (Index first_unit = unit; first_unit < unit + width; first_unit += kLanes) {
        const Vec h = gate(step, i, first_unit, sums[i - rows.begin] + first_unit - unit);
        if (i < next.count) store(p.h_in + (next.first + i) * H + first_unit, h, H - first_unit);
      }
    }
  }

  GRIDLSTM_INLINE Vec gate(Step step, Index i, Index unit, const float* products) const {
    const Index n = H - unit, row = step.first + i, sample = sample_of(i);
    const Index out = out_row(step, i) * H + unit;
    Stored* sums = p.gates + row * G * H + unit;
    float* states = p.states + sample * 2 * H + unit;
    Vec gates[G];
    GRIDLSTM_UNROLL
    for (int gate = 0; gate < G; ++gate) {
      gates[gate] = load(products + gate * kPanelWidth) + load(sums + gate * H, n);
      if (p.bias) gates[gate] += load(p.bias + gate * H + unit, n);
    }
    const Vec c_in = load(states + H, n);
    const Vec c = Cell::forward(gates, c_in, 0.0f), h = gated_output(gates[Cell::kOutputGate], c);
    if constexpr (Cell::kHasSentinel) {
      store(p.s + out, gated_output(gates[Cell::kSentinelGate], c), n);
    }
    store(p.h + out, h, n);
    store(states, h, n);
    store(states + H, c, n);
    if (p.c_in) {
      save_gates<Cell>(sums, H, gates, n);
      store(p.c_in + row * H + unit, c_in, n);
    }
    return h;
  }
};

// A step's h was read by the next one, so its gradient is that step's d_gates times the weights.
template <typename Cell>
class ScanBackward : public ScanPass {
  static constexpr int G = Cell::kGates;

 public:
  using ScanPass::ScanPass;

  static Index packed_size(const Scan& p) { return panels_size(G * p.hidden, p.hidden); }

  static Index workspace_size(const Scan& p, int /*threads*/) {
    return p.samples * round_up(p.hidden, kPanelWidth);
  }

  static void pack(const Scan& p, float* packed, int threads) {
    pack_matrix(packed, {p.weight_hh, p.hidden, 1}, G * p.hidden, p.hidden, threads);
  }

  void run() const {
    Step step = Step::initial(p);
    while (step.count > 0) step = step.next(p);
    while (step.t > 0) {
      step = step.previous(p);
      if (step.count >= resources.threads * kManyRows) {
        by_rows(step);
      } else {
        by_units(step);
      }
    }
  }

 private:
  static constexpr Index kManyRows = kBlockRows / 2;  // they repay a pass over all the weights

  // Each block's d_gates is multiplied while it is in the cache of the thread that wrote it.
  void by_rows(Step step) const {
    parallel(resources.threads, resources.threads, [&](Index part) {
      const Range thread_rows = share(step.count, part, resources.threads, kTileRows);
      const Index blocks = ceil_div(thread_rows.size(), kBlockRows);
      for (Index block = 0; block < blocks; ++block) {
        const Range within = share(thread_rows.size(), block, blocks, kTileRows);
        const Range rows{thread_rows.begin + within.begin, thread_rows.begin + within.end};
        gates(step, rows, {0, H});
        multiply(step, rows, {0, H});
      }
    });
  }

  void by_units(Step step) const {
    for (const auto phase : {&ScanBackward::gates, &ScanBackward::multiply}) {
      share_step(step.count, H, resources.threads,
                 [&](Index, Range rows, Range units) { (this->*phase)(step, rows, units); });
    }
  }

  // Leaves in `states` the gradient of the h that these rows of the step read.
  void multiply(Step step, Range rows, Range units) const {
    if (starts_from_zero(step)) return;
    const Index depth = G * H;
    const Rows<float> d_h{resources.workspace, round_up(H, kPanelWidth)};
    const Rows<float> sums = d_h.from(rows.begin, units.begin);
    for (Index k = 0; k < depth; k += kBlockDepth) {
      multiply_block({p.d_gates + (step.first + rows.begin) * depth + k, depth},
                     Panels{resources.packed, depth}.from(k, units.begin), rows.size(),
                     min(kBlockDepth, depth - k), round_up(units.size(), kPanelWidth),
                     k > 0 ? sums : Rows<float>{}, sums);
    }
    for (Index i = rows.begin; i < rows.end; ++i) {
      copy(p.states + sample_of(i) * 2 * H + units.begin, d_h[i] + units.begin, units.size());
    }
  }

  void gates(Step step, Range rows, Range units) const {
    for (Index i = rows.begin; i < rows.end; ++i) {
      const Index later = (step.first + min(i + 1, rows.end - 1)) * G * H;
      for (Index unit = units.begin; unit < units.end; unit += kLanes) {
        for (Index offset = later + unit; offset < later + G * H; offset += H) {
          __builtin_prefetch(p.gates + offset);
          __builtin_prefetch(p.d_gates + offset, 1);
        }
        gate(step, i, unit);
      }
    }
  }

  GRIDLSTM_INLINE void gate(Step step, Index i, Index unit) const {
    const Index n = H - unit, row = step.first + i, sample = sample_of(i);
    const Index out = out_row(step, i) * H + unit, offset = row * G * H + unit;
    float* states = p.states + sample * 2 * H + unit;
    CellGradients d{load(states, n), load(states + H, n)};
    if (p.d_h) d.h += load(p.d_h + out, n);
    if (Cell::kHasSentinel && p.d_s) d.s = load(p.d_s + out, n);

    Vec gates[G];
    restore_gates<Cell>(gates, p.gates + offset, H, n);
    Cell::backward(gates, load(p.c_in + row * H + unit, n), 0.0f, d);
    GRIDLSTM_UNROLL
    for (int gate = 0; gate < G; ++gate) store(p.d_gates + offset + gate * H, gates[gate], n);
    store(states + H, d.c, n);
  }
};

template <typename Cell>
void add_scans(Kernels& kernels) {
  add_pass<ScanForward<Cell>>(kernels, "sentinel_lstm_fwd", Cell::kName);
  add_pass<ScanBackward<Cell>>(kernels, "sentinel_lstm_bwd", Cell::kName);
}

inline void add_sentinel_lstm(Kernels& kernels) {
  add_scans<LstmCell>(kernels);
  add_scans<SentinelCell>(kernels);
}

}  // namespace gridlstm::GRIDLSTM_ISA
