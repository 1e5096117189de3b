// Runs grid_lstm_2d forward. One product takes h|h'|x to the gates, so the projected input never
// exists, and a step needs one barrier.
#pragma once

#include "grid_lstm_2d_block.cuh"

namespace gridlstm::cuda {

template <Precision P>
class DirectionForward : DirectionBlock<P> {
  using Block = DirectionBlock<P>;
  using Block::H, Block::kBytes, Block::kGates, Block::p;
  using typename Block::Site, typename Block::Task;

 public:
  GRIDLSTM_DEVICE explicit DirectionForward(const DirectionLaunch& launch) : Block(launch) {}

  GRIDLSTM_DEVICE void run() const {
    this->locate(0);
    sync_block();
    GRIDLSTM_ROLLED
    for (int step = -1; step < this->steps; ++step) {
      this->locate(step + 2);
      this->fetch(step + 1, this->operand(step + 1), true);
      GRIDLSTM_ROLLED
      for (int index = this->warp; step >= 0 && index < this->task_count(); index += kMaxWarps) {
        run_gates(step, this->task_at(index));
      }
      await_copies<0>();
      sync_block();
    }
  }

 private:
  GRIDLSTM_DEVICE void run_gates(int step, const Task& task) const {
    const int axis = task.axis, unit = task.unit;
    Site sites[2];
    bool live[2];
    float c_in[2][2];
    GRIDLSTM_UNROLL
    for (int i = 0; i < 2; ++i) {
      const Site site = sites[i] = this->site_of(step, task.slot + 8 * i);
      live[i] = this->is_live(site);
      const bool enters = site.is_busy() && site.starts_strip(axis);
      Floats{p.states}.load(c_in[i], this->edge(site, axis, unit) + H, enters);
    }
    TileSums sums[kGates];
    this->multiply_gates(sums, task, this->operand(step));
    GRIDLSTM_UNROLL
    for (int i = 0; i < 2; ++i) {
      const Site& site = sites[i];
      const int slot = task.slot + 8 * i;
      const Word carried = this->carry(0, step, slot, unit);
      load_shared_if(site.is_busy() && !site.starts_strip(axis), c_in[i], carried);
      float h[2], c[2];
      GRIDLSTM_UNROLL
      for (int u = 0; u < 2; ++u) {
        float gates[kGates] = {sums[0][i][u], sums[1][i][u], sums[2][i][u], sums[3][i][u]};
        const CellOutputs outputs = LstmCell::forward(gates, c_in[i][u], 0.0f);
        h[u] = live[i] ? outputs.h : 0.0f, c[u] = live[i] ? outputs.c : 0.0f;
      }
      const bool leaves = this->ends_strip(site, axis), goes_on = site.is_busy() && !leaves;
      store_pair_if<P>(goes_on, this->operand(step + 1).at(slot + axis, unit * kBytes), h);
      store_shared_if(goes_on, carried, c);
      if (!site.is_busy()) continue;
      const Index saved = this->units_of(this->cell(site)) + unit;
      Buffer<P>{p.h}.store(saved, h);
      if (p.c) Floats{p.c}.store(saved, c);
      if (!leaves) continue;
      Floats{p.states}.store(this->edge(site, axis, unit), h);
      Floats{p.states}.store(this->edge(site, axis, unit) + H, c);
    }
  }
};

template <Precision P>
GRIDLSTM_KERNEL(kMaxWarps, element_bytes(P) == 2 ? 2 : 1)  // two blocks would spill in 32 bits
void grid_lstm_2d_fwd_kernel(GRIDLSTM_ARGUMENT(DirectionLaunch) launch) {
  DirectionForward<P>(launch).run();
}

}  // namespace gridlstm::cuda
