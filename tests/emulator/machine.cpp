#undef _FORTIFY_SOURCE  // its longjmp refuses to change stacks
#include "machine.h"

#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <memory>
#include <numeric>
#include <random>

namespace emulator {
namespace {

constexpr int kLanes = 32, kWarpgroupThreads = 4 * kLanes, kCopyBytes = 16;
constexpr unsigned kMaxIdlePolls = 1u << 28;
constexpr std::size_t kStackBytes = 48 << 10;
constexpr unsigned char kPoison = 0xff;  // NaN in every float format

enum class State { kReady, kAtWarp, kAtWarpgroup, kAtBlock, kSpinning, kDone };

struct Copy {
  void* to;
  const void* from;  // null for zeros
  unsigned char bytes[kCopyBytes];
  int group;
};

struct Block;

struct Thread {
  Block* block;
  int index;
  State state = State::kReady;
  std::unique_ptr<char[]> stack;  // null until it first runs
  jmp_buf context;

  Combine combine;
  void* data;
  const unsigned* counter = nullptr;  // that it has polled since the block's last barrier
  unsigned seen;
  std::vector<Copy> copies;
  int commits = 0;
  std::size_t shared_accesses[3] = {};  // of 4, 8 and 16 bytes
};

struct Block {
  int index;
  std::vector<unsigned char> shared;
  std::vector<Thread> threads;
  // For each width, the threads that are served together, and each of their accesses: the address
  // that each set of banks serves.
  std::vector<std::array<Word, 32>> banks[3][32];
};

struct Machine {
  const std::vector<Region>& memory;
  const std::function<void()>& kernel;
  std::mt19937 random;
  std::string failure;
  Thread* current;
  jmp_buf scheduler;
  unsigned idle_polls = 0;  // since every thread came to a halt
};

Machine* machine;

void pause(State state) {
  machine->current->state = state;
  if (!_setjmp(machine->current->context)) _longjmp(machine->scheduler, 1);
}

void start_thread() {
  machine->kernel();
  if (!machine->current->copies.empty()) fault("it ended with a copy in flight");
  pause(State::kDone);
}

// ucontext makes the stack. Later switches use longjmp, which needs no system call.
void resume(Thread& thread) {
  machine->current = &thread;
  if (_setjmp(machine->scheduler)) return;
  if (thread.stack) _longjmp(thread.context, 1);
  thread.stack.reset(new char[kStackBytes]);
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = thread.stack.get();
  context.uc_stack.ss_size = kStackBytes;
  context.uc_link = nullptr;
  makecontext(&context, start_thread, 0);
  setcontext(&context);
}

std::vector<int> shuffled(std::size_t count) {
  std::vector<int> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), machine->random);
  return order;
}

bool all_are(const Thread* threads, std::size_t count, State state) {
  return std::all_of(threads, threads + count, [&](const Thread& t) { return t.state == state; });
}

// Each of these runs its threads until they must wait for others, and says whether any moved.

bool run_warp(Thread* lanes) {
  for (bool moved = false;; moved = true) {
    const unsigned scramble = machine->random();  // an odd stride visits every lane
    for (unsigned at = 0; at < kLanes; ++at) {
      Thread& lane = lanes[(at * (scramble >> 8 | 1) + scramble) % kLanes];
      if (lane.state == State::kSpinning && (*lane.counter != lane.seen || machine->idle_polls)) {
        lane.state = State::kReady;
      }
      if (lane.state != State::kReady) continue;
      resume(lane);
      moved = true;
      if (!machine->failure.empty()) return false;
    }
    if (!all_are(lanes, kLanes, State::kAtWarp)) return moved;
    void* data[kLanes];
    for (int at = 0; at < kLanes; ++at) {
      if (lanes[at].combine != lanes[0].combine) machine->failure = "a warp's lanes diverged";
      data[at] = lanes[at].data, lanes[at].state = State::kReady;
    }
    if (!machine->failure.empty()) return false;
    if (lanes[0].combine) lanes[0].combine(data);
  }
}

bool run_warpgroup(Thread* threads) {
  for (bool moved = false;; moved = true) {
    for (const int warp : shuffled(kWarpgroupThreads / kLanes)) {
      moved |= run_warp(threads + warp * kLanes);
      if (!machine->failure.empty()) return false;
    }
    if (!all_are(threads, kWarpgroupThreads, State::kAtWarpgroup)) return moved;
    for (int at = 0; at < kWarpgroupThreads; ++at) threads[at].state = State::kReady;
  }
}

bool run_block(Block& block) {
  for (bool moved = false;; moved = true) {
    for (const int group : shuffled(block.threads.size() / kWarpgroupThreads)) {
      moved |= run_warpgroup(&block.threads[group * kWarpgroupThreads]);
      if (!machine->failure.empty()) return false;
    }
    if (!all_are(block.threads.data(), block.threads.size(), State::kAtBlock)) return moved;
    for (Thread& thread : block.threads) thread.state = State::kReady;
  }
}

void run_together(const Grid& grid, const std::vector<int>& indices) {
  std::vector<Block> blocks(indices.size());
  for (std::size_t at = 0; at < blocks.size(); ++at) {
    Block& block = blocks[at];
    block.index = indices[at];
    block.shared.assign(grid.shared_bytes, kPoison);
    block.threads.resize(grid.threads);
    for (int t = 0; t < grid.threads; ++t)
      block.threads[t].block = &block, block.threads[t].index = t;
  }
  for (bool moved = true; moved;) {
    moved = false;
    for (const int at : shuffled(blocks.size())) {
      moved |= run_block(blocks[at]);
      if (!machine->failure.empty()) return;
    }
    if (!moved && !machine->idle_polls) moved = true, machine->idle_polls = 1;
  }
  machine->idle_polls = 0;
  for (const Block& block : blocks) {
    if (!all_are(block.threads.data(), block.threads.size(), State::kDone)) {
      machine->failure = "deadlock in block " + std::to_string(block.index);
    }
  }
}

}  // namespace

std::string run_grid(const Grid& grid, const std::vector<Region>& memory, unsigned seed,
                     const std::function<void()>& kernel) {
  Machine state{memory, kernel, std::mt19937(seed), "", nullptr, {}};
  machine = &state;
  const std::vector<int> order = shuffled(grid.blocks);
  if (grid.cooperative) {
    run_together(grid, order);
  } else {
    for (const int block : order) {
      if (state.failure.empty()) run_together(grid, {block});
    }
  }
  machine = nullptr;
  return state.failure;
}

void fault(const std::string& message) {
  machine->failure = "block " + std::to_string(block_index()) + ", thread " +
                     std::to_string(thread_index()) + ": " + message;
  _longjmp(machine->scheduler, 1);
}

int thread_index() { return machine->current->index; }
int block_index() { return machine->current->block->index; }

void check_global(const void* address, int bytes, int alignment) {
  const auto at = reinterpret_cast<std::uintptr_t>(address);
  if (at % alignment) fault("a misaligned access to global memory");
  for (const Region& region : machine->memory) {
    if (at < region.begin || at + bytes > region.end) continue;
    region.bytes_moved += bytes;
    return;
  }
  fault("an access outside every buffer");
}

// The addresses that the lanes have given so far for this thread's next access of that size. The
// hardware serves 128 bytes at once: 32 lanes of 4 bytes, 16 of 8, or 8 of 16.
static auto& next_access(int bytes) {
  Thread& thread = *machine->current;
  const int size = bytes / 8;
  auto& accesses = thread.block->banks[size][thread.index / (128 / bytes)];
  if (accesses.size() == thread.shared_accesses[size]) accesses.emplace_back();
  return accesses[thread.shared_accesses[size]++];
}

void skip_shared_access(int bytes) { next_access(bytes); }

void* shared_memory(Word address, int bytes) {
  std::vector<unsigned char>& shared = machine->current->block->shared;
  if (address % bytes) fault("a misaligned access to shared memory");
  if (address < kSharedBase || std::size_t{address} - kSharedBase + bytes > shared.size()) {
    fault("an access outside shared memory");
  }
  Word& served = next_access(bytes)[address / bytes % (128 / bytes)];
  if (served && served != address) fault("a bank conflict");
  served = address;
  return shared.data() + (address - kSharedBase);
}

void sync_block() {
  machine->current->counter = nullptr;
  pause(State::kAtBlock);
}

void sync_warpgroup(int warpgroup) {
  if (warpgroup != thread_index() / kWarpgroupThreads) fault("another warpgroup's barrier");
  pause(State::kAtWarpgroup);
}

unsigned poll(const unsigned* counter) {
  Thread& thread = *machine->current;
  if (thread.counter != counter) {
    check_global(counter, 4, 4);
  } else if (machine->idle_polls) {
    if (++machine->idle_polls > kMaxIdlePolls) fault("it waits for ever");
  } else if (*counter == thread.seen) {
    pause(State::kSpinning);
  }
  thread.counter = counter;
  return thread.seen = *counter;
}

void with_warp(Combine combine, void* data) {
  machine->current->combine = combine, machine->current->data = data;
  pause(State::kAtWarp);
}

void copy_async(Word to, const void* from, bool wanted) {
  if (wanted) check_global(from, kCopyBytes, kCopyBytes);
  if (reinterpret_cast<std::uintptr_t>(from) % kCopyBytes) fault("a misaligned copy");
  Copy copy{shared_memory(to, kCopyBytes), wanted ? from : nullptr, {}, machine->current->commits};
  if (wanted) std::memcpy(copy.bytes, from, kCopyBytes);
  std::memset(copy.to, kPoison, kCopyBytes);
  machine->current->copies.push_back(copy);
}

void commit_copies() { ++machine->current->commits; }

void await_copies(int pending) {
  std::vector<Copy>& copies = machine->current->copies;
  auto copy = copies.begin();
  for (; copy != copies.end() && copy->group < machine->current->commits - pending; ++copy) {
    if (copy->from && std::memcmp(copy->from, copy->bytes, kCopyBytes)) {
      fault("the source of a copy changed while it was in flight");
    }
    std::memcpy(copy->to, copy->bytes, kCopyBytes);
  }
  copies.erase(copies.begin(), copy);
}

}  // namespace emulator
