// Holds what both passes of grid_lstm_2d share. They run the whole vision layer: the input's
// projection, the sweeps, and the readout.
//
// A thread takes a stack of images through all three alone, with no barrier, in buffers that it
// uses again for its next stack. The last stacks, which are too few for the threads, are shared:
// first by cells, then by directions and patches, and then by cells again.
#pragma once

#include "grid_lstm_2d_walk.h"
#include "grid_lstm_2d_weights.h"

namespace gridlstm::GRIDLSTM_ISA::layer {

// A stack in progress has a *slot* of the workspace, and each of its directions in progress a
// *plane*. The members take their parts of the workspace in the order of their declaration.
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
        arena(resources.workspace, plan.stacks() >= threads),
        weights(p, arena, threads, projects, backward),
        x(p, p.x, p.channels),
        live_(arena.take<LiveCells>(slots)),
        numbers_(arena, slots, 2, stack_cells),
        assignment_(arena.take<Index>(3, max(threads, plan.stacks()))),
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

  const LiveCells& cells_in(Index slot) const { return live_[slot]; }
  Rows<Stored> block_of(Index thread) const { return block_[thread]; }

  // A patch's part of the caller's saved buffers.
  Saved saved_for(Index slot, Index direction, const Patch& patch) const {
    const LiveCells& stack = cells_in(slot);
    const Index first = stack.cells.begin * p.directions + direction * stack.cells.size();
    return Saved::in(units, p.gates, p.h_in, p.c_in, true).from(first + cells_before(slot, patch));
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
    const Index weights =
        8 * p.hidden * (p.channels + feature_count(p)) + p.out_channels * feature_count(p);
    return backward ? min(most, max(3 * feature_count(p) * cells / weights, 2)) : most;
  }

  // Gives each stack to the thread that has the fewest live cells so far, the fullest stacks first.
  const Index* assign_stacks(Index count) const {
    constexpr Index kGrades = 16;  // of fullness, which spare a sort
    Index *loads = assignment_[0], *sizes = assignment_[1], *owners = assignment_[2];
    fill_zeros(loads, threads);
    for (Index stack = 0; stack < count; ++stack) {
      const Range cells = cells_of(stack);
      // 32 bits are enough to spread the load, and clang 14 crashes on 64 under AVX-512.
      std::uint32_t live = 0;
      for (Index cell = cells.begin; p.mask && cell < cells.end; ++cell) live += p.mask[cell] != 0;
      sizes[stack] = p.mask ? Index{live} : cells.size();
    }
    for (Index grade = kGrades; grade >= 0; --grade) {
      for (Index stack = 0; stack < count; ++stack) {
        if (sizes[stack] * kGrades / stack_cells != grade) continue;
        Index idlest = 0;
        for (Index thread = 1; thread < threads; ++thread) {
          if (loads[thread] < loads[idlest]) idlest = thread;
        }
        owners[stack] = idlest, loads[idlest] += sizes[stack] + 1;
      }
    }
    return owners;
  }

  Range cells_of(Index stack) const {
    return {plan.images(stack).begin * plan.area(), plan.images(stack).end * plan.area()};
  }

  Wave numbered(const Wave& wave) const {
    wave.crew.for_each(wave.stacks.size(), [&](Index, Index item) {
      const Index stack = wave.stacks.begin + item, slot = wave.first_slot + item;
      live_[slot] = {plan.images(stack), cells_of(stack), 0, numbers_[slot][0], numbers_[slot][1]};
      live_[slot].number(p.mask);
    });
    return wave;
  }

  LiveCells* const live_;
  const Matrices<Index> numbers_;
  const Rows<Index> assignment_;
  const Matrices<float> lines_;
  const Matrices<Stored> block_;

 protected:
  const Matrices<float> projected;
  const Matrices<Stored> features;
};

}  // namespace gridlstm::GRIDLSTM_ISA::layer
