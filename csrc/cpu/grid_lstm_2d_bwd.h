// Runs grid_lstm_2d backward. The gate gradients of a block of cells wait in cache, and go into the
// gradients of the weights from there. If forward saved nothing, each direction is swept again
// just before its gradients are.
#pragma once

#include "grid_lstm_2d_fwd.h"
#include "grid_lstm_2d_sums.h"

namespace gridlstm::GRIDLSTM_ISA::layer {

// Collects cache lines for a product to fetch. It drops those that it has no room for.
class LineList {
 public:
  template <typename T>
  GRIDLSTM_INLINE void add(const T* first, Index count) {
    constexpr Index kLine = kLineFloats * sizeof(float) / sizeof(T);
    if (size_ + ceil_div(count, kLine) > kMostLines) return;
    for (Index i = 0; i < count; i += kLine) lines_[size_++] = first + i;
  }

  Prefetches prefetches() const { return {lines_, size_}; }

 private:
  static constexpr Index kMostLines = 1024;

  const void* lines_[kMostLines];
  Index size_ = 0;
};

// Where backward leaves the gates' gradients, for the sums over cells.
struct GateGradients {
  Rows<float> d_projected;  // a row for each live cell; may have no data
  bool adds;                // to what an earlier direction left there
  Rows<Stored> waiting;     // kBlockCells rows, until they have joined the weights' gradients
};

class PatchBackward : public PatchWalk {
 public:
  using PatchWalk::PatchWalk;

  // `features` holds the gradients of the cells' h|h', and is left with h|h' themselves.
  void run(const Weights& weights, Saved saved, Rows<Stored> features, GateGradients to,
           const WeightGradients& sums, Index thread) const {
    const Panels recurrent = weights.recurrent[direction].backward.panels;
    features = features.from(0, direction * units.count);
    if (live_count > 0) saved = saved.from(live_count - 1).reversed();
    Index waiting = 0;
    const auto add_to_sums = [&] {
      if (waiting == 0) return;
      if (const auto& sum = sums.recurrent[direction]) {
        sum.add(thread, saved.h_in, to.waiting, waiting);
      }
      if (const auto& sum = sums.bias[direction]) sum.add(thread, to.waiting, waiting);
      saved = saved.from(waiting), waiting = 0;
    };
    walk<-1>(p.d_states, p.d_states, [&](const Site* sites, Index count) __attribute__((noinline)) {
      if (waiting + count > kBlockCells) add_to_sums();
      const Rows<Stored> d_gates = to.waiting.from(waiting, 0);
      for (Index vector = 0; vector < units.vectors; ++vector) {
        run_gates(sites, count, {units, vector}, saved.from(waiting), features, to, d_gates);
      }
      for_tiles(count, [&](Index first, Index height) {
        LineList later;  // of the saved rows, which lie in falling order
        const Saved rows = saved.from(waiting + kMostSites + first + height - 1);
        later.add(rows.gates.data, height * units.gates);
        later.add(rows.c_in.data, height * units.padded);
        later.add(rows.h_in.data, height * units.padded);
        for (Index i = first; i < first + height; ++i) {
          const Index row = sites[i].row - sideways();
          prefetch_run(features[row], units.count);
          if (to.d_projected.data) prefetch_run(to.d_projected[row], units.gates);
        }
        pass_back(sites + first, height, d_gates.from(first, 0), recurrent, later.prefetches());
      });
      waiting += count;
    });
    add_to_sums();
  }

 private:
  GRIDLSTM_INLINE void run_gates(const Site* sites, Index height, UnitVector v, Saved saved,
                                 Rows<Stored> features, GateGradients to,
                                 Rows<Stored> d_gates) const {
    const Index c_part = units.padded, col = kGates * v.unit;
    for (Index i = 0; i < height; ++i) {
      const Site& site = sites[i];
      Stored* feature = features.at(site.row, v.unit);
      CellGradients d;
      d.h = v.load_from(site, 0) + load(feature, v.count), d.c = v.load_from(site, c_part);
      Vec gates[kGates];
      restore_gates<LstmCell>(gates, saved.gates.at(i, col), kLanes, kLanes);
      const Vec c_in = load(saved.c_in.at(i, v.unit));
      const Vec h = gated_output(gates[LstmCell::kOutputGate], LstmCell::memory(gates, c_in));
      LstmCell::backward(gates, c_in, 0.0f, d);
      store(feature, h, v.count);
      v.store_to(site, c_part, d.c);
      GRIDLSTM_UNROLL
      for (int g = 0; g < kGates; ++g) store(d_gates.at(i, col + g * kLanes), gates[g]);
      if (!to.d_projected.data) continue;
      float* sum = to.d_projected.at(site.row, col);
      GRIDLSTM_UNROLL
      for (int g = 0; g < kGates; ++g) {
        store(sum + g * kLanes, to.adds ? load(sum + g * kLanes) + gates[g] : gates[g]);
      }
    }
  }

  // From the gates' gradients to those of the h|h' that the cells read.
  GRIDLSTM_INLINE void pass_back(const Site* sites, Index height, Rows<const Stored> d_gates,
                                 Panels recurrent, Prefetches ahead) const {
    for (Index first = 0; first < units.vectors; first += kPanelVectors) {
      const Index vectors = min(kPanelVectors, units.vectors - first);
      alignas(64) float sums[kTileRows * kPanelWidth];
      const Rows<float> d_h{sums, kPanelWidth};
      multiply_tile(height, vectors, d_gates, recurrent.panel(0, first * kLanes), units.gates, {},
                    d_h, ahead.take(words(units.gates)));
      for (Index vector = 0; vector < vectors; ++vector) {
        const UnitVector v(units, first + vector);
        for (Index i = 0; i < height; ++i)
          v.store_to(sites[i], 0, load(d_h.at(i, vector * kLanes)));
      }
    }
  }
};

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
        gates_(arena, p.gates ? 0 : planes, 1, stack_cells * units.gates),
        h_in_(arena, p.gates ? 0 : planes, 1, stack_cells * units.padded),
        c_in_(arena, p.gates ? 0 : planes, 1, stack_cells * units.padded) {}

  void run() const {
    const Crew all{0, threads};
    all.for_each(threads,
                 [&](Index thread, Index) { weights.pack(thread, threads), sums.clear(thread); });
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
      return Saved::in(units, gates_[plane].data, h_in_[plane].data, c_in_[plane].data, false)
          .from(cells_before(slot, patch));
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
  const Matrices<Stored> gates_, h_in_;  // for each plane, if forward saved none
  const Matrices<float> c_in_;
};

}  // namespace gridlstm::GRIDLSTM_ISA::layer
