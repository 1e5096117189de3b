// Runs the backward sweep, from the last anti-diagonal to the first. A cell's h was read by the
// next cell of its line, so its gradient is that cell's d_gates times the weights, and the epilogue
// turns it into this cell's d_gates. Each line is extended by a position -1, which has no gates and
// takes the gradient of the state that entered.
#pragma once

#include "grid_lstm_pass.cuh"

namespace gridlstm::cuda {

template <Precision P, typename Cell>
class GridBackward : public GridPass<P, Cell, true> {
  using Base = GridPass<P, Cell, true>;
  using Base::G, Base::H, Base::R, Base::S;
  using Values = Buffer<P>;

 public:
  using Base::Base, Base::p;

  GRIDLSTM_DEVICE int max_rows(int step) const {
    return larger(lines_at(step, 0).count, lines_at(step, 1).count);
  }

 private:
  // The lines of one axis that have a position on a step's diagonal.
  struct Lines {
    int diagonal, first, count, last_position;
  };

  GRIDLSTM_DEVICE Lines lines_at(int step, int axis) const {
    const int diagonal = R + S - 2 - step;
    const int last_line = (axis == 0 ? R : S) - 1, last_position = (axis == 0 ? S : R) - 1;
    const int first = larger(diagonal - last_position, 0);
    return {diagonal, first, smaller(diagonal + 1, last_line) - first + 1, last_position};
  }

 public:
  class Item {
   public:
    struct Inputs {
      Packed<P> gates[G], d_h_out, d_c_out;
      PackedFloats c_in, d_h, d_c;
    };

    GRIDLSTM_DEVICE Item(const GridBackward& pass, int step, int axis)
        : pass_(pass), axis_(axis), lines_(pass.lines_at(step, axis)) {}

    GRIDLSTM_DEVICE int rows() const { return lines_.count; }
    GRIDLSTM_DEVICE int samples_of(const Share& share) const { return share.samples; }
    GRIDLSTM_DEVICE const void* operand() const { return pass_.p.d_gates; }

    GRIDLSTM_DEVICE Index operand_run(int sample, int row, int /*run*/) const {
      const int next = position(row) + 1;
      return next > lines_.last_position ? -1 : pass_.saved(pass_.cell(sample, place(row, next)));
    }

    GRIDLSTM_DEVICE void locate(int sample, int row, bool present) {
      present_ = present, position_ = position(row);
      const auto site = place(row, position_);
      cell_ = pass_.cell(sample, site), line_ = pass_.line(sample, site, axis_);
      alpha_ = Cell::kReadsAlpha ? Floats{pass_.p.alpha}.load_one(cell_, is_cell()) : 0.0f;
      live_ = pass_.liveness(cell_, is_cell());
    }

    // Where there is no live cell, nothing is read, and so nothing is added to dh.
    GRIDLSTM_DEVICE Inputs load(int unit) const {
      const auto& p = pass_.p;
      const int H = pass_.H;
      const bool wanted = live_ && unit < H;
      Inputs in;
      GRIDLSTM_UNROLL
      for (int gate = 0; gate < G; ++gate) {
        in.gates[gate] = Values{p.gates}.packed(gate_offset(gate, unit), wanted);
      }
      in.c_in = Floats{p.c_in}.packed((pass_.saved(cell_) * 2 + axis_) * H + unit, wanted);
      in.d_h = Floats{p.states}.packed(line_ * 2 * H + unit,
                                       wanted && position_ == lines_.last_position);
      in.d_c = Floats{p.states}.packed((line_ * 2 + 1) * H + unit, wanted);
      if constexpr (Base::kHasOut) {
        const Index out = (pass_.output(cell_) * 2 + axis_) * 2 * H + unit;
        in.d_h_out = Values{p.d_out}.packed(out, wanted);
        in.d_c_out = Values{p.d_out}.packed(out + H, wanted);
      }
      return in;
    }

    GRIDLSTM_DEVICE void finish(int unit, const Inputs& in, Quad* sums) const {
      const auto& p = pass_.p;
      const int H = pass_.H;
      float d_alpha = 0.0f;
      if (present_ && unit < H) {
        if (position_ < 0) {
          Floats{p.states}.store(line_ * 2 * H + unit, sums[0]);
        } else {
          d_alpha = cell_backward(unit, in, sums[0]);
        }
      }
      if constexpr (Cell::kReadsAlpha) {
        d_alpha += shuffle_xor(d_alpha, 1);
        d_alpha += shuffle_xor(d_alpha, 2);
        if (is_cell() && unit < H && unit % kBandColumns == 0) {
          const Index first = (cell_ * 2 + axis_) * (alpha_parts(H) / 2);
          Floats{p.d_alpha}.store_one(first + unit / kBandColumns, d_alpha);
        }
      }
    }

   private:
    GRIDLSTM_DEVICE int position(int row) const { return lines_.diagonal - lines_.first - row; }

    GRIDLSTM_DEVICE auto place(int row, int position) const {
      const int line = lines_.first + row;
      return axis_ == 0 ? pass_.place(line, position) : pass_.place(position, line);
    }

    GRIDLSTM_DEVICE bool is_cell() const { return present_ && position_ >= 0; }

    GRIDLSTM_DEVICE Index gate_offset(int gate, int unit) const {
      return ((pass_.saved(cell_) * 2 + axis_) * G + gate) * pass_.H + unit;
    }

    // Stores the cell's d_gates and the gradient of its c_in. Returns these units' d_alpha.
    GRIDLSTM_DEVICE float cell_backward(int unit, const Inputs& in, Quad& d_h) const {
      Quad gates[G], c_in, d_c;
      restore_gates<Cell>(gates, in.gates);
      in.c_in.unpack(c_in), in.d_c.unpack(d_c), in.d_h.add_to(d_h);
      if constexpr (Base::kHasOut) in.d_h_out.add_to(d_h), in.d_c_out.add_to(d_c);

      float d_alpha = 0.0f;
      GRIDLSTM_UNROLL
      for (int u = 0; u < kQuadUnits; ++u) {
        const CellGradients d = backward_unit<Cell>(
            gates, u, c_in[u], {live_ ? d_h[u] : 0.0f, d_c[u], 0.0f, d_alpha}, alpha_);
        d_c[u] = d.c, d_alpha = d.alpha;
      }
      GRIDLSTM_UNROLL
      for (int gate = 0; gate < G; ++gate) {
        Values{pass_.p.d_gates}.store(gate_offset(gate, unit), gates[gate]);
      }
      Floats{pass_.p.states}.store((line_ * 2 + 1) * pass_.H + unit, d_c);
      return d_alpha;
    }

    const GridBackward& pass_;
    const int axis_;
    const Lines lines_;
    bool present_;
    int position_;
    Index cell_, line_;
    float alpha_;
    Word live_;
  };
};

}  // namespace gridlstm::cuda
