// Holds what a block of grid_lstm_2d does in both passes. It sweeps some images in one direction,
// and waits for no other block.
//
// Each of its *slots* walks along one row of an image, one step behind the row before it, and then
// starts on its next row. So a step is one anti-diagonal, of a *strip* of rows or of a few low
// images, and the slots stay busy from one strip to the next. A cell's states pass to the next step
// in shared memory. Only those at a strip's edges go through `states`.
#pragma once

#include "cells.cuh"
#include "fragments.cuh"

namespace gridlstm::cuda {

// gridlstm/_ops/grid_lstm_2d/params.py defines the buffers and the sizes.
struct DirectionParams {
  Index samples;
  int directions, rows, cols, hidden, channels, depth, parts;
  int slots, strip_rows, strips, period, abreast;
  unsigned flips;

  const void *x, *weight, *bias, *h_states, *weight_t, *d_h;
  const std::uint8_t* mask;
  void *h, *d_x;
  float *states, *c, *d_states, *d_weight, *d_bias;
};

inline void read_params(const Keywords& keywords, DirectionParams& p) {
  GRIDLSTM_READ(samples), GRIDLSTM_READ(directions), GRIDLSTM_READ(rows), GRIDLSTM_READ(cols);
  GRIDLSTM_READ(hidden), GRIDLSTM_READ(channels), GRIDLSTM_READ(depth), GRIDLSTM_READ(parts);
  GRIDLSTM_READ(slots), GRIDLSTM_READ(strip_rows), GRIDLSTM_READ(strips), GRIDLSTM_READ(period);
  GRIDLSTM_READ(abreast), GRIDLSTM_READ(flips), GRIDLSTM_READ(x), GRIDLSTM_READ(weight);
  GRIDLSTM_READ(bias), GRIDLSTM_READ(h_states), GRIDLSTM_READ(weight_t), GRIDLSTM_READ(d_h);
  GRIDLSTM_READ(mask), GRIDLSTM_READ(h), GRIDLSTM_READ(d_x), GRIDLSTM_READ(states);
  GRIDLSTM_READ(c), GRIDLSTM_READ(d_states), GRIDLSTM_READ(d_weight), GRIDLSTM_READ(d_bias);
}

// Where things lie in shared memory, in bytes from its start.
struct DirectionLayout {
  static constexpr int kSiteSteps = 4;  // a power of two, for this step and the next two

  int held;  // steps whose gate gradients wait to join the weights'; 0 in forward
  int operand_stride, gates_stride, carry_stride;
  int operands, gates, carries, bytes;  // the sites come first

  DirectionLayout(const DirectionParams& p, int element_bytes, int held)
      : held(held),
        operand_stride(p.depth * element_bytes + kPieceBytes),
        gates_stride(8 * p.hidden * element_bytes + kPieceBytes),
        carry_stride(2 * p.hidden * sizeof(float) + kPieceBytes),
        operands(kSiteSteps * p.slots * kPieceBytes),
        gates(operands + operand_steps() * p.slots * operand_stride),
        carries(gates + held * p.slots * gates_stride),
        bytes(carries + (held ? 2 : 1) * p.slots * carry_stride) {}

  // One more arrives while the others are in use.
  GRIDLSTM_ANYWHERE int operand_steps() const { return larger(held, 1) + 1; }
};

struct DirectionLaunch {
  DirectionParams p;
  DirectionLayout layout;
};

template <Precision P>
class DirectionBlock {
 protected:
  static constexpr int kBytes = element_bytes(P), kGates = LstmCell::kGates;
  static constexpr int kThreads = kMaxWarps * kWarpLanes;

  // The cell of a slot in one step. i and j count from the direction's corner.
  struct Site {
    int image, i, j, lag;  // the image is -1 for an idle slot; `lag` is the row within the strip

    GRIDLSTM_DEVICE bool is_busy() const { return image >= 0; }
    GRIDLSTM_DEVICE bool starts_grid(int axis) const { return (axis ? i : j) == 0; }
    GRIDLSTM_DEVICE bool starts_strip(int axis) const { return (axis ? lag : j) == 0; }
  };

  // A warp's task in the gates' product: all gates of 8 units, for 16 slots.
  struct Task {
    int first_slot, axis;
    int slot, unit;  // of this lane: the first of two slots 8 apart, and of two units of h|h'
  };

  GRIDLSTM_DEVICE explicit DirectionBlock(const DirectionLaunch& launch)
      : p(launch.p),
        layout(launch.layout),
        H(p.hidden),
        warp(thread_index() / kWarpLanes),
        lane(thread_index() % kWarpLanes),
        direction(block_index() % p.directions),
        part(block_index() / p.directions),
        first_image_(p.samples * part / p.parts),
        images_(static_cast<int>(p.samples * (part + 1) / p.parts - first_image_)),
        steps(ceil_div(images_, p.abreast) * p.strips * p.period + p.strip_rows - 1),
        flips_(p.flips >> 2 * direction) {}

  // Finds the sites of a step, for use after the next barrier.
  GRIDLSTM_DEVICE void locate(int step) const {
    const int slot = thread_index();
    if (slot >= kWarpLanes) return;
    const int lag = slot % p.strip_rows, beside = slot / p.strip_rows, walked = step - lag;
    const int turn = walked / p.period, j = walked % p.period;
    const int image = turn / p.strips * p.abreast + beside,
              i = turn % p.strips * p.strip_rows + lag;
    const bool is_busy =
        walked >= 0 && beside < p.abreast && image < images_ && i < p.rows && j < p.cols;
    const float words[4] = {as_float(is_busy ? image : -1), as_float(i), as_float(j),
                            as_float(lag)};
    store_shared_if(slot < p.slots, site_address(step, slot), words);
  }

  GRIDLSTM_DEVICE Site site_of(int step, int slot) const {
    float words[4];
    load_shared(words, site_address(step, slot));
    const auto number = [&](int i) { return static_cast<int>(as_word(words[i])); };
    return {number(0), number(1), number(2), number(3)};
  }

  GRIDLSTM_DEVICE bool ends_strip(const Site& site, int axis) const {
    return axis ? site.lag == p.strip_rows - 1 || site.i == p.rows - 1 : site.j == p.cols - 1;
  }

  // Among the (N,R,S).
  GRIDLSTM_DEVICE Index cell(const Site& site) const {
    return ((first_image_ + site.image) * p.rows + row(site)) * p.cols + col(site);
  }

  // Where a cell's h|h' starts in h, c and d_h.
  GRIDLSTM_DEVICE Index units_of(Index cell) const {
    return (cell * p.directions + direction) * 2 * H;
  }

  // The same, for the cell before it on an axis.
  GRIDLSTM_DEVICE Index units_before(const Site& site, int axis) const {
    const int back = axis ? (flips_ & 1 ? p.cols : -p.cols) : (flips_ & 2 ? 1 : -1);
    return units_of(cell(site) + back);
  }

  // Its row or column, among the (D,N,R+S).
  GRIDLSTM_DEVICE Index line(const Site& site, int axis) const {
    const Index first = (direction * p.samples + first_image_ + site.image) * (p.rows + p.cols);
    return first + (axis ? p.rows + col(site) : row(site));
  }

  // Where a unit's h lies in `states` and `d_states`. Its c is H further.
  GRIDLSTM_DEVICE Index edge(const Site& site, int axis, int unit) const {
    return line(site, axis) * 2 * H + unit - axis * H;
  }

  GRIDLSTM_DEVICE bool is_live(const Site& site) const {
    return load_byte(p.mask ? p.mask + cell(site) : nullptr, p.mask && site.is_busy(),
                     site.is_busy());
  }

  // A step's h|h'|x, a row for each slot. `tick` counts the steps in the order of the pass.
  GRIDLSTM_DEVICE SharedRows operand(int tick) const {
    const SharedRows all{shared_base() + layout.operands, layout.operand_stride};
    return all.from(tick % layout.operand_steps() * p.slots);
  }

  // Where a float of each unit passes from step to step. A column moves down one slot in each.
  GRIDLSTM_DEVICE Word carry(int which, int step, int slot, int unit) const {
    const SharedRows all{shared_base() + layout.carries, layout.carry_stride};
    const int place = (unit < H ? slot : slot - step) & (p.slots - 1);
    return all.at(which * p.slots + place, unit * sizeof(float));
  }

  // Starts to copy a step's operand. In forward, the step before it writes most of h|h' itself.
  GRIDLSTM_DEVICE void fetch(int step, SharedRows to, bool is_forward) const {
    constexpr int kPieceUnits = kPieceBytes / kBytes;
    const int slot_threads = kThreads / p.slots, slot = thread_index() / slot_threads;
    const Site site = site_of(step, slot);
    GRIDLSTM_ROLLED
    for (int first = 0; first < p.depth; first += slot_threads * kPieceUnits) {
      const int k = first + thread_index() % slot_threads * kPieceUnits, axis = k >= H;
      const bool is_handed_on =
          is_forward && k < 2 * H && site.is_busy() && !site.starts_strip(axis);
      const void* from;
      if (k >= 2 * H) {
        from = Buffer<P>{p.x}.at(cell(site) * p.channels + k - 2 * H);
      } else if (site.starts_grid(axis)) {
        from = Buffer<P>{p.h_states}.at(line(site, axis) * H + k - axis * H);
      } else {
        from = Buffer<P>{p.h}.at(units_before(site, axis) + k);
      }
      copy_async_if(k < p.depth && !is_handed_on, to.at(slot, k * kBytes), from,
                    site.is_busy() && k < 2 * H + p.channels);
    }
    commit_copies();
  }

  GRIDLSTM_DEVICE int task_count() const { return p.slots / kMmaRows * 2 * H / kMmaCols; }

  GRIDLSTM_DEVICE Task task_at(int index) const {
    const int halves = p.slots / kMmaRows, first_slot = index % halves * kMmaRows;
    const int first_unit = index / halves * kMmaCols;
    return {first_slot, first_unit >= H, first_slot + spread_row(lane / 4),
            first_unit + lane % 4 * 2};
  }

  // Of a unit's first gate, among the 8H. The others follow H apart.
  GRIDLSTM_DEVICE int gate_index(const Task& task) const {
    return task.unit + task.axis * (kGates - 1) * H;
  }

  // Gives the sums of the task's gates, as [gate][slot][unit].
  GRIDLSTM_DEVICE void multiply_gates(TileSums (&sums)[kGates], const Task& task,
                                      SharedRows operand) const {
    GRIDLSTM_UNROLL
    for (int gate = 0; gate < kGates; ++gate) {
      Buffer<P, true>{p.bias}.load(sums[gate][0], direction * 8 * H + gate_index(task) + gate * H,
                                   true);
      sums[gate][1][0] = sums[gate][0][0], sums[gate][1][1] = sums[gate][0][1];
    }
    multiply_weights<P>(sums, operand.from(task.first_slot), fragments(p.weight, p.depth),
                        gate_index(task) / kMmaCols, H / kMmaCols, lane);
  }

  // This direction's part of `weight` or `weight_t`.
  GRIDLSTM_DEVICE Fragments fragments(const void* matrices, int depth) const {
    const char* all = static_cast<const char*>(matrices);
    return {all + direction * 8 * H * p.depth * kBytes, depth * kBytes / kChunkBytes};
  }

  const DirectionParams& p;
  const DirectionLayout& layout;
  const int H, warp, lane, direction, part;

 private:
  GRIDLSTM_DEVICE int row(const Site& site) const {
    return flips_ & 1 ? p.rows - 1 - site.i : site.i;
  }
  GRIDLSTM_DEVICE int col(const Site& site) const {
    return flips_ & 2 ? p.cols - 1 - site.j : site.j;
  }

  GRIDLSTM_DEVICE Word site_address(int step, int slot) const {
    const int place = step & (DirectionLayout::kSiteSteps - 1);
    return shared_base() + (place * p.slots + slot) * kPieceBytes;
  }

  const Index first_image_;
  const int images_;

 protected:
  const int steps;

 private:
  const unsigned flips_;
};

}  // namespace gridlstm::cuda
