// Everything that device code asks of the hardware, for sm_80 and later. No other file touches
// memory, synchronizes or holds assembly, so the tests can run the rest on a CPU by replacing this.
//
// Addresses in shared memory are 32-bit, in the shared window.
#pragma once

#include <cassert>
#include <cstdint>

#include "geometry.h"

#define GRIDLSTM_DEVICE __device__ __forceinline__
#define GRIDLSTM_UNROLL _Pragma("unroll")
#define GRIDLSTM_PRAGMA(text) _Pragma(#text)
#define GRIDLSTM_UNROLL_BY(times) GRIDLSTM_PRAGMA(unroll(times))
#define GRIDLSTM_ROLLED GRIDLSTM_UNROLL_BY(1)
// With at most so many warps in a block, and registers for at least so many blocks.
#define GRIDLSTM_KERNEL(warps, blocks) __global__ __launch_bounds__((warps) * kWarpLanes, blocks)
#define GRIDLSTM_ARGUMENT(Type) __grid_constant__ const Type

namespace gridlstm::cuda {

using Word = std::uint32_t;

GRIDLSTM_DEVICE int thread_index() { return threadIdx.x; }
GRIDLSTM_DEVICE int block_index() { return blockIdx.x; }

// The same value, but what follows from it is computed in place. Hoisted out of a loop, it would
// keep dozens of registers from the product.
GRIDLSTM_DEVICE Word unhoisted(Word value) {
  asm volatile("" : "+r"(value));
  return value;
}

GRIDLSTM_DEVICE Word shared_base() {
  extern __shared__ __align__(128) unsigned char shared[];
  return static_cast<Word>(__cvta_generic_to_shared(shared));
}

// Synchronization

GRIDLSTM_DEVICE void sync_warp() { __syncwarp(); }
GRIDLSTM_DEVICE void sync_block() { __syncthreads(); }

// Barrier 0 is the block's.
GRIDLSTM_DEVICE void sync_warpgroup(int warpgroup) {
  asm volatile("bar.sync %0, %1;" ::"r"(warpgroup + 1), "n"(kQuarters * kWarpLanes) : "memory");
}

// Adds one, and releases all writes that this thread has made, or seen through a barrier.
GRIDLSTM_DEVICE void signal(unsigned* counter) {
  asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(__cvta_generic_to_global(counter))
               : "memory");
}

// Reads the counter, and acquires what the threads that signalled it released.
GRIDLSTM_DEVICE unsigned poll(const unsigned* counter) {
  unsigned seen;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];"
               : "=r"(seen)
               : "l"(__cvta_generic_to_global(counter))
               : "memory");
  return seen;
}

// Ends the launch with a device-side assertion. Unlike `assert`, NDEBUG does not remove it.
GRIDLSTM_DEVICE void fail(const char* message) {
  __assert_fail(message, __FILE__, __LINE__, "");
  __trap();  // never reached, but it tells ptxas that no register need outlive the call
}

// Global memory. Loads give a default unless `wanted`, whatever the address. A predicate rather
// than a branch lets the compiler issue many loads before it waits for one. They bypass L1 unless
// `Cached`, which is only for what no other block writes during the launch.

#define GRIDLSTM_LOAD_IF(instruction) "{ .reg .pred wanted; setp.ne.b32 wanted, " instruction "; }"

GRIDLSTM_DEVICE Word load_byte(const std::uint8_t* from, bool wanted, Word otherwise) {
  Word value = otherwise;
  asm volatile(GRIDLSTM_LOAD_IF("%2, 0; @wanted ld.global.cg.u8 %0, [%1]")
               : "+r"(value)
               : "l"(__cvta_generic_to_global(from)), "r"(int{wanted})
               : "memory");
  return value;
}

#define GRIDLSTM_LOAD_WORDS(load)                                                          \
  if constexpr (N == 1) {                                                                  \
    asm volatile(GRIDLSTM_LOAD_IF("%2, 0; @wanted " load ".b32 %0, [%1]")                  \
                 : "+r"(to[0])                                                             \
                 : "l"(address), "r"(int{wanted})                                          \
                 : "memory");                                                              \
  } else if constexpr (N == 2) {                                                           \
    asm volatile(GRIDLSTM_LOAD_IF("%3, 0; @wanted " load ".v2.b32 {%0, %1}, [%2]")         \
                 : "+r"(to[0]), "+r"(to[1])                                                \
                 : "l"(address), "r"(int{wanted})                                          \
                 : "memory");                                                              \
  } else {                                                                                 \
    asm volatile(GRIDLSTM_LOAD_IF("%5, 0; @wanted " load ".v4.b32 {%0, %1, %2, %3}, [%4]") \
                 : "+r"(to[0]), "+r"(to[1]), "+r"(to[2]), "+r"(to[3])                      \
                 : "l"(address), "r"(int{wanted})                                          \
                 : "memory");                                                              \
  }

template <bool Cached = false, int N>
GRIDLSTM_DEVICE void load_global(Word (&to)[N], const void* from, bool wanted) {
  static_assert(N == 1 || N == 2 || N == 4, "a load moves 4, 8 or 16 bytes");
  const auto address = __cvta_generic_to_global(from);
  for (Word& word : to) word = 0;
  if constexpr (Cached) {
    GRIDLSTM_LOAD_WORDS("ld.global")
  } else {
    GRIDLSTM_LOAD_WORDS("ld.global.cg")
  }
}

#undef GRIDLSTM_LOAD_WORDS
#undef GRIDLSTM_LOAD_IF

template <int N>
GRIDLSTM_DEVICE void store_global(void* to, const Word (&from)[N]) {
  static_assert(N == 1 || N == 2 || N == 4, "a store moves 4, 8 or 16 bytes");
  const auto address = __cvta_generic_to_global(to);
  if constexpr (N == 1) {
    asm volatile("st.global.b32 [%0], %1;" ::"l"(address), "r"(from[0]) : "memory");
  } else if constexpr (N == 2) {
    asm volatile("st.global.v2.b32 [%0], {%1, %2};" ::"l"(address), "r"(from[0]), "r"(from[1])
                 : "memory");
  } else {
    asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(address), "r"(from[0]),
                 "r"(from[1]), "r"(from[2]), "r"(from[3])
                 : "memory");
  }
}

// Shared memory

// Starts to copy 16 bytes from L2. Unless `wanted`, it writes zeros, and reads nothing.
GRIDLSTM_DEVICE void copy_async(Word to, const void* from, bool wanted) {
  asm volatile(
      "{ .reg .pred ignored; setp.eq.b32 ignored, %2, 0; "
      "cp.async.cg.shared.global [%0], [%1], 16, ignored; }" ::"r"(to),
      "l"(__cvta_generic_to_global(from)), "r"(int{wanted})
      : "memory");
}

GRIDLSTM_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for this thread's copies, except for those of its last `Pending` commits.
template <int Pending>
GRIDLSTM_DEVICE void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

GRIDLSTM_DEVICE void load_shared(float (&to)[4], Word from) {
  asm volatile("ld.shared.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(to[0]), "=f"(to[1]), "=f"(to[2]), "=f"(to[3])
               : "r"(from)
               : "memory");
}

GRIDLSTM_DEVICE void load_shared(float (&to)[2], Word from) {
  asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];"
               : "=f"(to[0]), "=f"(to[1])
               : "r"(from)
               : "memory");
}

GRIDLSTM_DEVICE void load_shared(float (&to)[1], Word from) {
  asm volatile("ld.shared.f32 %0, [%1];" : "=f"(to[0]) : "r"(from) : "memory");
}

GRIDLSTM_DEVICE void store_shared(Word to, const float (&from)[4]) {
  asm volatile("st.shared.v4.f32 [%0], {%1, %2, %3, %4};" ::"r"(to), "f"(from[0]), "f"(from[1]),
               "f"(from[2]), "f"(from[3])
               : "memory");
}

GRIDLSTM_DEVICE void store_shared(Word to, const float (&from)[1]) {
  asm volatile("st.shared.f32 [%0], %1;" ::"r"(to), "f"(from[0]) : "memory");
}

GRIDLSTM_DEVICE void store_shared(Word to, const float (&from)[2]) {
  asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(to), "f"(from[0]), "f"(from[1]) : "memory");
}

// The same three, for lanes that may sit an access out. A warp still makes it as one, so its banks
// can be checked.

template <int N>
GRIDLSTM_DEVICE void load_shared_if(bool takes_part, float (&to)[N], Word from) {
  if (takes_part) load_shared(to, from);
}

template <int N>
GRIDLSTM_DEVICE void store_shared_if(bool takes_part, Word to, const float (&from)[N]) {
  if (takes_part) store_shared(to, from);
}

GRIDLSTM_DEVICE void copy_async_if(bool takes_part, Word to, const void* from, bool wanted) {
  if (takes_part) copy_async(to, from, wanted);
}

// Whole warps

// Lanes 8i to 8i+7 name the 16-byte rows of matrix i. Lane l gets word l % 4 of row l / 4 of each.
GRIDLSTM_DEVICE void load_matrices(Word (&to)[4], Word row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(row)
               : "memory");
}

// The same, with each matrix of 16-bit elements transposed.
GRIDLSTM_DEVICE void load_transposed_matrices(Word (&to)[4], Word row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(row)
               : "memory");
}

#define GRIDLSTM_MMA(shape, type)                                      \
  asm volatile("mma.sync.aligned." shape ".row.col.f32." type "." type \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "   \
               "{%0, %1, %2, %3};"                                     \
               : "+f"(c0), "+f"(c1), "+f"(c2), "+f"(c3)                \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

// c (16,8) += a (16, 32 bytes) times b (32 bytes, 8). With g = lane / 4 and t = lane % 4:
//   a[0], a[1] are word t of rows g and g + 8, and a[2], a[3] are their word t + 4;
//   b0, b1 are words t and t + 4 of column g;
//   c0, c1 are columns 2t and 2t + 1 of row g, and c2, c3 are those of row g + 8.
template <Precision P>
GRIDLSTM_DEVICE void mma(float& c0, float& c1, float& c2, float& c3, const Word (&a)[4], Word b0,
                         Word b1) {
  static_assert(P != Precision::kFloat32, "tensor cores have no exact float32");
  if constexpr (P == Precision::kTf32) GRIDLSTM_MMA("m16n8k8", "tf32");
  if constexpr (P == Precision::kFloat16) GRIDLSTM_MMA("m16n8k16", "f16");
  if constexpr (P == Precision::kBfloat16) GRIDLSTM_MMA("m16n8k16", "bf16");
}

#undef GRIDLSTM_MMA

GRIDLSTM_DEVICE float shuffle_xor(float value, int mask) {
  return __shfl_xor_sync(0xffffffff, value, mask);
}

// The value that `lane` gives.
GRIDLSTM_DEVICE Index shuffle(Index value, int lane) {
  return __shfl_sync(0xffffffff, static_cast<long long>(value), lane);
}
GRIDLSTM_DEVICE int shuffle(int value, int lane) { return __shfl_sync(0xffffffff, value, lane); }

// Numbers

GRIDLSTM_DEVICE float as_float(Word bits) { return __uint_as_float(bits); }
GRIDLSTM_DEVICE Word as_word(float value) { return __float_as_uint(value); }

// Flushing subnormal numbers to zero makes each of these one instruction, and not four.
GRIDLSTM_DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

GRIDLSTM_DEVICE float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// mma would cut the low bits off, which shrinks every product a little.
GRIDLSTM_DEVICE Word round_to_tf32(Word bits) {
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(as_float(bits)));
  return bits;
}

// Two 16-bit floats in a word. `low` is the one at the lower address.
template <Precision P>
GRIDLSTM_DEVICE Word pack_pair(float low, float high) {
  Word bits;
  if constexpr (P == Precision::kFloat16) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  }
  return bits;
}

template <Precision P>
GRIDLSTM_DEVICE void unpack_pair(Word bits, float& low, float& high) {
  if constexpr (P == Precision::kFloat16) {
    asm("{ .reg .b16 l, h; mov.b32 {l, h}, %2; cvt.f32.f16 %0, l; cvt.f32.f16 %1, h; }"
        : "=f"(low), "=f"(high)
        : "r"(bits));
  } else {
    low = as_float(bits << 16), high = as_float(bits & 0xffff0000);
  }
}

}  // namespace gridlstm::cuda
