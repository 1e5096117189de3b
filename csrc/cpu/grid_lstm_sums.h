// Forms the gradients of a sweep that are sums over its cells: those of weight_hh, the bias and the
// projected input. The gate gradients of a few hundred cells wait in a buffer, and are summed while
// they are in cache. So those of the whole grid never exist.
//
// Each sum has one owner and runs in sweep order, so it does not depend on the number of threads.
#pragma once

#include "matmul.h"
#include "wavefront.h"

namespace gridlstm::GRIDLSTM_ISA {

template <typename Cell>
class GradientSums {
 public:
  // Cells of each direction. They repay a pass over the gradient of the weights.
  static Index capacity(const Sweep& p) {
    return min(3 * kBlockDepth, p.samples * p.rows * p.cols);
  }

  static Index workspace_size(const Sweep& p, int threads) {
    return threads * kScratch + p.directions * (gates_size(p) + h_size(p) + notes_size(p));
  }

  GradientSums(const Sweep& p, float* workspace, int threads)
      : p(p),
        H(p.hidden),
        width(2 * Cell::kGates * H),
        threads(threads),
        scratch_(workspace),
        gates_(scratch_ + threads * kScratch),
        h_(gates_ + p.directions * gates_size(p)),
        notes_(h_ + p.directions * h_size(p)),
        cells_{p.samples * p.rows * p.cols, p.samples * p.rows * p.cols} {}

  // For the `count` cells that come before the waiting ones.
  void make_room(Index count) {
    if (cells_.size() + count > capacity(p)) flush();
    cells_.begin -= count;
  }

  // Where the gate gradients of these consecutive cells go.
  Rows<Stored> take(Index direction, const Site* sites, Index count) const {
    const Index first = sites[0].saved - saved(direction);
    for (Index cell = 0; cell < count; ++cell) {
      notes(direction)[first + cell] = {sites[cell].projected, sites[cell].inputs,
                                        sites[cell].outputs};
    }
    return d_gates(direction).from(first, 0);
  }

  void flush() {
    parallel(threads, threads, [&](Index part) {
      if (p.d_weight_hh) transpose_h(part);
      if (p.d_projected || p.d_bias) add_rows(share(width, part, threads, kLineFloats));
    });
    if (p.d_weight_hh) add_products();
    cells_.end = cells_.begin;
  }

 private:
  struct Note {
    Index projected;
    Axes inputs, outputs;
  };

  static constexpr Index kScratch = kBlockWords * kBlockCols;
  static constexpr Index kShortestGap =
      12;  // cells; to multiply fewer zeros is cheaper than to stop

  // In floats. The strides keep rows in different cache sets.
  static Index gates_stride(const Sweep& p) {
    return round_up(words(2 * Cell::kGates * p.hidden), kLineFloats) + kLineFloats;
  }
  static Index h_stride(const Sweep& p) {
    return round_up(words(capacity(p)), kLineFloats) + kLineFloats;
  }
  static Index gates_size(const Sweep& p) { return capacity(p) * gates_stride(p); }
  static Index h_size(const Sweep& p) { return round_up(2 * p.hidden, kLanes) * h_stride(p); }
  static Index notes_size(const Sweep& p) { return capacity(p) * sizeof(Note) / sizeof(float); }

  // The buffers fill from their ends, as the sweep goes backwards. These give the first waiting
  // cell.
  Index first_slot() const { return capacity(p) - cells_.size(); }
  Index saved(Index direction) const {
    return direction * p.samples * p.rows * p.cols + cells_.begin;
  }

  Note* notes(Index direction) const {
    return reinterpret_cast<Note*>(notes_ + direction * notes_size(p)) + first_slot();
  }

  Rows<Stored> d_gates(Index direction) const {
    const Rows<Stored> all{reinterpret_cast<Stored*>(gates_ + direction * gates_size(p)),
                           gates_stride(p) * kPerWord};
    return all.from(first_slot(), 0);
  }

  // (2H, cells), in words.
  Rows<float> h_transposed(Index direction) const {
    return {h_ + direction * h_size(p), h_stride(p)};
  }

  void transpose_h(Index part) const {
    const Range cells = share(cells_.size(), part, threads, kLineFloats * kPerWord);
    for (Index direction = 0; cells.size() > 0 && direction < p.directions; ++direction) {
      pack_rows(h_transposed(direction).from(0, cells.begin / kPerWord),
                {p.h_in + (saved(direction) + cells.begin) * 2 * H, 1, 2 * H}, 2 * H, cells.size());
    }
  }

  // Into the gradients of the projected input and of the bias.
  void add_rows(Range cols) const {
    constexpr Index kMaxCols = 1024, kAhead = 2;
    for (Index direction = 0; direction < p.directions; ++direction) {
      const Note* cells = notes(direction);
      const Rows<Stored> rows = d_gates(direction);
      for (Index col = cols.begin; col < cols.end; col += kMaxCols) {
        const Index count = min(kMaxCols, cols.end - col);
        const auto target = [&](Index cell) {
          return p.d_projected + cells[cell].projected * width + col;
        };
        alignas(64) float total[kMaxCols];
        fill_zeros(total, count);
        for (Index cell = 0; cell < cells_.size(); ++cell) {
          if (p.d_bias) add(total, rows[cell] + col, count);
          if (!p.d_projected) continue;
          const float* later = target(min(cell + kAhead, cells_.size() - 1));
          for (Index i = 0; i < count; i += kLineFloats) __builtin_prefetch(later + i, 1);
          add(target(cell), rows[cell] + col, count);
        }
        if (p.d_bias) add(p.d_bias + direction * width + col, total, count);
      }
    }
  }

  // The threads share out the panels of each direction's and each axis's gates.
  void add_products() const {
    const Index panels = ceil_div(width / 2, kPanelWidth),
                blocks = ceil_div(cells_.size(), kBlockDepth);
    share_out(p.directions * 2 * panels, 1, kBlockCols / kPanelWidth, threads,
              [&](Index thread, Range items) {
                for_runs(items, panels, [&](Index run, Range run_panels) {
                  const Index first = run_panels.begin * kPanelWidth, axis = run % 2;
                  const Index count = min(run_panels.size() * kPanelWidth, width / 2 - first);
                  for (Index block = 0; block < blocks; ++block) {
                    add_product(run / 2, axis, axis * width / 2 + first, count,
                                share(cells_.size(), block, blocks, kPerWord),
                                scratch_ + thread * kScratch);
                  }
                });
              });
  }

  // h^T times some columns of the gate gradients, over the runs of cells where neither is zero.
  void add_product(Index direction, Index axis, Index col, Index count, Range cells,
                   float* scratch) const {
    const PanelsOf<float> panels{scratch, cells.size()};
    const Rows<Stored> rows = d_gates(direction).from(cells.begin, col);
    pack_panels(panels, {rows.data, rows.stride, 1}, cells.size(), count);
    const Rows<float> words = h_transposed(direction);
    const Rows<const Stored> h{reinterpret_cast<const Stored*>(words.data),
                               words.stride * kPerWord};
    const Note* note = notes(direction);
    for (Index half = 0; half < 2; ++half) {
      const auto counts = [&](Index cell) {
        return note[cell].inputs >> half & note[cell].outputs >> axis & 1;
      };
      const Rows<float> sums{p.d_weight_hh + (direction * 2 + half) * H * width + col, width};
      for (Index cell = cells.begin; cell < cells.end; ++cell) {
        if (!counts(cell)) continue;
        Range run{cell / kPerWord * kPerWord, cell + 1};
        for (; cell < min(run.end + kShortestGap, cells.end); ++cell)
          run.end = counts(cell) ? cell + 1 : run.end;
        multiply_block(h.from(half * H, run.begin), panels.from(run.begin - cells.begin, 0), H,
                       run.size(), count, sums, sums);
        --cell;
      }
    }
  }

  const Sweep& p;
  const Index H, width;  // `width` is that of a cell's gates
  const int threads;
  float *const scratch_, *const gates_, *const h_, *const notes_;
  Range cells_;  // those that wait, in sweep order
};

}  // namespace gridlstm::GRIDLSTM_ISA
