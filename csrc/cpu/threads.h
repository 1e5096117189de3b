// Runs independent parts on torch's own threads. A pool of ours would compete with them for cores,
// and a second OpenMP runtime beside torch's can crash the process.
#pragma once

#include "simd.h"

#if defined(__SSE2__)
#include <xmmintrin.h>
#endif

namespace gridlstm::GRIDLSTM_ISA {

// Gradients that fade across a large grid become subnormal, which x86 handles in slow microcode.
// ARM does not.
class FlushSubnormals {
#if defined(__SSE2__)
  static constexpr unsigned kFlushInputsAndResults = 0x8040;
  const unsigned saved_ = _mm_getcsr();

 public:
  FlushSubnormals() { _mm_setcsr(saved_ | kFlushInputsAndResults); }
  ~FlushSubnormals() { _mm_setcsr(saved_); }
#endif
};

// Calls work(part) for each part below `parts`. Each thread takes a run of them.
template <typename Work>
void parallel(Index parts, int threads, const Work& work) {
  struct Job {
    const Work& work;
    Index parts, runs;
  } job{work, parts, min(parts, threads)};
  const auto run = [](Index begin, Index end, void* context) __attribute__((noinline)) {
    const Job job = *static_cast<Job*>(context);
    [[maybe_unused]] const FlushSubnormals flush;
    const Index stop = job.parts * end / job.runs;
    for (Index part = job.parts * begin / job.runs; part < stop; ++part) job.work(part);
  };
  if (job.runs > 1) parallel_for(0, job.runs, 1, run, &job);
  if (job.runs == 1) run(0, 1, &job);
}

struct Range {
  Index begin, end;

  Index size() const { return end - begin; }
};

// One of `parts` near-equal pieces of [0, total), cut at multiples of `step`.
inline Range share(Index total, Index part, Index parts, Index step = 1) {
  const Index steps = ceil_div(total, step);
  return {min(steps * part / parts * step, total), min(steps * (part + 1) / parts * step, total)};
}

// Calls work(thread, items) for pieces that cover [0, total), each of `least` to `most` items where
// that is possible. A thread starts on a range of its own, in ever smaller pieces, and then helps
// with the others'. So a slow core, or one that is shared, does not hold up the rest.
template <typename Work>
void share_out(Index total, Index least, Index most, int threads, const Work& work) {
  constexpr Index kMaxParts = 256;
  const Index parts = min(min(threads, kMaxParts), total);
  struct alignas(64) {
    Index next;
  } ranges[kMaxParts];
  for (Index part = 0; part < parts; ++part) ranges[part].next = share(total, part, parts).begin;
  parallel(parts, threads, [&](Index thread) {
    for (Index turn = 0; turn < parts; ++turn) {
      const Index part = (thread + turn) % parts, end = share(total, part, parts).end;
      Index* next = &ranges[part].next;
      for (Index begin = __atomic_load_n(next, __ATOMIC_RELAXED); begin < end;) {
        const Index left = end - begin;
        const Index count =
            min(parts == 1 || left < 2 * least ? left : max(least, left * 2 / 3), most);
        if (__atomic_compare_exchange_n(next, &begin, begin + count, false, __ATOMIC_RELAXED,
                                        __ATOMIC_RELAXED)) {
          work(thread, Range{begin, begin + count});
          begin += count;
        }
      }
    }
  });
}

// Calls work(index, within) for the parts of `items` that lie in each run of `length` items.
template <typename Work>
void for_runs(Range items, Index length, const Work& work) {
  for (Index run = items.begin / length; run * length < items.end; ++run) {
    work(run, Range{max(items.begin - run * length, 0), min(items.end - run * length, length)});
  }
}

}  // namespace gridlstm::GRIDLSTM_ISA
