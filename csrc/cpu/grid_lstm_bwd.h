// Runs the backward sweep of grid_lstm and attention_grid_lstm. Here the gates come first: a tile
// of cells forms the gate gradients of some hidden units and, while they are in L1, multiplies them
// by those units' weights. The sums over all units are the gradients of h and h'. grid_lstm_sums.h
// does the rest of the gradients.
#pragma once

#include "grid_lstm_sums.h"

namespace gridlstm::GRIDLSTM_ISA {

template <typename Cell>
class GridBackward : public SweepPass {
 public:
  using SweepPass::SweepPass;

  // The depth runs over directions, groups, gates and lanes. A group's spare lanes hold zeros.
  static Index packed_size(const Sweep& p) { return panels_size(depth(p), 2 * p.hidden); }

  static Index workspace_size(const Sweep& p, int threads) {
    return SweepPass::workspace_size(p, threads) + GradientSums<Cell>::workspace_size(p, threads);
  }

  static void pack(const Sweep& p, float* packed, int threads) {
    const Index H = p.hidden;
    parallel(Strip<Cell>::total(p), threads, [&](Index strip) {
      const auto [row, count] = Strip<Cell>::at(p, strip);
      const auto to = PanelsOf<float>{packed, depth(p)}.from(strip * kLanes, 0);
      for (Index col = 0; count < kLanes && col < 2 * H; col += kPanelWidth) {
        fill_zeros(to.at(0, col), panels_size(kLanes, kPanelWidth));
      }
      pack_panels(to, {p.weight_hh + row * 2 * H, 2 * H, 1}, min(count, kLanes), 2 * H);
    });
  }

  void run() const {
    GradientSums<Cell> sums(p,
                            resources.workspace + SweepPass::workspace_size(p, resources.threads),
                            resources.threads);
    for (auto k = Diagonal::last(p); k.index >= 0; k = k.neighbour(p, -1)) {
      const Index pieces = ceil_div(k.cells.size(), GradientSums<Cell>::capacity(p));
      for (Index piece = pieces - 1; piece >= 0; --piece) {
        const Range within = share(k.cells.size(), piece, pieces);
        const Range cells{k.cells.begin + within.begin, k.cells.begin + within.end};
        sums.make_room(cells.size());
        share_cells(p, {0, p.directions}, k, cells, resources.threads,
                    [&](Index thread, Index direction, const Site* sites, Index count) {
                      const Rows<Stored> d_gates = sums.take(direction, sites, count);
                      backward_block(direction, sites, count, d_gates, block_of(thread));
                    });
      }
    }
    sums.flush();
  }

 private:
  static constexpr int G = Cell::kGates;

  static Index depth(const Sweep& p) { return Strip<Cell>::total(p) * kLanes; }

  // Some of a block's cells, and as many groups as fill a block of the depth.
  struct Patch {
    Range cells, groups;
  };

  void backward_block(Index direction, const Site* sites, Index count, Rows<Stored> d_gates,
                      Rows<float> d_h) const {
    constexpr int kGroups = kBlockDepth / (G * kLanes);
    const Index groups = Group::total(H);
    const Panels weights{resources.packed, depth(p)};
    const auto patch_at = [&](Index cell, Index group) {
      if (cell == count) cell = 0, group = min(group + kGroups, groups);
      return Patch{{cell, min(cell + kTileRows, count)}, {group, min(group + kGroups, groups)}};
    };
    alignas(64) Stored room[kTileRows * kPackedRowWords * kPerWord];
    const Rows<Stored> packed_rows{room, kPackedRowWords * kPerWord};
    const void* lines[kTileRows * kGroups * (2 * G + 3)];
    Vec d_alpha[kBlockCells];
    for (Index cell = 0; cell < count; ++cell) {
      d_alpha[cell] = Vec{};
      fill_zeros(d_h[cell], d_h.stride);
    }

    for (Patch patch = patch_at(0, 0); patch.groups.size() > 0;) {
      const auto [cells, patch_groups] = patch;
      for (Index cell = cells.begin; cell < cells.end; ++cell) {
        gates(sites[cell], patch_groups, d_gates[cell], packed_rows[cell - cells.begin],
              d_alpha[cell]);
      }
      patch = patch_at(cells.end, patch_groups.begin);

      // Only these axes' gates have a gradient, and only those axes' h needs one.
      const Axes outputs = any_of(sites + cells.begin, cells.size(), &Site::outputs);
      const Range cols =
          units_of(any_of(sites + cells.begin, cells.size(), &Site::inputs), H, kPanelWidth);
      const Range used = units_of(outputs, groups / 2, 1);
      const Index first = max(patch_groups.begin, used.begin),
                  last = min(patch_groups.end, used.end);
      if (first >= last) continue;
      const Rows<float> sums = d_h.from(cells.begin, cols.begin);
      multiply_block(packed_rows.from(0, (first - patch_groups.begin) * G * kLanes),
                     weights.from((direction * groups + first) * G * kLanes, cols.begin),
                     cells.size(), (last - first) * G * kLanes, cols.size(), sums, sums,
                     Prefetches{lines, list_lines(sites, d_gates, patch, lines) - lines});
    }
    for (Index cell = 0; cell < count; ++cell) {
      for (int axis = 0; axis < 2; ++axis) copy(sites[cell].states[axis], d_h[cell] + axis * H, H);
      if constexpr (Cell::kReadsAlpha) p.d_alpha[sites[cell].cell] = sum_lanes(d_alpha[cell]);
    }
  }

  // What a patch's gates will read and write. Its runs are too short for the hardware to follow.
  GRIDLSTM_INLINE const void** list_lines(const Site* sites, Rows<Stored> d_gates, Patch patch,
                                          const void** lines) const {
    const Index H = this->H;
    for (Index cell = patch.cells.begin; cell < patch.cells.end; ++cell) {
      for (Index group = patch.groups.begin; group < patch.groups.end; ++group) {
        const Group g = Group::at(group, H);
        if (!g.starts_line()) continue;
        const Index saved = sites[cell].saved * 2, out = sites[cell].out * 2 + g.axis;
        *lines++ = p.c_in + (saved + g.axis) * H + g.unit;
        GRIDLSTM_UNROLL
        for (int i = 0; i < G; ++i) {
          *lines++ = p.gates + saved * G * H + g.saved_gates(G, H) + i * kLineFloats * kPerWord;
          *lines++ = d_gates[cell] + (g.axis * G + i) * H + g.unit;
        }
        for (int i = 0; p.d_out && i < 2; ++i) *lines++ = p.d_out + (out * 2 + i) * H + g.unit;
      }
    }
    return lines;
  }

  // Writes a cell's gate gradients to `d_gates`, and to `packed` in the order of the packed
  // weights.
  GRIDLSTM_INLINE void gates(const Site& original, Range groups, Stored* d_gates, Stored* packed,
                             Vec& d_alpha) const {
    // Copies, since the compiler must assume that any store changes the originals.
    const Index H = this->H;
    const Site site = original;
    const Stored* saved = p.gates + site.saved * 2 * G * H;
    const Stored* d_out = p.d_out ? p.d_out + site.out * 4 * H : nullptr;
    const float* c_in = p.c_in + site.saved * 2 * H;
    CellGradients d;
    d.alpha = d_alpha;
    const auto run_gates = [&](Group g) __attribute__((always_inline)) {
      const auto [axis, unit, n] = g;
      float* states = site.states[axis] + unit;
      Vec gates[G] = {};
      d.c = Vec{};
      if (site.live) {
        d.h = load(states, n), d.c = load(states + H, n);
        if (d_out) {
          const Stored* d_state = d_out + axis * 2 * H + unit;
          d.h += load(d_state, n), d.c += load(d_state + H, n);
        }
        restore_gates<Cell>(gates, saved + g.saved_gates(G, H), n, n);
        Cell::backward(gates, load(c_in + axis * H + unit, n), site.alpha, d);
      }
      GRIDLSTM_UNROLL
      for (int i = 0; i < G; ++i) {
        store(d_gates + (axis * G + i) * H + unit, gates[i], n);
        store(packed + i * kLanes, gates[i]);
      }
      store(states + H, d.c, n);
    };
    for (Index group = groups.begin; group < groups.end; ++group, packed += G * kLanes) {
      const Group g = Group::at(group, H);
      g.count == kLanes ? run_gates({g.axis, g.unit, kLanes}) : run_gates(g);
    }
    d_alpha = d.alpha;
  }
};

}  // namespace gridlstm::GRIDLSTM_ISA
