// Runs grid_lstm_2d forward.
#pragma once

#include "grid_lstm_2d_pass.h"

namespace gridlstm::GRIDLSTM_ISA::layer {

class PatchForward : public PatchWalk {
 public:
  using PatchWalk::PatchWalk;

  // Leaves each cell's h|h' in `features`, and what backward needs in `saved`, if they have data.
  // `h_in` is room for a row of h|h' for each cell of a block.
  void run(const Weights& weights, Rows<const float> projected, Rows<Stored> features, Saved saved,
           float* leaving, Rows<Stored> h_in) const {
    const Panels recurrent = weights.recurrent[direction].forward.panels;
    const Rows<const float> biases{weights.bias[direction], 0};
    features = features.from(0, direction * units.count);
    Index done = 0;
    walk<1>(p.states, leaving, [&](const Site* sites, Index count) __attribute__((noinline)) {
      // The gates overwrite the lines one vector at a time, so the product reads a copy.
      for (Index vector = 0; vector < units.vectors; ++vector) {
        const UnitVector v(units, vector);
        for (Index i = 0; i < count; ++i) store(h_in.at(i, v.unit), v.load_from(sites[i], 0));
      }
      if (saved.gates.data) save_inputs(sites, count, saved.from(done));
      for (Index vector = 0; vector < units.vectors; ++vector) {
        const Index col = vector * kPanelWidth;
        const Rows<const float> bias = biases.from(0, col);
        alignas(64) float sums[kMostSites * kPanelWidth];
        for_tiles(count, [&](Index first, Index height) {
          for (Index i = first; i < first + height; ++i) {  // they arrive during the product
            prefetch_run(projected.at(sites[i].row, col), kPanelWidth);
            if (features.data) prefetch_run(features.at(sites[i].row, vector * kLanes), kLanes);
          }
          multiply_tile(height, kPanelVectors, h_in.from(first, 0), recurrent.panel(0, col),
                        units.count, bias, Rows<float>{sums, kPanelWidth}.from(first, 0));
        });
        run_gates(sites, count, {units, vector}, sums, projected.from(0, col), features,
                  saved.from(done));
      }
      done += count;
    });
    if (saved.streams) finish_streams();
  }

 private:
  GRIDLSTM_INLINE void save_inputs(const Site* sites, Index count, Saved saved) const {
    const Units units = this->units;
    for (Index i = 0; i < count; ++i) {
      for (Index vector = 0; vector < units.vectors; ++vector) {
        const UnitVector v(units, vector);
        saved.put(saved.h_in.at(i, v.unit), v.load_from(sites[i], 0));
        saved.put(saved.c_in.at(i, v.unit), v.load_from(sites[i], units.padded));
      }
    }
  }

  // c for all rows, and then h. In one loop, each row's two activations would wait for each other.
  GRIDLSTM_INLINE void run_gates(const Site* sites, Index height, UnitVector v, const float* sums,
                                 Rows<const float> projected, Rows<Stored> features,
                                 Saved saved) const {
    const Index c_part = units.padded;
    Vec c[kMostSites], o[kMostSites];
    for (Index i = 0; i < height; ++i) {
      const Site& site = sites[i];
      const float* inputs = projected[site.row];
      Vec gates[kGates];
      GRIDLSTM_UNROLL
      for (int g = 0; g < kGates; ++g) {
        gates[g] = load(sums + i * kPanelWidth + g * kLanes) + load(inputs + g * kLanes);
      }
      const Vec c_in = v.load_from(site, c_part);
      c[i] = LstmCell::forward(gates, c_in, 0.0f), o[i] = gates[LstmCell::kOutputGate];
      v.store_to(site, c_part, c[i]);
      if (!saved.gates.data) continue;
      GRIDLSTM_UNROLL
      for (int g = 0; g < kGates; ++g) {
        const Vec encoded = encode_gate(gates[g], LstmCell::is_tanh(g));
        saved.put(saved.gates.at(i, kGates * v.unit + g * kLanes), encoded);
      }
    }
    for (Index i = 0; i < height; ++i) {
      const Vec h = gated_output(o[i], c[i]);
      v.store_to(sites[i], 0, h);
      if (features.data) store(features.at(sites[i].row, v.unit), h, v.count);
    }
  }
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

}  // namespace gridlstm::GRIDLSTM_ISA::layer
