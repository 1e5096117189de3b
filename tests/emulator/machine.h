// An emulated GPU, on which each CUDA thread is a fiber.
//
// It is built to make mistakes show. One warp runs as far ahead as the barriers allow before the
// next gets a turn, in a seeded random order, and so do its lanes. Shared memory starts as NaN. An
// asynchronous copy reads its source at once, spoils its target, and lands only when waited for.
// Every access is checked for bounds and alignment. It does not model caches or weak memory order.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

namespace emulator {

using Word = std::uint32_t;

// Host side

struct Region {
  std::uintptr_t begin, end;
  mutable std::uint64_t bytes_moved = 0;
};

struct Grid {
  int blocks, threads, shared_bytes;
  bool cooperative;  // otherwise a block starts only when the one before has ended
};

// Runs `kernel` in every thread. Returns what went wrong, or nothing.
std::string run_grid(const Grid&, const std::vector<Region>& memory, unsigned seed,
                     const std::function<void()>& kernel);

// Device side

[[noreturn]] void fault(const std::string& message);

int thread_index();
int block_index();

void check_global(const void* address, int bytes, int alignment);
void* shared_memory(Word address, int bytes);  // aligned to its size
void skip_shared_access(int bytes);            // that other lanes of the warp make
constexpr Word kSharedBase = 1024;

void sync_block();
void sync_warpgroup(int warpgroup);
// A poll that would find nothing new lets the others run first. If none can, it returns after all,
// so that the kernel's own bound ends the wait.
unsigned poll(const unsigned* counter);

// Waits for all 32 lanes, which must pass the same `combine`. It runs once, on every lane's data.
using Combine = void (*)(void* const (&lanes)[32]);
void with_warp(Combine combine, void* data);

void copy_async(Word to, const void* from, bool wanted);
void commit_copies();
void await_copies(int pending);

}  // namespace emulator
