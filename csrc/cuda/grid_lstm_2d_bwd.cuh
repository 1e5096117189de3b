// Runs grid_lstm_2d backward. A step computes its gates again from the saved h and c, and leaves
// their gradients in shared memory. One product takes those to the gradients of h|h'|x. When a few
// steps' have gathered, another adds them to the block's own gradient of the weights.
#pragma once

#include "grid_lstm_2d_block.cuh"

namespace gridlstm::cuda {

template <Precision P>
class DirectionBackward : DirectionBlock<P> {
  using Block = DirectionBlock<P>;
  using Block::H, Block::kBytes, Block::kGates, Block::lane, Block::layout, Block::p, Block::warp;
  using typename Block::Site, typename Block::Task;

 public:
  GRIDLSTM_DEVICE explicit DirectionBackward(const DirectionLaunch& launch) : Block(launch) {}

  GRIDLSTM_DEVICE void run() const {
    const int last = this->steps - 1;
    this->locate(last), this->locate(last - 1);
    sync_block();
    this->fetch(last, this->operand(0), false);
    GRIDLSTM_ROLLED
    for (int tick = 0, step = last; step >= 0; ++tick, --step) {
      await_copies<0>();
      sync_block();
      this->locate(step - 2);
      if (step > 0) this->fetch(step - 1, this->operand(tick + 1), false);
      const int waiting = tick % layout.held;
      GRIDLSTM_ROLLED
      for (int index = warp; index < this->task_count(); index += kMaxWarps) {
        run_gates(step, this->task_at(index), this->operand(tick), d_gates(waiting));
      }
      sync_block();
      pass_back(step, d_gates(waiting));
      if (p.d_weight && (waiting == layout.held - 1 || step == 0)) {
        add_weight_gradients(tick - waiting, waiting + 1);
      }
    }
  }

 private:
  static constexpr int kCarriedC = 0, kCarriedH = 1;

  GRIDLSTM_DEVICE SharedRows d_gates(int index) const {
    return SharedRows{shared_base() + layout.gates, layout.gates_stride}.from(index * p.slots);
  }

  GRIDLSTM_DEVICE void run_gates(int step, const Task& task, SharedRows operand,
                                 SharedRows to) const {
    const int axis = task.axis, unit = task.unit;
    Site sites[2];
    bool live[2];
    float c_in[2][2], d_h[2][2], d_c[2][2];
    Packed<P, 2> d_out[2];
    GRIDLSTM_UNROLL
    for (int i = 0; i < 2; ++i) {
      const Site site = sites[i] = this->site_of(step, task.slot + 8 * i);
      const bool is_first = site.starts_grid(axis), is_busy = site.is_busy();
      const Index edge = this->edge(site, axis, unit);
      live[i] = this->is_live(site);
      Floats{is_first ? p.states : p.c}.load(
          c_in[i], is_first ? edge + H : this->units_before(site, axis) + unit, is_busy);
      d_out[i] =
          Buffer<P>{p.d_h}.template packed<2>(this->units_of(this->cell(site)) + unit, is_busy);
      const bool leaves = is_busy && this->ends_strip(site, axis);
      Floats{p.d_states}.load(d_h[i], edge, leaves);
      Floats{p.d_states}.load(d_c[i], edge + H, leaves);
    }
    TileSums sums[kGates];
    this->multiply_gates(sums, task, operand);
    GRIDLSTM_UNROLL
    for (int i = 0; i < 2; ++i) {
      const Site& site = sites[i];
      const int slot = task.slot + 8 * i;
      const bool goes_on = site.is_busy() && !this->ends_strip(site, axis);
      load_shared_if(goes_on, d_h[i], this->carry(kCarriedH, step, slot, unit));
      load_shared_if(goes_on, d_c[i], this->carry(kCarriedC, step, slot, unit));
      d_out[i].add_to(d_h[i]);
      GRIDLSTM_UNROLL
      for (int u = 0; u < 2; ++u) {
        float gates[kGates] = {sums[0][i][u], sums[1][i][u], sums[2][i][u], sums[3][i][u]};
        CellGradients d{d_h[i][u], d_c[i][u], 0.0f, 0.0f};
        LstmCell::forward(gates, c_in[i][u], 0.0f);
        LstmCell::backward(gates, c_in[i][u], 0.0f, d);
        d_c[i][u] = live[i] ? d.c : 0.0f;
        GRIDLSTM_UNROLL
        for (int gate = 0; gate < kGates; ++gate) sums[gate][i][u] = live[i] ? gates[gate] : 0.0f;
      }
      GRIDLSTM_UNROLL
      for (int gate = 0; gate < kGates; ++gate) {
        const int column = this->gate_index(task) + gate * H;
        store_pair_if<P>(true, to.at(slot, column * kBytes), sums[gate][i]);
      }
      hand_back(kCarriedC, step, slot, site, unit, d_c[i]);
    }
  }

  // Leaves the gradient of the h or c that a cell read, for the cell that wrote it.
  GRIDLSTM_DEVICE void hand_back(int which, int step, int slot, const Site& site, int unit,
                                 const float (&gradient)[2]) const {
    const int axis = unit >= H;
    const bool enters = site.starts_strip(axis);
    store_shared_if(site.is_busy() && !enters, this->carry(which, step, slot, unit), gradient);
    if (site.is_busy() && enters) {
      Floats{p.d_states}.store(this->edge(site, axis, unit) + (which == kCarriedC) * H, gradient);
    }
  }

  // From the gates' gradients to those of h|h'|x. A task is 16 slots by two tiles.
  GRIDLSTM_DEVICE void pass_back(int step, SharedRows d_gates) const {
    const int halves = p.slots / kMmaRows, width = 2 * H + (p.d_x ? p.channels : 0);
    const Fragments weights = this->fragments(p.weight_t, 8 * H);
    GRIDLSTM_ROLLED
    for (int index = warp; index < halves * ceil_div(width, 2 * kMmaCols); index += kMaxWarps) {
      const int first_slot = index % halves * kMmaRows, first_tile = index / halves * 2;
      TileSums sums[2] = {};
      multiply_weights<P>(sums, d_gates.from(first_slot), weights, first_tile, 1, lane);
      GRIDLSTM_UNROLL
      for (int i = 0; i < 2; ++i) {
        const int slot = first_slot + spread_row(lane / 4) + 8 * i;
        const Site site = this->site_of(step, slot);
        const Index term = this->direction * p.samples * p.rows * p.cols + this->cell(site);
        GRIDLSTM_UNROLL
        for (int tile = 0; tile < 2; ++tile) {
          const int k = (first_tile + tile) * kMmaCols + lane % 4 * 2;
          if (k < 2 * H) {
            hand_back(kCarriedH, step, slot, site, k, sums[tile][i]);
          } else if (site.is_busy() && k < width) {
            Buffer<P>{p.d_x}.store(term * p.channels + k - 2 * H, sums[tile][i]);
          }
        }
      }
    }
  }

  // Adds d_gates^T times the operands of `count` steps. A task is 16 gates by four tiles, and the
  // same lane has the same sums every time. A column of ones gives the bias's gradient.
  GRIDLSTM_DEVICE void add_weight_gradients(int first_tick, int count) const {
    constexpr int kTiles = 4, kStepSlots = kStepBytes / kBytes;
    const Word one = kBytes == 2 ? pack_pair<P>(1.0f, 1.0f) : as_word(1.0f);
    const int across = p.depth / (kTiles * kMmaCols);
    GRIDLSTM_ROLLED
    for (int index = warp; index < 8 * H / kMmaRows * across; index += kMaxWarps) {
      const int first_gate = index / across * kMmaRows;
      const int first_col = index % across * kTiles * kMmaCols;
      const Index gate = Index{block_index()} * 8 * H + first_gate + lane / 4;
      const auto place = [&](int tile, int i) {
        return (gate + 8 * i) * p.depth + first_col + tile * kMmaCols + lane % 4 * 2;
      };
      TileSums sums[kTiles] = {}, bias = {};
      Packed<Precision::kFloat32, 2> earlier[kTiles][2];
      GRIDLSTM_UNROLL
      for (int n = 0; n < 2 * kTiles; ++n) {
        earlier[n / 2][n % 2] = Floats{p.d_weight}.template packed<2>(place(n / 2, n % 2), true);
      }
      GRIDLSTM_ROLLED
      for (int held = 0; held < count; ++held) {
        const SharedRows left = d_gates(held).from(0, first_gate * kBytes);
        const SharedRows right = this->operand(first_tick + held).from(0, first_col * kBytes);
        GRIDLSTM_ROLLED
        for (int slot = 0; slot < p.slots; slot += kStepSlots) {
          Word a[4], b[4];
          load_columns<P>(a, left.from(slot), lane);
          GRIDLSTM_UNROLL
          for (int tile = 0; tile < kTiles; tile += 2) {
            load_columns<P>(b, right.from(slot, tile * kMmaCols * kBytes), lane);
            multiply_fragments<P>(sums[tile], a, b[0], b[2]);
            multiply_fragments<P>(sums[tile + 1], a, b[1], b[3]);
          }
          if (first_col == 0) multiply_fragments<P>(bias, a, one, one);
        }
      }
      GRIDLSTM_UNROLL
      for (int i = 0; i < 2; ++i) {
        GRIDLSTM_UNROLL
        for (int tile = 0; tile < kTiles; ++tile) {
          earlier[tile][i].add_to(sums[tile][i]);
          Floats{p.d_weight}.store(place(tile, i), sums[tile][i]);
        }
        if (first_col > 0 || lane % 4 > 0) continue;
        const Floats d_bias{p.d_bias};
        d_bias.store_one(gate + 8 * i, d_bias.load_one(gate + 8 * i, true) + bias[i][0]);
      }
    }
  }
};

template <Precision P>
GRIDLSTM_KERNEL(kMaxWarps, 1)
void grid_lstm_2d_bwd_kernel(GRIDLSTM_ARGUMENT(DirectionLaunch) launch) {
  DirectionBackward<P>(launch).run();
}

}  // namespace gridlstm::cuda
