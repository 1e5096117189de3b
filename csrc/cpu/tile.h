// The register-blocked product that every kernel is built on.
//
// A *panel* is kPanelWidth columns of the right-hand matrix, stored as one row of words after
// another. A *tile* is the product of up to kTileRows rows of the left-hand matrix with one panel,
// or with its first few vectors.
#pragma once

#include <type_traits>

#include "stored.h"

namespace gridlstm::GRIDLSTM_ISA {

constexpr int kTileRows = 6;
constexpr int kFewestTiles = 3;   // that repay reading a panel from L3
constexpr int kPanelVectors = 4;  // one for each gate of an LSTM
constexpr int kPanelWidth = kPanelVectors * kLanes;
// With 16 registers, a tile takes two passes over half of the panel each.
constexpr int kPassVectors = kRegisters / 8;
constexpr int kLineFloats = 16;  // one cache line

static_assert((kTileRows + 1) * kPassVectors + 1 <= kRegisters,
              "the sums, one row of the panel and one broadcast must fit in registers");

// A matrix whose rows are contiguous.
template <typename T>
struct Rows {
  T* data = nullptr;
  Index stride = 0;

  T* operator[](Index row) const { return data + row * stride; }
  T* at(Index row, Index col) const { return (*this)[row] + col; }
  Rows from(Index row, Index col) const { return data ? Rows{(*this)[row] + col, stride} : *this; }
  operator Rows<const T>() const { return {data, stride}; }
};

// A left-hand matrix whose columns of words are contiguous, `stride` words apart.
struct Columns {
  const Stored* data;
  Index stride;

  const Stored* at(Index row, Index col) const { return data + col * stride + row * kPerWord; }
  Columns from(Index row, Index col) const { return {at(row, col), stride}; }
};

// Fetches the cache lines of `count` elements. They need not exist.
template <typename T>
GRIDLSTM_INLINE void prefetch_run(const T* first, int count) {
  constexpr int kLine = kLineFloats * sizeof(float) / sizeof(T);
  GRIDLSTM_UNROLL
  for (int i = 0; i < count; i += kLine) __builtin_prefetch(first + i);
}

// Cache lines to fetch while a tile is multiplied, one for every other word of its depth, or more
// if it is shallow. Asking for them all at once would fill the queue of misses, and stall the
// product behind them.
struct Prefetches {
  const void* const* lines = nullptr;
  Index count = 0;

  Index size() const { return count; }

  Prefetches take(Index most) {
    const Prefetches some{lines, min(most, count)};
    lines += some.count, count -= some.count;
    return some;
  }
};

#if defined(GRIDLSTM_NEON)
// NEON multiplies by one lane of a register, and has no free broadcast from memory. So a row's next
// four factors come in one load, and the panel passes through a single register: 24 + 6 + 1 of 32.
// Returns how much of the depth it took.
template <int Height>
GRIDLSTM_INLINE Index multiply_by_lanes(Vec (&sums)[Height][kPassVectors], Rows<const float> a,
                                        Rows<const float> panel, Index depth, Prefetches& ahead) {
  static_assert(kPassVectors == kPanelVectors && Height * (kPassVectors + 1) + 1 <= kRegisters);
  Index k = 0;
  for (; k + kLanes <= depth; k += kLanes) {
    GRIDLSTM_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      if (ahead.count > 0 && (i < 2 || 2 * ahead.count > depth - k)) {
        __builtin_prefetch(*ahead.lines++, 0, 2), --ahead.count;
      }
    }
    Vec factors[Height];
    GRIDLSTM_UNROLL
    for (int row = 0; row < Height; ++row) factors[row] = load(a.at(row, k));
    GRIDLSTM_UNROLL
    for (int i = 0; i < kLanes * kPassVectors; ++i) {
      const Vec column = load(panel.at(k + i / kPassVectors, i % kPassVectors * kLanes));
      GRIDLSTM_UNROLL
      for (int row = 0; row < Height; ++row) {
        Vec& sum = sums[row][i % kPassVectors];
        sum = multiply_add(sum, column, splat(factors[row][i / kPassVectors]));
      }
    }
  }
  return k;
}
#endif

// One pass, over `Vectors` vectors of the panel.
template <int Height, int Vectors, typename Left, typename Out>
GRIDLSTM_INLINE void multiply_pass(Left a, Rows<const float> panel, Index depth,
                                   Rows<const float> start, Rows<Out> c, Prefetches& ahead) {
  const Index whole = depth / kPerWord;
  Vec sums[Height][Vectors] = {};
  const auto step = [&](Index k, auto splat_from) __attribute__((always_inline)) {
    Vec columns[Vectors];
    GRIDLSTM_UNROLL
    for (int v = 0; v < Vectors; ++v) columns[v] = load(panel.at(k, v * kLanes));
    GRIDLSTM_UNROLL
    for (int row = 0; row < Height; ++row) {
      const Vec factor = splat_from(a.at(row, k * kPerWord));
      GRIDLSTM_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        sums[row][v] = multiply_add(sums[row][v], factor, columns[v]);
      }
    }
  };
  const auto word = [](const Stored* from) { return splat_word(from); };
  Index k = 0;
#if defined(GRIDLSTM_NEON)
  if constexpr (!std::is_same_v<Left, Columns> && Vectors == kPassVectors)
    k = multiply_by_lanes(sums, a, panel, depth, ahead);
#endif
  for (; ahead.count > 0 && k + 2 <= whole; k += 2, --ahead.count) {
    __builtin_prefetch(*ahead.lines++, 0, 2);
    if (2 * ahead.count > whole - k) __builtin_prefetch(*ahead.lines++, 0, 2), --ahead.count;
    step(k, word);
    step(k + 1, word);
  }
#pragma GCC unroll 2
  for (; k < whole; ++k) step(k, word);
  if (depth % kPerWord) step(k, [](const Stored* from) { return splat_word<1>(from); });
  const auto for_sums = [&](auto visit) __attribute__((always_inline)) {
    GRIDLSTM_UNROLL
    for (int row = 0; row < Height; ++row) {
      GRIDLSTM_UNROLL
      for (int v = 0; v < Vectors; ++v) visit(sums[row][v], row, v * kLanes);
    }
  };
  if (start.data) for_sums([&](Vec& sum, int row, int col) { sum += load(start.at(row, col)); });
  for_sums([&](Vec sum, int row, int col) { store(c.at(row, col), sum); });
}

template <int Height, int Vectors, typename Left, typename Out>
void multiply_rows(const Left& a, const Rows<const float>& panel, Index depth,
                   const Rows<const float>& start, const Rows<Out>& c, const Prefetches& lines) {
  constexpr int kWhole = Vectors / kPassVectors * kPassVectors * kLanes;
  Prefetches ahead = lines;
  for (int col = 0; col < kWhole; col += kPassVectors * kLanes) {
    multiply_pass<Height, kPassVectors>(a, panel.from(0, col), depth, start.from(0, col),
                                        c.from(0, col), ahead);
  }
  if constexpr (Vectors % kPassVectors > 0) {
    multiply_pass<Height, Vectors % kPassVectors>(a, panel.from(0, kWhole), depth,
                                                  start.from(0, kWhole), c.from(0, kWhole), ahead);
  }
}

template <typename Left, typename Out, int... Shape>
GRIDLSTM_INLINE auto tile_function(Index shape, std::integer_sequence<int, Shape...>) {
  static constexpr decltype(&multiply_rows<1, 1, Left, Out>) kByShape[] = {
      multiply_rows<Shape % kTileRows + 1, Shape / kTileRows + 1, Left, Out>...};
  return kByShape[shape];
}

// c (height, vectors * kLanes) = a (height, depth) times the panel, plus `start` if it has data.
template <typename Left, typename Out>
GRIDLSTM_INLINE void multiply_tile(Index height, Index vectors, Left a, Rows<const float> panel,
                                   Index depth, Rows<const float> start, Rows<Out> c,
                                   Prefetches ahead = {}) {
  using A = std::conditional_t<std::is_same_v<Left, Columns>, Columns, Rows<const Stored>>;
  constexpr auto shapes = std::make_integer_sequence<int, kPanelVectors * kTileRows>{};
  tile_function<A, Out>((vectors - 1) * kTileRows + height - 1, shapes)(a, panel, depth, start, c,
                                                                        ahead);
}

}  // namespace gridlstm::GRIDLSTM_ISA
