// Runs the forward sweep. Step k is anti-diagonal k, and a tile holds every gate of its hidden
// units, so the gates run on the sums in their registers.
#pragma once

#include "grid_lstm_pass.cuh"

namespace gridlstm::cuda {

template <Precision P, typename Cell>
class GridForward : public GridPass<P, Cell, false> {
  using Base = GridPass<P, Cell, false>;
  using Base::G, Base::H, Base::launch, Base::R, Base::S;
  using Values = Buffer<P>;

 public:
  using Base::Base, Base::p;

  GRIDLSTM_DEVICE int max_rows(int step) const { return smaller(step, R - 1) - top(step) + 1; }

  class Item {
   public:
    struct Inputs {
      Packed<P> projected[G], h;
      PackedFloats c;
    };

    GRIDLSTM_DEVICE Item(const GridForward& pass, int step, int axis)
        : pass_(pass), step_(step), axis_(axis) {}

    GRIDLSTM_DEVICE int rows() const { return pass_.max_rows(step_); }
    GRIDLSTM_DEVICE int samples_of(const Share& share) const { return share.samples; }
    GRIDLSTM_DEVICE const void* operand() const { return pass_.h_states(step_).base; }

    GRIDLSTM_DEVICE Index operand_run(int sample, int row, int run) const {
      return pass_.line(sample, place(row), run);
    }

    GRIDLSTM_DEVICE void locate(int sample, int row, bool present) {
      const auto site = place(row);
      present_ = present;
      cell_ = pass_.cell(sample, site), line_ = pass_.line(sample, site, axis_);
      image_cell_ = pass_.cell(pass_.image_of(sample, present), site);
      alpha_ = Cell::kReadsAlpha ? Floats{pass_.p.alpha}.load_one(cell_, present) : 0.0f;
      live_ = pass_.liveness(cell_, present);
    }

    GRIDLSTM_DEVICE Inputs load(int unit) const {
      const auto& p = pass_.p;
      const int H = pass_.H;
      const bool wanted = present_ && unit < H;
      Inputs in;
      in.c = Floats{p.states}.packed((line_ * 2 + 1) * H + unit, wanted);
      in.h = pass_.h_states(step_).packed(line_ * H + unit, wanted && p.gates);
      GRIDLSTM_UNROLL
      for (int gate = 0; gate < G; ++gate) {
        const Index projected = ((image_cell_ * 2 + axis_) * G + gate) * H + unit;
        in.projected[gate] = Values{p.projected}.packed(projected, wanted);
      }
      return in;
    }

    GRIDLSTM_DEVICE void finish(int unit, const Inputs& in, Quad* gates) const {
      const auto& p = pass_.p;
      const int H = pass_.H;
      if (!present_ || unit >= H) return;
      GRIDLSTM_UNROLL
      for (int gate = 0; gate < G; ++gate) in.projected[gate].add_to(gates[gate]);
      Quad h, c;
      in.c.unpack(c);
      GRIDLSTM_UNROLL
      for (int u = 0; u < kQuadUnits; ++u) {
        const CellOutputs outputs = forward_unit<Cell>(gates, u, c[u], alpha_);
        c[u] = live_ ? outputs.c : 0.0f;
        h[u] = live_ ? outputs.h : 0.0f;
      }
      pass_.h_states(step_ + 1).store(line_ * H + unit, h);
      Floats{p.states}.store(line_ * 2 * H + unit, h);
      Floats{p.states}.store((line_ * 2 + 1) * H + unit, c);
      if (p.gates) {
        const Index saved = pass_.saved(cell_) * 2 + axis_;
        Values{p.h_in}.store(saved * H + unit, in.h);
        Floats{p.c_in}.store(saved * H + unit, in.c);
        GRIDLSTM_UNROLL
        for (int gate = 0; gate < G; ++gate) {
          save_gate<Cell>(Values{p.gates}, (saved * G + gate) * H + unit, gates, gate);
        }
      }
      if (Base::kHasOut && p.out) {
        const Index out = (pass_.output(cell_) * 2 + axis_) * 2 * H + unit;
        Values{p.out}.store(out, h);
        Values{p.out}.store(out + H, c);
      }
    }

   private:
    GRIDLSTM_DEVICE auto place(int row) const {
      const int down = pass_.top(step_) + row;
      return pass_.place(down, step_ - down);
    }

    const GridForward& pass_;
    const int step_, axis_;
    bool present_;
    Index cell_, line_, image_cell_;
    float alpha_;
    Word live_;
  };

 private:
  // How far down the diagonal's first cell lies.
  GRIDLSTM_DEVICE int top(int step) const { return larger(step - S + 1, 0); }

  GRIDLSTM_DEVICE int image_of(unsigned sample, bool present) const {
    if (!Base::kHasImages || !p.images) return sample / static_cast<unsigned>(p.samples_per_image);
    Word image[1];
    load_global<true>(image, Floats{p.images}.at(sample), present);
    return static_cast<int>(image[0]);
  }

  // The copy that a step reads.
  GRIDLSTM_DEVICE Values h_states(int step) const {
    return {Values{launch.h_states}.at((step & 1) * p.directions * p.samples * (R + S) * H)};
  }
};

}  // namespace gridlstm::cuda
