// Defines the *quad* that an epilogue computes with: four consecutive hidden units in one lane,
// which is one 8-byte or 16-byte access. Four neighbouring lanes then cover whole 32-byte sectors.
#pragma once

#include "hardware.cuh"

namespace gridlstm::cuda {

using Quad = float[kQuadUnits];

// A quad, or a pair, as it lies in memory. A warp waits for a load only when it unpacks the result.
template <Precision P, int Units = kQuadUnits>
struct Packed {
  static constexpr int kWords = Units * element_bytes(P) / 4;
  Word words[kWords];

  GRIDLSTM_DEVICE void unpack(float (&to)[Units]) const {
    GRIDLSTM_UNROLL
    for (int i = 0; i < kWords; ++i) {
      if constexpr (kWords == Units) {
        to[i] = as_float(words[i]);
      } else {
        unpack_pair<P>(words[i], to[2 * i], to[2 * i + 1]);
      }
    }
  }

  GRIDLSTM_DEVICE void add_to(float (&to)[Units]) const {
    float values[Units];
    unpack(values);
    GRIDLSTM_UNROLL
    for (int u = 0; u < Units; ++u) to[u] += values[u];
  }
};

using PackedFloats = Packed<Precision::kFloat32>;

// A buffer whose elements have precision P. Offsets count elements.
template <Precision P, bool Cached = false>
struct Buffer {
  const void* base;

  GRIDLSTM_DEVICE explicit operator bool() const { return base != nullptr; }

  // In integers, since an unwanted load may have no buffer behind it.
  GRIDLSTM_DEVICE void* at(Index offset) const {
    return reinterpret_cast<void*>(reinterpret_cast<Index>(base) + offset * element_bytes(P));
  }

  // Zeros unless `wanted`.
  template <int Units = kQuadUnits>
  GRIDLSTM_DEVICE Packed<P, Units> packed(Index offset, bool wanted) const {
    Packed<P, Units> loaded;
    load_global<Cached>(loaded.words, at(offset), wanted);
    return loaded;
  }

  template <int Units>
  GRIDLSTM_DEVICE void load(float (&to)[Units], Index offset, bool wanted) const {
    packed<Units>(offset, wanted).unpack(to);
  }

  GRIDLSTM_DEVICE void add(Quad& to, Index offset, bool wanted) const {
    packed(offset, wanted).add_to(to);
  }

  GRIDLSTM_DEVICE void store(Index offset, const Packed<P>& from) const {
    store_global(at(offset), from.words);
  }

  template <int Units>
  GRIDLSTM_DEVICE void store(Index offset, const float (&from)[Units]) const {
    constexpr int kWords = Packed<P, Units>::kWords;
    Word words[kWords];
    GRIDLSTM_UNROLL
    for (int i = 0; i < kWords; ++i) {
      if constexpr (kWords == Units) {
        words[i] = as_word(from[i]);
      } else {
        words[i] = pack_pair<P>(from[2 * i], from[2 * i + 1]);
      }
    }
    store_global(at(offset), words);
  }

  // Zero unless `wanted`.
  GRIDLSTM_DEVICE float load_one(Index offset, bool wanted) const {
    static_assert(element_bytes(P) == 4, "only floats are accessed singly");
    Word word[1];
    load_global<Cached>(word, at(offset), wanted);
    return as_float(word[0]);
  }

  GRIDLSTM_DEVICE void store_one(Index offset, float value) const {
    static_assert(element_bytes(P) == 4, "only floats are accessed singly");
    const Word word[1] = {as_word(value)};
    store_global(at(offset), word);
  }
};

using Floats = Buffer<Precision::kFloat32>;

constexpr float kLog2OfE = 1.44269504f;

GRIDLSTM_DEVICE float fast_exp(float x) { return fast_exp2(x * kLog2OfE); }

GRIDLSTM_DEVICE float sigmoid(float x) { return fast_reciprocal(1.0f + fast_exp2(x * -kLog2OfE)); }

// Near zero, where attention keeps the cell state, the closed form cancels to few digits.
GRIDLSTM_DEVICE float tanh(float x) {
  const float square = x * x;
  const float terms = fmaf(square, fmaf(square, -17.0f / 315, 2.0f / 15), -1.0f / 3);
  const float series = fmaf(x * square, terms, x);
  const float closed = fmaf(2.0f, fast_reciprocal(1.0f + fast_exp2(x * (-2 * kLog2OfE))), -1.0f);
  return square < 0.04f ? series : closed;
}

}  // namespace gridlstm::cuda
