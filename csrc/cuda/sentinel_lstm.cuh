// Runs an LSTM over sequences, with or without the sentinel, as passes of the recurrence kernel. A
// step has one operand row a sample, and a tile has 16 units.
//
// Forward, step t multiplies row t of h_in and writes row t + 1, so nothing that a warp still reads
// is overwritten. Backward, it multiplies row t + 1 of d_gates and writes row t. A last step, at
// position -1, takes the gradient of the state that entered.
#pragma once

#include "../common/sentinel_lstm.h"
#include "cells.cuh"
#include "recurrence.cuh"

namespace gridlstm::cuda {

// Unlike Python's params, it has no `order`.
struct ScanLaunch : Schedule {
  ScanParams<void> p;
};

inline void read_params(const Keywords& keywords, ScanLaunch& p) {
  read_params(keywords, p.p), GRIDLSTM_READ(arrivals);
}

// A lane's sample in one step.
template <Precision P, typename Cell>
class ScanItem {
  static_assert(!Cell::kReadsAlpha, "a scan has no buffer for alpha");
  static constexpr bool kMayBePacked = !Cell::kHasSentinel;  // by `starts`

 public:
  GRIDLSTM_DEVICE int rows() const { return 1; }

  // How many of a block's samples have a row in this step.
  GRIDLSTM_DEVICE int samples_of(const Share& share) const {
    return packed() && t >= 0 ? smaller(share.samples, next_ - first_ - share.first_sample)
                              : share.samples;
  }

  GRIDLSTM_DEVICE void locate(int lane_sample, int /*row*/, bool exists) {
    sample = lane_sample, present = exists;
    Word word[1];
    load_global<true>(word, Floats{p.lengths}.at(sample), present && !packed());
    length = packed() ? t + 1 + has_next_row(sample) : static_cast<int>(word[0]);
  }

 protected:
  using Values = Buffer<P>;

  GRIDLSTM_DEVICE ScanItem(const ScanParams<void>& p, int t)
      : p(p), H(p.hidden), t(t), first_(start(t)), next_(start(t + 1)), end_(start(t + 2)) {}

  GRIDLSTM_DEVICE Index row(int batch_index) const {
    return packed() ? first_ + batch_index : batch_index * p.steps + t;
  }
  GRIDLSTM_DEVICE Index next_row(int batch_index) const {
    return packed() ? next_ + batch_index : row(batch_index) + 1;
  }
  GRIDLSTM_DEVICE bool has_next_row(int batch_index) const {
    return packed() ? next_ + batch_index < end_ : t + 1 < p.steps;
  }

  // In (rows,H).
  GRIDLSTM_DEVICE Index offset(int unit) const { return row(sample) * H + unit; }

  GRIDLSTM_DEVICE Index gate_offset(int gate, int unit) const {
    return (row(sample) * Cell::kGates + gate) * H + unit;
  }

  // Of h in `states`, with c at H further on.
  GRIDLSTM_DEVICE Index state_offset(int unit) const { return Index{sample} * 2 * H + unit; }

  const ScanParams<void>& p;
  const int H, t;
  int sample;
  int length;  // if packed, it is at most t + 2, which is all that a step needs to know
  bool present;

 private:
  GRIDLSTM_DEVICE bool packed() const { return kMayBePacked && p.starts; }

  // The shuffle tells the compiler that all lanes agree on what follows from it.
  GRIDLSTM_DEVICE int start(int step) const {
    if constexpr (!kMayBePacked) return 0;
    Word word[1];
    load_global<true>(word, Floats{p.starts}.at(smaller<Index>(larger(step, 0), p.steps)),
                      packed());
    return shuffle(static_cast<int>(word[0]), 0);
  }

  const int first_, next_, end_;  // if packed: where the rows of this step and the next lie
};

template <Precision P, typename Cell>
struct ScanForward {
  static constexpr int G = Cell::kGates;
  using Launch = ScanLaunch;
  static constexpr Precision kPrecision = P;
  static constexpr Tiling kTiling{false, 1, G, 0, element_bytes(P)};
  static constexpr bool kHasBias = true;

  GRIDLSTM_DEVICE ScanForward(const Launch& launch, int /*direction*/) : p(launch.p) {}

  GRIDLSTM_DEVICE int column(int /*axis*/, int gate, int unit) const {
    return gate * static_cast<int>(p.hidden) + unit;
  }

  GRIDLSTM_DEVICE int max_rows(int /*step*/) const { return 1; }

  class Item : public ScanItem<P, Cell> {
    using Base = ScanItem<P, Cell>;
    using Base::H, Base::length, Base::p, Base::present, Base::sample, Base::t;
    using typename Base::Values;

   public:
    struct Inputs {
      Packed<P> projected[G];
      PackedFloats c;
    };

    GRIDLSTM_DEVICE Item(const ScanForward& pass, int step, int /*axis*/) : Base(pass.p, step) {}

    GRIDLSTM_DEVICE const void* operand() const { return p.h_in; }
    GRIDLSTM_DEVICE Index operand_run(int batch_index, int /*row*/, int /*run*/) const {
      return this->row(batch_index);
    }

    GRIDLSTM_DEVICE Inputs load(int unit) const {
      const bool wanted = present && unit < H;
      Inputs in;
      GRIDLSTM_UNROLL
      for (int gate = 0; gate < G; ++gate) {
        in.projected[gate] = Values{p.gates}.packed(this->gate_offset(gate, unit), wanted);
      }
      in.c = Floats{p.states}.packed(this->state_offset(unit) + H, wanted);
      return in;
    }

    GRIDLSTM_DEVICE void finish(int unit, const Inputs& in, Quad* gates) const {
      if (!present || unit >= H) return;
      const Index out = this->offset(unit), state = this->state_offset(unit);
      const bool live = t < length;
      GRIDLSTM_UNROLL
      for (int gate = 0; gate < G; ++gate) in.projected[gate].add_to(gates[gate]);
      Quad h, c, s;
      in.c.unpack(c);
      GRIDLSTM_UNROLL
      for (int u = 0; u < kQuadUnits; ++u) {
        const CellOutputs outputs = forward_unit<Cell>(gates, u, c[u]);
        c[u] = outputs.c;
        h[u] = live ? outputs.h : 0.0f;
        s[u] = live ? outputs.s : 0.0f;
      }
      if (this->has_next_row(sample)) Values{p.h_in}.store(this->next_row(sample) * H + unit, h);
      Values{p.h}.store(out, h);
      if constexpr (Cell::kHasSentinel) Values{p.s}.store(out, s);
      if (t + 1 == length) Floats{p.states}.store(state, h);
      if (live) Floats{p.states}.store(state + H, c);
      if (p.c_in) {
        Floats{p.c_in}.store(out, in.c);
        GRIDLSTM_UNROLL
        for (int gate = 0; gate < G; ++gate) {
          save_gate<Cell>(Values{p.gates}, this->gate_offset(gate, unit), gates, gate);
        }
      }
    }
  };

  const ScanParams<void>& p;
};

template <Precision P, typename Cell>
struct ScanBackward {
  static constexpr int G = Cell::kGates;
  using Launch = ScanLaunch;
  static constexpr Precision kPrecision = P;
  static constexpr Tiling kTiling{true, 1, G, 0, element_bytes(P)};
  static constexpr bool kHasBias = false;

  GRIDLSTM_DEVICE ScanBackward(const Launch& launch, int /*direction*/) : p(launch.p) {}

  GRIDLSTM_DEVICE int column(int /*axis*/, int /*gate*/, int unit) const { return unit; }

  GRIDLSTM_DEVICE int max_rows(int /*step*/) const { return 1; }

  class Item : public ScanItem<P, Cell> {
    using Base = ScanItem<P, Cell>;
    using Base::H, Base::length, Base::p, Base::present, Base::t, typename Base::Values;

   public:
    struct Inputs {
      Packed<P> gates[G], d_h_out, d_s;
      PackedFloats c_in, d_h, d_c;
    };

    GRIDLSTM_DEVICE Item(const ScanBackward& pass, int step, int /*axis*/)
        : Base(pass.p, static_cast<int>(pass.p.steps) - 1 - step) {}

    GRIDLSTM_DEVICE const void* operand() const { return p.d_gates; }
    GRIDLSTM_DEVICE Index operand_run(int batch_index, int /*row*/, int /*run*/) const {
      return this->has_next_row(batch_index) ? this->next_row(batch_index) : -1;
    }

    // Past a sample's length, nothing is read, and so its d_gates are zero.
    GRIDLSTM_DEVICE Inputs load(int unit) const {
      const Index out = this->offset(unit), state = this->state_offset(unit);
      const bool exists = present && unit < H, wanted = exists && t >= 0 && t < length;
      Inputs in;
      GRIDLSTM_UNROLL
      for (int gate = 0; gate < G; ++gate) {
        in.gates[gate] = Values{p.gates}.packed(this->gate_offset(gate, unit), wanted);
      }
      in.c_in = Floats{p.c_in}.packed(out, wanted);
      // At a sample's last step the product is zero, and `states` has the gradient of its h.
      in.d_h = Floats{p.states}.packed(state, exists && t + 1 == length);
      in.d_c = Floats{p.states}.packed(state + H, wanted);
      in.d_h_out = Values{p.d_h}.packed(out, wanted && p.d_h);
      if constexpr (Cell::kHasSentinel) in.d_s = Values{p.d_s}.packed(out, wanted && p.d_s);
      return in;
    }

    GRIDLSTM_DEVICE void finish(int unit, const Inputs& in, Quad* sums) const {
      if (!present || unit >= H) return;
      in.d_h.add_to(sums[0]);
      if (t < 0) {
        Floats{p.states}.store(this->state_offset(unit), sums[0]);
      } else {
        cell_backward(unit, in, sums[0]);
      }
    }

   private:
    GRIDLSTM_DEVICE void cell_backward(int unit, const Inputs& in, Quad& d_h) const {
      const bool live = t < length;
      Quad gates[G], c_in, d_c, d_s = {};
      restore_gates<Cell>(gates, in.gates);
      in.c_in.unpack(c_in), in.d_c.unpack(d_c), in.d_h_out.add_to(d_h);
      if constexpr (Cell::kHasSentinel) in.d_s.unpack(d_s);
      GRIDLSTM_UNROLL
      for (int u = 0; u < kQuadUnits; ++u) {
        d_c[u] = backward_unit<Cell>(gates, u, c_in[u], {live ? d_h[u] : 0.0f, d_c[u], d_s[u]}).c;
      }
      GRIDLSTM_UNROLL
      for (int gate = 0; gate < G; ++gate) {
        Values{p.d_gates}.store(this->gate_offset(gate, unit), gates[gate]);
      }
      if (live) Floats{p.states}.store(this->state_offset(unit) + H, d_c);
    }
  };

  const ScanParams<void>& p;
};

template <Precision P, typename Cell>
RecurrenceKernels scan_kernels() {
  return recurrence_kernels<ScanForward<P, Cell>, ScanBackward<P, Cell>>();
}

template <Precision P, typename Cell>
bool launch_scan(const ScanLaunch& launch, const Request& request) {
  const ScanParams<void>& p = launch.p;
  const RecurrenceKernels kernels = scan_kernels<P, Cell>();
  const Tiling tiling = kernels.tiling(request.backward, p.hidden);
  return run_recurrence(launch, {tiling, 1, p.samples, 1, p.steps}, kernels, request);
}

template <Precision P, typename Cell>
void add_scan(Launchers& launchers) {
  add_launcher<ScanLaunch, launch_scan<P, Cell>>(launchers, "sentinel_lstm", Cell::kName,
                                                 scan_kernels<P, Cell>());
}

template <Precision P>
void add_sentinel_lstm(Launchers& launchers) {
  add_scan<P, LstmCell>(launchers);
  add_scan<P, SentinelCell>(launchers);
}

}  // namespace gridlstm::cuda
