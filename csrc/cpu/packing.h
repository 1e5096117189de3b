// Lays matrices out as tile.h reads them.
#pragma once

#include "threads.h"
#include "tile.h"

namespace gridlstm::GRIDLSTM_ISA {

template <typename T>
struct Strided {
  T* data;
  Index row_stride, col_stride;

  Strided from(Index row, Index col) const {
    return {data + row * row_stride + col * col_stride, row_stride, col_stride};
  }
  Strided transposed() const { return {data, col_stride, row_stride}; }
};

// A matrix as consecutive panels, of which the last is padded with zeros.
template <typename Word>
struct PanelsOf {
  Word* data;
  Index depth;  // of the whole matrix

  // Where row k of the panel that starts at `col` lies. k must start a word.
  Word* at(Index k, Index col) const {
    return data + col * words(depth) + k / kPerWord * kPanelWidth;
  }
  PanelsOf from(Index k, Index col) const { return {at(k, col), depth}; }
  Rows<const float> panel(Index k, Index col) const { return {at(k, col), kPanelWidth}; }
  operator PanelsOf<const Word>() const { return {data, depth}; }
};

using Panels = PanelsOf<const float>;

constexpr Index kSquareDepth = kLanes * kPerWord;  // of a square of words

constexpr Index panels_size(Index depth, Index cols) {
  return words(depth) * round_up(cols, kPanelWidth);
}

// The words that start in row k of `from` (depth, cols), for one vector's width. The rest is zero.
GRIDLSTM_INLINE Vec row_of_words(Strided<const Stored> from, Index k, Index depth, Index cols) {
  return words_at(k, [&](Index row) __attribute__((always_inline)) {
    if (row >= depth) return Vec{};
    if (from.col_stride == 1) return load(from.from(row, 0).data, cols);
    float lanes[kLanes] = {};
    for (Index i = 0; i < min(cols, kLanes); ++i) lanes[i] = widen(*from.from(row, i).data);
    return load(lanes);
  });
}

// Fills one vector's width of a panel from `from` (depth, cols).
inline void pack_strip(float* to, Strided<const Stored> from, Index depth, Index cols) {
  Index k = 0;
  for (; from.row_stride == 1 && k + kSquareDepth <= depth; k += kSquareDepth) {
    Vec square[kLanes];
    GRIDLSTM_UNROLL
    for (int i = 0; i < kLanes; ++i)
      square[i] = i < cols ? load_words(from.from(k, i).data) : Vec{};
    transpose(square);
    GRIDLSTM_UNROLL
    for (int i = 0; i < kLanes; ++i) store(to + (k / kPerWord + i) * kPanelWidth, square[i]);
  }
  for (; k < depth; k += kPerWord) {
    store(to + k / kPerWord * kPanelWidth, row_of_words(from, k, depth, cols));
  }
}

inline void pack_panels(PanelsOf<float> to, Strided<const Stored> b, Index depth, Index cols) {
  // A row-major source is read a few rows at a time, so that it streams from memory in order.
  const Index step = b.col_stride == 1 ? 8 : depth;
  for (Index k = 0; k < depth; k += step) {
    for (Index col = 0; col < round_up(cols, kPanelWidth); col += kLanes) {
      const Index within = col % kPanelWidth;
      pack_strip(to.at(k, col - within) + within, b.from(k, min(col, cols - 1)),
                 min(step, depth - k), max(cols - col, 0));
    }
  }
}

// All of b (depth, cols), on several threads.
inline void pack_matrix(float* to, Strided<const Stored> b, Index depth, Index cols, int threads) {
  parallel(threads, threads, [&](Index part) {
    const Range ks = share(depth, part, threads, kSquareDepth);
    if (ks.size() == 0) return;
    pack_panels(PanelsOf<float>{to, depth}.from(ks.begin, 0), b.from(ks.begin, 0), ks.size(), cols);
  });
}

// to (cols, rows) = the transpose of from (rows, cols). It touches nothing outside them.
template <typename To, typename From>
void copy_transposed(Rows<To> to, Rows<From> from, Index rows, Index cols) {
  const auto copy_square = [&](Index row, Index col, Index height,
                               Index width) __attribute__((always_inline)) {
    Vec square[kLanes];
    GRIDLSTM_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      square[i] = i < height ? load(from.at(row + i, col), width) : Vec{};
    }
    transpose(square);
    GRIDLSTM_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      if (i < width) store(to.at(col + i, row), square[i], height);
    }
  };
  for (Index col = 0; col < cols; col += kLanes) {
    for (Index row = 0; row < rows; row += kLanes) {
      const bool is_whole = rows - row >= kLanes && cols - col >= kLanes;
      is_whole ? copy_square(row, col, kLanes, kLanes)
               : copy_square(row, col, rows - row, cols - col);
    }
  }
}

// Makes the rows of a (height, depth) contiguous. `to` has room for whole vectors and squares.
inline void pack_rows(Rows<float> to, Strided<const Stored> a, Index height, Index depth) {
  for (Index word = 0; word < words(depth); word += kLanes) {
    for (Index row = 0; row < height; row += kLanes) {
      const Strided<const Stored> from = a.from(row, word * kPerWord).transposed();
      const Index steps = depth - word * kPerWord, cols = height - row;
      Vec square[kLanes];
      if (from.col_stride == 1 && steps >= kSquareDepth && cols >= kLanes) {
        GRIDLSTM_UNROLL
        for (int i = 0; i < kLanes; ++i) {
          square[i] = words_at(i * kPerWord, [&](Index k) { return load(from.from(k, 0).data); });
        }
      } else {
        for (int i = 0; i < kLanes; ++i) square[i] = row_of_words(from, i * kPerWord, steps, cols);
      }
      transpose(square);
      GRIDLSTM_UNROLL
      for (int i = 0; i < kLanes; ++i) store(to[row + i] + word, square[i]);
    }
  }
}

}  // namespace gridlstm::GRIDLSTM_ISA
