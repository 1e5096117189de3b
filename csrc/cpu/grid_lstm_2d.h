// Runs the whole vision layer: the input's projection, the sweeps, and the readout.
//
// A thread takes a stack of images through all three alone, with no barrier, in buffers that it
// uses again for its next stack. The last stacks, which are too few for the threads, are shared:
// first by cells, then by directions and patches, and then by cells again.
#pragma once

#include "grid_lstm_2d_sweep.h"

namespace gridlstm::GRIDLSTM_ISA::layer {

// What both passes have. A stack in progress has a *slot* of the workspace, and each of its
// directions in progress a *plane*.
class LayerPass {
 public:
  using Params = Layer;

  // The weights are packed once a pass anyway, and so into the workspace.
  static Index packed_size(const Layer&) { return 0; }
  static void pack(const Layer&, float* /*packed*/, int /*threads*/) {}

  Index workspace_floats() const { return arena.floats(); }

 protected:
  // Some stacks in consecutive slots, and the threads that work on them.
  struct Wave {
    Range stacks;
    Index first_slot;
    Crew crew;
    Index directions_at_once;

    Index plane(Index slot, Index direction) const {
      return slot * directions_at_once + direction % directions_at_once;
    }
  };

  // A shared stack may sweep up to `most_directions` at once.
  LayerPass(const Layer& layer, const Resources& resources, Index most_directions, bool projects,
            bool backward)
      : p(layer),
        plan(p),
        units(p.hidden),
        threads(min(resources.threads, useful_threads(p, backward))),
        shared_stacks(plan.stacks() % threads),
        shared_directions(min(most_directions, threads / max(shared_stacks, 1))),
        slots(min(plan.stacks(), threads)),
        planes(max(slots, shared_stacks * shared_directions)),
        stack_cells(plan.most_images() * plan.area()),
        arena(resources.workspace),
        weights(p, arena, threads, projects, backward),
        x(p, p.x, p.channels),
        live(arena.take<Index>(slots, sizeof(LiveCells) / sizeof(Index))),
        numbers_(arena, slots, 2, stack_cells),
        loads_(arena.take<Index>(threads + plan.stacks())),
        lines_(arena, planes, plan.most_images() * (p.rows + p.cols), 2 * units.padded),
        block_(arena, threads, kBlockCells, max(max(p.channels, p.out_channels), units.padded)),
        projected(arena, projects ? slots : 0, stack_cells, units.gates),
        features(arena, slots, stack_cells, feature_count(p)) {}

  // Calls work(wave) for waves that cover the batch.
  template <typename Work>
  void for_waves(const Work& work) const {
    const Index alone = plan.stacks() - shared_stacks;
    const Index* owners = assign_stacks(alone);
    Crew{0, threads}.for_each(min(alone, threads), [&](Index thread, Index) {
      for (Index stack = 0; stack < alone; ++stack) {
        if (owners[stack] == thread) work(numbered({{stack, stack + 1}, thread, {thread, 1}, 1}));
      }
    });
    if (shared_stacks == 0) return;
    work(numbered({{alone, plan.stacks()}, 0, {0, threads}, shared_directions}));
  }

  // Calls visit(thread, slot, part, parts) for equal shares of each stack's cells.
  template <typename Visit>
  void for_shares(const Wave& wave, const Visit& visit) const {
    const Index parts = wave.crew.threads;
    wave.crew.for_each(wave.stacks.size() * parts, [&](Index thread, Index item) {
      visit(thread, wave.first_slot + item / parts, item % parts, parts);
    });
  }

  // Calls visit(thread, slot, direction, patch) for all patches of the directions from `first` on
  // that run at once: each after those that it needs, in forward or in reverse.
  template <typename Visit>
  void for_patches(const Wave& wave, Index first, bool reverse, const Visit& visit) const {
    const Index directions = min(wave.directions_at_once, p.directions - first);
    for (Index step = 0; step < plan.patch_diagonals(); ++step) {
      const Index k = reverse ? plan.patch_diagonals() - 1 - step : step;
      const Index patches = plan.patches_on(k);
      wave.crew.for_each(wave.stacks.size() * directions * patches, [&](Index thread, Index item) {
        const Index sweep = item / patches;
        visit(thread, wave.first_slot + sweep / directions, first + sweep % directions,
              plan.patch(k, item % patches));
      });
    }
  }

  template <typename Walk>
  Walk walk(const Wave& wave, Index slot, Index direction, const Patch& patch) const {
    return {p, cells_in(slot), direction, patch, lines_[wave.plane(slot, direction)]};
  }

  const LiveCells& cells_in(Index slot) const { return *reinterpret_cast<LiveCells*>(live[slot]); }
  Rows<Stored> block_of(Index thread) const { return block_[thread]; }

  // A patch's part of the caller's saved buffers.
  Saved saved_for(Index slot, Index direction, const Patch& patch) const {
    const LiveCells& stack = cells_in(slot);
    const Index first = stack.cells.begin * p.directions + direction * stack.cells.size();
    return Saved(units, p.gates, p.h_in, p.c_in, true).from(first + cells_before(slot, patch));
  }

  Index cells_before(Index slot, const Patch& patch) const {
    return cells_in(slot).images.size() * plan.cells_before(patch);
  }

  // The lines of the block after this one.
  template <typename T>
  Upcoming after(const Block& block, Index slot, const Images<T>& images) const {
    const Index left = cells_in(slot).count - block.rows.end;
    return images.lines_of(block.cells + block.rows.size(), min(left, kBlockCells));
  }

  void project(Index thread, Index slot, const Block& block) const {
    x.gather(block, block_of(thread));
    multiply(block_of(thread), weights.input.forward, block.rows.size(), units.gates, nullptr,
             projected[slot].from(block.rows.begin, 0), after(block, slot, x));
  }

  const Layer p;
  const Plan plan;
  const Units units;
  const Index threads, shared_stacks, shared_directions, slots, planes, stack_cells;
  Arena arena;
  const Weights weights;
  const Images<const Stored> x;

 private:
  // In backward, each thread also has its own gradient of the weights. Beyond two threads, those
  // take no more memory than half of what the cells saved.
  static Index useful_threads(const Layer& p, bool backward) {
    constexpr Index kFewestCells = 32;  // that repay waking a thread
    const Index cells = p.samples * p.rows * p.cols, most = ceil_div(cells, kFewestCells);
    const Index weights = 8 * p.hidden * (p.channels + feature_count(p)) +
                          p.out_channels * feature_count(p);
    return backward ? min(most, max(3 * feature_count(p) * cells / weights, 2)) : most;
  }

  // Gives each stack to the thread that has the fewest live cells so far.
  const Index* assign_stacks(Index count) const {
    Index* owners = loads_ + threads;
    fill_zeros(loads_, threads);
    for (Index stack = 0; stack < count; ++stack) {
      Index idlest = 0;
      for (Index thread = 1; thread < threads; ++thread) {
        if (loads_[thread] < loads_[idlest]) idlest = thread;
      }
      const Range cells = cells_of(stack);
      Index load = p.mask ? 1 : cells.size();
      for (Index cell = cells.begin; p.mask && cell < cells.end; ++cell) load += p.mask[cell] != 0;
      owners[stack] = idlest, loads_[idlest] += load;
    }
    return owners;
  }

  Range cells_of(Index stack) const {
    return {plan.images(stack).begin * plan.area(), plan.images(stack).end * plan.area()};
  }

  Wave numbered(const Wave& wave) const {
    wave.crew.for_each(wave.stacks.size(), [&](Index, Index item) {
      const Index stack = wave.stacks.begin + item, slot = wave.first_slot + item;
      LiveCells cells{plan.images(stack), cells_of(stack), 0, numbers_[slot][0], numbers_[slot][1]};
      cells.number(p.mask);
      std::memcpy(live[slot], &cells, sizeof cells);
    });
    return wave;
  }

  const Rows<Index> live;
  const Matrices<Index> numbers_;
  Index* const loads_;
  const Matrices<float> lines_;
  const Matrices<Stored> block_;

 protected:
  const Matrices<float> projected;
  const Matrices<Stored> features;
};

class LayerForward : public LayerPass {
 public:
  static Index workspace_size(const Layer& p, int threads) {
    return LayerForward(p, {nullptr, nullptr, threads}).workspace_floats();
  }

  LayerForward(const Layer& layer, const Resources& resources)
      : LayerPass(layer, resources, layer.directions, true, false), out(p, p.out, p.out_channels) {}

  void run() const {
    Crew{0, threads}.for_each(threads, [&](Index thread, Index) { weights.pack(thread, threads); });
    for_waves([&](const Wave& wave) {
      for_shares(wave, [&](Index thread, Index slot, Index part, Index parts) {
        cells_in(slot).for_blocks(part, parts, [&](Block block) { project(thread, slot, block); });
      });
      for (Index first = 0; first < p.directions; first += wave.directions_at_once) {
        for_patches(wave, first, false, [&](Index thread, Index slot, Index d, Patch patch) {
          walk<PatchForward>(wave, slot, d, patch)
              .run(weights, projected[slot], features[slot], saved_for(slot, d, patch), p.states,
                   block_of(thread));
        });
      }
      for_shares(wave, [&](Index thread, Index slot, Index part, Index parts) {
        cells_in(slot).for_blocks(part, parts, [&](Block block) { read_out(thread, slot, block); });
        out.clear_masked(cells_in(slot), part, parts);
      });
    });
  }

 private:
  void read_out(Index thread, Index slot, const Block& block) const {
    const Rows<Stored> rows = features[slot].from(block.rows.begin, 0);
    if (!p.weight_out) return out.scatter(block, rows);
    multiply(rows, weights.readout.forward, block.rows.size(), p.out_channels, weights.bias_out,
             block_of(thread), out.lines_of(block.cells, block.rows.size()));
    out.scatter(block, block_of(thread));
  }

  const Images<Stored> out;
};

// If forward saved nothing, each direction is swept again just before its gradients are.
class LayerBackward : public LayerPass {
 public:
  static Index workspace_size(const Layer& p, int threads) {
    return LayerBackward(p, {nullptr, nullptr, threads}).workspace_floats();
  }

  LayerBackward(const Layer& layer, const Resources& resources)
      : LayerPass(layer, resources, most_directions(layer), !layer.gates, true),
        d_out(p, p.d_out, p.out_channels),
        d_x(p, p.d_x, p.channels),
        sums(p, arena, threads),
        d_gates_(arena, threads, kBlockCells, units.gates),
        d_projected_(arena, needs_d_projected() ? planes : 0, stack_cells, units.gates),
        gates_(arena.take<Stored>(p.gates ? 0 : planes, stack_cells * units.gates)),
        h_in_(arena.take<Stored>(p.gates ? 0 : planes, stack_cells * units.padded)),
        c_in_(arena.take<float>(p.gates ? 0 : planes, stack_cells * units.padded)) {}

  void run() const {
    const Crew all{0, threads};
    all.for_each(threads, [&](Index thread, Index) {
      weights.pack(thread, threads), sums.clear(thread);
    });
    for_waves([&](const Wave& wave) {
      for_shares(wave, [&](Index thread, Index slot, Index part, Index parts) {
        cells_in(slot).for_blocks(part, parts, [&](Block block) {
          if (!p.gates) project(thread, slot, block);
          undo_readout(thread, slot, block);
        });
      });
      for (Index first = 0; first < p.directions; first += wave.directions_at_once) {
        sweep_back(wave, first);
      }
      for_shares(wave, [&](Index thread, Index slot, Index part, Index parts) {
        cells_in(slot).for_blocks(part, parts, [&](Block block) {
          add_readout_gradients(thread, slot, block);
          if (needs_d_projected()) undo_projection(wave, thread, slot, block);
        });
        if (p.d_x) d_x.clear_masked(cells_in(slot), part, parts);
      });
    });
    all.for_each(threads, [&](Index thread, Index) { sums.store_totals(thread, threads); });
  }

 private:
  // Each direction in progress needs a plane as large as the stack. So where the threads can share
  // out patches, few directions run at once.
  static Index most_directions(const Layer& p) {
    if (Plan(p).most_patches_at_once() == 1) return p.directions;
    return p.gates ? min(p.directions, 2) : 1;
  }

  bool needs_d_projected() const { return p.d_x || p.d_weight_ih; }

  void undo_readout(Index thread, Index slot, const Block& block) const {
    const Rows<Stored> d_features = features[slot].from(block.rows.begin, 0);
    if (!p.weight_out) return d_out.gather(block, d_features);
    d_out.gather(block, block_of(thread));
    multiply(block_of(thread), weights.readout.backward, block.rows.size(), feature_count(p),
             nullptr, d_features, after(block, slot, d_out));
  }

  void sweep_back(const Wave& wave, Index first) const {
    const auto saved = [&](Index slot, Index d, const Patch& patch) {
      if (p.gates) return saved_for(slot, d, patch);
      const Index plane = wave.plane(slot, d);
      return Saved(units, gates_[plane], h_in_[plane], c_in_[plane], false).from(cells_before(slot, patch));
    };
    if (!p.gates) {
      for_patches(wave, first, false, [&](Index thread, Index slot, Index d, Patch patch) {
        walk<PatchForward>(wave, slot, d, patch)
            .run(weights, projected[slot], {}, saved(slot, d, patch), nullptr, block_of(thread));
      });
    }
    for_patches(wave, first, true, [&](Index thread, Index slot, Index d, Patch patch) {
      const auto plane = needs_d_projected() ? d_projected_[wave.plane(slot, d)] : Rows<float>{};
      walk<PatchBackward>(wave, slot, d, patch)
          .run(weights, saved(slot, d, patch), features[slot], {plane, first > 0, d_gates_[thread]},
               sums, thread);
    });
  }

  void add_readout_gradients(Index thread, Index slot, const Block& block) const {
    if (!sums.readout && !sums.bias_out) return;
    const Index count = block.rows.size();
    const Rows<Stored> rows = block_of(thread);
    d_out.gather(block, rows);
    if (sums.bias_out) sums.bias_out.add(thread, rows, count);
    if (!sums.readout) return;
    sums.readout.add(thread, rows, features[slot].from(block.rows.begin, 0), count,
                     x.lines_of(block.cells, count));
  }

  // The sum of the planes, as a factor of a product.
  Rows<const Stored> d_projected_of(const Wave& wave, Index thread, Index slot,
                                    const Block& block) const {
    const auto plane = [&](Index d) {
      return d_projected_[wave.plane(slot, d)].from(block.rows.begin, 0);
    };
    if (kPerWord == 1 && wave.directions_at_once == 1) {
      return {reinterpret_cast<const Stored*>(plane(0).data), plane(0).stride};
    }
    const Rows<Stored> total = d_gates_[thread];
    Rows<float> planes[4];
    for (Index d = 0; d < wave.directions_at_once; ++d) planes[d] = plane(d);
    for (Index i = 0; i < block.rows.size(); ++i) {
      sum_rows(
          wave.directions_at_once, units.gates,
          [&](Index d, Index col, Index) { return load(planes[d].at(i, col)); },
          [&](Index col, Index, Vec sum) { store(total.at(i, col), sum); });
    }
    return total;
  }

  void undo_projection(const Wave& wave, Index thread, Index slot, const Block& block) const {
    const Index count = block.rows.size();
    const Rows<const Stored> d_projected = d_projected_of(wave, thread, slot, block);
    const Rows<Stored> rows = block_of(thread);
    if (sums.input) {
      x.gather(block, rows);
      sums.input.add(thread, rows, d_projected, count, after(block, slot, d_out));
    }
    if (!p.d_x) return;
    multiply(d_projected, weights.input.backward, count, p.channels, nullptr, rows,
             d_x.lines_of(block.cells, count));
    d_x.scatter(block, rows);
  }

  const Images<const Stored> d_out;
  const Images<Stored> d_x;
  const WeightGradients sums;
  const Matrices<Stored> d_gates_;
  const Matrices<float> d_projected_;
  const Rows<Stored> gates_, h_in_;  // for each plane, if forward saved none
  const Rows<float> c_in_;
};

}  // namespace gridlstm::GRIDLSTM_ISA::layer

namespace gridlstm::GRIDLSTM_ISA {

inline void add_grid_lstm_2d(Kernels& kernels) {
  add_pass<layer::LayerForward>(kernels, "grid_lstm_2d_fwd");
  add_pass<layer::LayerBackward>(kernels, "grid_lstm_2d_bwd");
}

}  // namespace gridlstm::GRIDLSTM_ISA
