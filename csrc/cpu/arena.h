// Divides a pass's workspace into arrays that all threads share, and arrays of each thread's own.
//
// A thread's arrays lie together, far from the next thread's. A processor that follows a strided
// walk fetches well past its end, and would take lines away from a neighbour. On two Zen 5 cores
// that share no cache, that made the vision layer a quarter slower.
#pragma once

#include "tile.h"

namespace gridlstm::GRIDLSTM_ISA {

// The length of a row in the workspace. The extra line keeps rows in different cache sets.
template <typename T>
constexpr Index row_stride(Index count) {
  constexpr Index kLine = kLineFloats * sizeof(float) / sizeof(T);
  return round_up(count, kLine) + kLine;
}

// Every array is aligned to a cache line. Without memory, the arena only measures.
class Arena {
 public:
  // Threads that mostly work in the same arrays gain nothing by `gaps`.
  Arena(float* memory, bool gaps)
      : start_(reinterpret_cast<std::uintptr_t>(memory)), widest_gap_(gaps ? 2 << 20 : 0) {}
  Arena(const Arena&) = delete;

  // A shared matrix.
  template <typename T>
  Rows<T> take(Index rows, Index cols) {
    const Rows<T> taken{reinterpret_cast<T*>(start_ + shared_bytes_), row_stride<T>(cols)};
    shared_bytes_ += rows * taken.stride * sizeof(T);
    return taken;
  }

  template <typename T>
  T* take(Index length) {
    return take<T>(1, length).data;
  }

  // An array for each of the first `owners`. Returns its number, for `find`.
  int reserve(Index owners, Index bytes) {
    arrays_[count_] = {owners, bytes};
    owners_ = max(owners_, owners);
    return count_++;
  }

  // Once all arrays have been taken and reserved.
  void* find(int array, Index owner) const {
    return reinterpret_cast<void*>(start_ + offset(array, owner));
  }

  Index floats() const { return offset(count_, max(owners_ - 1, 0)) / sizeof(float); }

 private:
  static constexpr int kMostArrays = 64;

  Index offset(int array, Index owner) const {
    Index bytes = shared_bytes_, of_last_owner = 0;
    for (int i = 0; i < count_; ++i) {
      bytes += min(arrays_[i].owners, owner + (i < array)) * arrays_[i].bytes;
      of_last_owner += arrays_[i].owners == owners_ ? arrays_[i].bytes : 0;
    }
    return bytes + owner * min(of_last_owner, widest_gap_);
  }

  const std::uintptr_t start_;
  const Index widest_gap_;
  Index shared_bytes_ = 0, owners_ = 0;
  int count_ = 0;
  struct {
    Index owners, bytes;
  } arrays_[kMostArrays];
};

// A matrix for each of several owners, such as threads.
template <typename T>
class Matrices {
 public:
  Matrices() = default;
  Matrices(Arena& arena, Index owners, Index rows, Index cols)
      : arena_(&arena),
        stride_(row_stride<T>(cols)),
        array_(arena.reserve(owners, rows * stride_ * sizeof(T))) {}

  Rows<T> operator[](Index owner) const {
    return {static_cast<T*>(arena_->find(array_, owner)), stride_};
  }

 private:
  const Arena* arena_ = nullptr;
  Index stride_ = 0;
  int array_ = 0;
};

}  // namespace gridlstm::GRIDLSTM_ISA
