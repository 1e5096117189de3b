// Runs the forward sweep of grid_lstm and attention_grid_lstm. The weights are interleaved so that
// a tile holds every gate of its hidden units, and the gates run on each tile as soon as its
// product is done.
#pragma once

#include "packing.h"
#include "wavefront.h"

namespace gridlstm::GRIDLSTM_ISA {

template <typename Cell>
class GridForward : public SweepPass {
 public:
  using SweepPass::SweepPass;

  static Index packed_size(const Sweep& p) { return panels_size(2 * p.hidden, columns(p)); }

  static void pack(const Sweep& p, float* packed, int threads) {
    const Index H = p.hidden;
    parallel(Strip<Cell>::total(p), threads, [&](Index strip) {
      const auto [row, count] = Strip<Cell>::at(p, strip);
      float* panel = PanelsOf<float>{packed, 2 * H}.at(0, strip / kPanelVectors * kPanelWidth);
      pack_strip(panel + strip % kPanelVectors * kLanes, {p.weight_hh + row * 2 * H, 1, 2 * H},
                 2 * H, count);
    });
  }

  void run() const {
    const bool sums_directions = p.out && !p.stacked;
    const Index together = sums_directions ? 1 : p.directions;
    for (Index first = 0; first < p.directions; first += together) {
      for (auto k = Diagonal::first(p); k.index < Diagonal::count(p); k = k.neighbour(p, 1)) {
        share_cells(p, {first, first + together}, k, k.cells, resources.threads,
                    [&](Index thread, Index direction, const Site* sites, Index count) {
                      const Rows<float> block = block_of(thread);
                      const Rows<Stored> h{reinterpret_cast<Stored*>(block.data),
                                           block.stride * kPerWord};
                      forward_block(direction, sites, count, h);
                    });
      }
    }
  }

 private:
  static constexpr int G = Cell::kGates, kGroupsPerPanel = kPanelVectors / G;
  static_assert(kPanelVectors % G == 0 && 2 % kGroupsPerPanel == 0,
                "the gates of both axes must fill whole panels");

  // Of all directions' weights, which are packed side by side.
  static Index columns(const Sweep& p) { return Strip<Cell>::total(p) * kLanes; }

  struct State {
    Vec h, c;
  };

  // A cell's data on the horizontal axis. What the sweep does not write is null.
  struct Addresses {
    const Stored* projected;
    Stored *gates, *out, *h_in;
    float* c_in;
  };

  void forward_block(Index direction, const Site* sites, Index count, Rows<Stored> h) const {
    Addresses addresses[kBlockCells];
    for (Index cell = 0; cell < count; ++cell) {
      const Site& site = sites[cell];
      addresses[cell] = {p.projected + site.projected * 2 * G * H,
                         p.gates ? p.gates + site.saved * 2 * G * H : nullptr,
                         p.out ? p.out + site.out * 4 * H : nullptr,
                         p.gates ? p.h_in + site.saved * 2 * H : nullptr,
                         p.gates ? p.c_in + site.saved * 2 * H : nullptr};
      // The gates overwrite `states` one panel at a time, so the product reads a copy.
      for (int axis = 0; axis < 2; ++axis) copy(h[cell] + axis * H, site.states[axis], H);
    }
    struct {
      Axes inputs, outputs;
    } tiles[kBlockCells / kTileRows];
    for (Index first = 0; first < count; first += kTileRows) {
      const Index rows = min(kTileRows, count - first);
      tiles[first / kTileRows] = {any_of(sites + first, rows, &Site::inputs),
                                  any_of(sites + first, rows, &Site::outputs)};
    }
    const Index groups = Group::total(H);
    for (Index group = 0; group < groups; group += kGroupsPerPanel) {
      const Panels panel =
          Panels{resources.packed, 2 * H}.from(0, (direction * groups + group) * G * kLanes);
      const Axes axes =
          1 << Group::at(group, H).axis | 1 << Group::at(group + kGroupsPerPanel - 1, H).axis;
      for (Index first = 0; first < count; first += kTileRows) {
        const Index rows = min(kTileRows, count - first);
        const void *lines[kTileRows * kGroupsPerPanel * (2 * G + 4)], **end = lines;
        for (int slot = 0; slot < kGroupsPerPanel; ++slot) {
          end = list_lines(addresses + first, rows, Group::at(group + slot, H), end);
        }
        alignas(64) float sums[kTileRows * kPanelWidth];
        const Rows<float> tile{sums, kPanelWidth};
        const auto [inputs, outputs] = tiles[first / kTileRows];
        const Range depth = units_of(outputs & axes ? inputs : 0, H, kPerWord);
        multiply_tile(rows, kPanelVectors, h.from(first, depth.begin), panel.panel(depth.begin, 0),
                      depth.size(), {}, tile, {lines, end - lines});
        for (int slot = 0; slot < kGroupsPerPanel; ++slot) {
          const Group g = Group::at(group + slot, H);
          const auto run_gates = [&](Index lanes) __attribute__((always_inline)) {
            gates(direction, sites + first, addresses + first, rows, {g.axis, g.unit, lanes},
                  tile.from(0, slot * G * kLanes));
          };
          g.count >= kLanes ? run_gates(kLanes) : run_gates(g.count);
        }
      }
    }
  }

  // A tile's inputs and outputs are single cache lines far apart, which the hardware cannot
  // predict. Listed here, they are fetched while the product runs.
  GRIDLSTM_INLINE const void** list_lines(const Addresses* cells, Index rows, Group g,
                                          const void** lines) const {
    const Index H = this->H, column = g.axis * G * H + g.unit;
    for (Index row = 0; row < rows; ++row) {
      const Addresses cell = cells[row];
      for (Index offset = 0; cell.gates && offset < G * kLanes; offset += kLineFloats * kPerWord) {
        *lines++ = cell.gates + g.saved_gates(G, H) + offset;
      }
      if (!g.starts_line()) continue;
      for (int i = 0; i < G; ++i) *lines++ = cell.projected + column + i * H;
      for (int i = 0; cell.out && i < 2; ++i) *lines++ = cell.out + (g.axis * 2 + i) * H + g.unit;
      if (!cell.gates) continue;
      *lines++ = cell.c_in + g.axis * H + g.unit;
      *lines++ = cell.h_in + g.axis * H + g.unit;
    }
    return lines;
  }

  // c for all rows, and then h. In one loop, each row's two activations would wait for each other.
  GRIDLSTM_INLINE void gates(Index direction, const Site* sites, const Addresses* cells, Index rows,
                             Group g, Rows<float> sums) const {
    // Copies, since the compiler must assume that any store changes the members.
    const Index H = this->H, n = g.count, column = g.axis * G * H + g.unit;
    const bool adds = !p.stacked && direction > 0;
    Vec bias[G] = {}, c[kTileRows], o[kTileRows];
    for (int i = 0; p.bias && i < G; ++i) {
      bias[i] = load(p.bias + direction * 2 * G * H + column + i * H, n);
    }
    for (Index row = 0; row < rows; ++row) {
      const Addresses cell = cells[row];
      Vec gates[G];
      GRIDLSTM_UNROLL
      for (int i = 0; i < G; ++i) {
        gates[i] =
            load(sums[row] + i * kLanes) + load(cell.projected + column + i * H, n) + bias[i];
      }
      const float* states = sites[row].states[g.axis] + g.unit;
      const Vec c_in = load(states + H, n);
      c[row] = Cell::forward(gates, c_in, sites[row].alpha), o[row] = gates[Cell::kOutputGate];
      if (!cell.gates) continue;
      save_gates<Cell>(cell.gates + g.saved_gates(G, H), n, gates, n);
      store(cell.c_in + g.axis * H + g.unit, c_in, n);
      store(cell.h_in + g.axis * H + g.unit, load(states, n), n);
    }
    for (Index row = 0; row < rows; ++row) {
      State state = sites[row].live ? State{gated_output(o[row], c[row]), c[row]} : State{};
      float* states = sites[row].states[g.axis] + g.unit;
      store(states, state.h, n);
      store(states + H, state.c, n);
      if (!cells[row].out) continue;
      Stored* out = cells[row].out + g.axis * 2 * H + g.unit;
      if (adds) state = {load(out, n) + state.h, load(out + H, n) + state.c};
      store(out, state.h, n);
      store(out + H, state.c, n);
    }
  }
};

}  // namespace gridlstm::GRIDLSTM_ISA
