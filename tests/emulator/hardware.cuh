// Stands in for csrc/cuda/hardware.cuh, which documents these functions.
#pragma once

#include <cmath>
#include <cstring>

#include "fragments.h"
#include "geometry.h"
#include "machine.h"

#define GRIDLSTM_DEVICE inline
#define GRIDLSTM_UNROLL
#define GRIDLSTM_UNROLL_BY(times)
#define GRIDLSTM_ROLLED
#define GRIDLSTM_KERNEL(warps, blocks)
#define GRIDLSTM_ARGUMENT(Type) const Type&  // so that every kernel takes one address

namespace gridlstm::cuda {

using emulator::block_index, emulator::thread_index, emulator::Word;
using emulator::commit_copies, emulator::copy_async, emulator::poll;
using emulator::sync_block, emulator::sync_warpgroup;

inline Word unhoisted(Word value) { return value; }
inline Word shared_base() { return emulator::kSharedBase; }
inline void sync_warp() { emulator::with_warp(nullptr, nullptr); }

inline void signal(unsigned* counter) {
  emulator::check_global(counter, 4, 4);
  ++*counter;
}

inline void fail(const char* message) { emulator::fault(message); }

inline Word load_byte(const std::uint8_t* from, bool wanted, Word otherwise) {
  if (!wanted) return otherwise;
  emulator::check_global(from, 1, 1);
  return *from;
}

template <bool Cached = false, int N>
void load_global(Word (&to)[N], const void* from, bool wanted) {
  std::memset(to, 0, sizeof to);
  if (!wanted) return;
  emulator::check_global(from, sizeof to, sizeof to);
  std::memcpy(to, from, sizeof to);
}

template <int N>
void store_global(void* to, const Word (&from)[N]) {
  emulator::check_global(to, sizeof from, sizeof from);
  std::memcpy(to, from, sizeof from);
}

template <int Pending>
void await_copies() {
  emulator::await_copies(Pending);
}

template <int N>
void load_shared(float (&to)[N], Word from) {
  std::memcpy(to, emulator::shared_memory(from, sizeof to), sizeof to);
}

template <int N>
void store_shared(Word to, const float (&from)[N]) {
  std::memcpy(emulator::shared_memory(to, sizeof from), from, sizeof from);
}

template <int N>
void load_shared_if(bool takes_part, float (&to)[N], Word from) {
  takes_part ? load_shared(to, from) : emulator::skip_shared_access(sizeof to);
}

template <int N>
void store_shared_if(bool takes_part, Word to, const float (&from)[N]) {
  takes_part ? store_shared(to, from) : emulator::skip_shared_access(sizeof from);
}

inline void copy_async_if(bool takes_part, Word to, const void* from, bool wanted) {
  takes_part ? copy_async(to, from, wanted) : emulator::skip_shared_access(16);
}

inline float as_float(Word bits) {
  float value;
  std::memcpy(&value, &bits, 4);
  return value;
}

inline Word as_word(float value) {
  Word bits;
  std::memcpy(&bits, &value, 4);
  return bits;
}

inline float flushed(float x) { return std::fabs(x) < 0x1p-126f ? std::copysign(0.0f, x) : x; }
inline float fast_exp2(float x) { return flushed(std::exp2(x)); }
inline float fast_reciprocal(float x) { return flushed(1.0f / flushed(x)); }

constexpr Word kTf32Bits = 0xffffe000;

inline Word round_to_tf32(Word bits) {
  return std::isnan(as_float(bits)) ? 0x7fffffff : (bits + 0x1000) & kTf32Bits;
}

// Scaling by 2^112 moves a float16's exponent to float32's bias, subnormals included.
template <Precision P>
float widen(Word half) {
  if (P == Precision::kBfloat16) return as_float(half << 16);
  const Word magnitude = (half & 0x7fff) << 13, sign = (half & 0x8000) << 16;
  if ((half & 0x7c00) == 0x7c00) return as_float(sign | 0x7f800000 | magnitude);
  return as_float(sign | magnitude) * 0x1p112f;
}

// To nearest, and ties to even.
template <Precision P>
Word narrow(float value) {
  if (std::isnan(value)) return 0x7fff;
  const Word bits = as_word(value), sign = bits >> 16 & 0x8000;
  if (P == Precision::kBfloat16) return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  const float size = std::fabs(value);
  if (size >= 65520.0f) return sign | 0x7c00;
  if (size < 0x1p-14f) return sign | static_cast<Word>(std::nearbyint(size * 0x1p24f));
  const Word scaled = as_word(size * 0x1p-112f);
  return sign | (scaled + 0xfff + (scaled >> 13 & 1)) >> 13;
}

template <Precision P>
Word pack_pair(float low, float high) {
  return narrow<P>(low) | narrow<P>(high) << 16;
}

template <Precision P>
void unpack_pair(Word bits, float& low, float& high) {
  low = widen<P>(bits & 0xffff), high = widen<P>(bits >> 16);
}

template <bool Transposed = false>
void load_matrices(Word (&to)[4], Word row) {
  struct Lane {
    std::uint16_t row[8];
    Word* to;
  } mine{{}, to};
  // Read before the lanes meet: unlike __syncwarp, ldmatrix does not order other lanes' writes.
  std::memcpy(mine.row, emulator::shared_memory(row, sizeof mine.row), sizeof mine.row);
  emulator::with_warp(
      [](void* const(&lanes)[32]) {
        for (int lane = 0; lane < 32; ++lane) {
          std::uint16_t values[8];
          for (int value = 0; value < 8; ++value) {
            const emulator::Element from = emulator::loaded_element(lane, value, Transposed);
            values[value] = static_cast<Lane*>(lanes[from.row])->row[from.col];
          }
          std::memcpy(static_cast<Lane*>(lanes[lane])->to, values, sizeof values);
        }
      },
      &mine);
}

inline void load_transposed_matrices(Word (&to)[4], Word row) { load_matrices<true>(to, row); }

template <Precision P>
void mma(float& c0, float& c1, float& c2, float& c3, const Word (&a)[4], Word b0, Word b1) {
  static constexpr int kPerWord = 4 / element_bytes(P), kDepth = 8 * kPerWord;
  struct Lane {
    const Word* a;
    Word b[2];
    float* c[4];
  } mine{a, {b0, b1}, {&c0, &c1, &c2, &c3}};
  emulator::with_warp(
      [](void* const(&lanes)[32]) {
        const auto value_of = [](const Word* words, int value) {
          if (P == Precision::kTf32) return as_float(words[value] & kTf32Bits);
          return widen<P>(words[value / 2] >> value % 2 * 16 & 0xffff);
        };
        float A[16][kDepth], B[kDepth][8], C[16][8] = {};
        for (int lane = 0; lane < 32; ++lane) {
          const Lane& given = *static_cast<Lane*>(lanes[lane]);
          for (int value = 0; value < 4 * kPerWord; ++value) {
            const emulator::Element at = emulator::a_element(lane, value, kPerWord);
            A[at.row][at.col] = value_of(given.a, value);
          }
          for (int value = 0; value < 2 * kPerWord; ++value) {
            const emulator::Element at = emulator::b_element(lane, value, kPerWord);
            B[at.row][at.col] = value_of(given.b, value);
          }
        }
        for (int m = 0; m < 16; ++m) {
          for (int k = 0; k < kDepth; ++k) {
            for (int n = 0; n < 8; ++n) C[m][n] += A[m][k] * B[k][n];
          }
        }
        for (int lane = 0; lane < 32; ++lane) {
          for (int value = 0; value < 4; ++value) {
            const emulator::Element at = emulator::c_element(lane, value);
            *static_cast<Lane*>(lanes[lane])->c[value] += C[at.row][at.col];
          }
        }
      },
      &mine);
}

template <typename T>
T shuffle(T value, int lane) {
  struct Lane {
    T given, taken;
    int from;
  } mine{value, {}, lane};
  emulator::with_warp(
      [](void* const(&lanes)[32]) {
        for (void* data : lanes) {
          Lane& own = *static_cast<Lane*>(data);
          own.taken = static_cast<Lane*>(lanes[own.from % 32])->given;
        }
      },
      &mine);
  return mine.taken;
}

inline float shuffle_xor(float value, int mask) {
  return shuffle(value, thread_index() % 32 ^ mask);
}

}  // namespace gridlstm::cuda
