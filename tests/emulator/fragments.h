// Which lane holds which element in the matrix instructions, after the PTX manual's sections
// "Matrix Fragments for mma.m16n8k8", "... for mma.m16n8k16" and "ldmatrix".
// tests/cuda/test_fragment_layouts.py compares these with CuTe's.
#pragma once

namespace emulator {

struct Element {
  int row, col;
};

// `value` counts a lane's elements in register order. `per_word` is 1 for TF32, 2 for 16 bits.

// In A (16, 8 * per_word).
constexpr Element a_element(int lane, int value, int per_word) {
  const int word = value / per_word;
  return {lane / 4 + word % 2 * 8, (lane % 4 + word / 2 * 4) * per_word + value % per_word};
}

// In B (8 * per_word, 8).
constexpr Element b_element(int lane, int value, int per_word) {
  return {(lane % 4 + value / per_word * 4) * per_word + value % per_word, lane / 4};
}

// In C (16, 8).
constexpr Element c_element(int lane, int value) {
  return {lane / 4 + value / 2 * 8, lane % 4 * 2 + value % 2};
}

// For ldmatrix.x4: `row` is the lane that gave the address, and `col` the 16-bit element there.
constexpr Element loaded_element(int lane, int value, bool transposed) {
  const int row = lane / 4, col = lane % 4 * 2 + value % 2;
  return {value / 2 * 8 + (transposed ? col : row), transposed ? row : col};
}

}  // namespace emulator
