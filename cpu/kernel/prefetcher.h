#ifndef JAX_MOE_CPU_KERNEL_PREFETCHER_H_
#define JAX_MOE_CPU_KERNEL_PREFETCHER_H_

#include <cstdint>

#include "cpu/kernel/vector.h"
#include "cpu/workspace.h"

namespace jax_moe::cpu {

inline constexpr int kLineBytes = 64;

// A loop that reads a stream fetches this far ahead: about what a core reads
// during one trip to memory.
inline constexpr int kAheadBytes = 2048;

// Takes an integer because the address may lie outside every array.
JAX_MOE_INLINE void PrefetchToL2(const void* base, int64_t bytes) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(base) + bytes;
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
}

JAX_MOE_INLINE void PrefetchToL1(const void* base, int64_t bytes) {
  __builtin_prefetch(
      reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + bytes));
}

// Fetches the next block's operands a little at a time from inside the loops of
// the current block, which keeps memory and multiplier busy together. It holds
// them as a list of short runs of cache lines.
class Prefetcher {
 public:
  static constexpr int kRunBytes = 4 * kLineBytes;

  // Fetches from `streams` distant places in turn.
  JAX_MOE_INLINE Prefetcher(Workspace& workspace, int streams)
      : streams_(streams),
        next_(workspace.prefetch_runs),
        end_(next_),
        limit_(next_ + Workspace::kPrefetchRuns) {}

  // Lists `bytes` from each of the addresses row(0) to row(rows - 1).
  template <typename Row>
  JAX_MOE_INLINE void Add(int rows, int bytes, Row row) {
    if (rows <= 0) return;
    const bool aligned = (reinterpret_cast<uintptr_t>(row(0)) |
                          reinterpret_cast<uintptr_t>(row(rows / 2))) %
                             kLineBytes ==
                         0;
    const int runs = CeilDiv(bytes + (aligned ? 0 : kLineBytes), kRunBytes);
    if (int64_t{rows} * runs > limit_ - end_) return;
    const int streams = Min(streams_, rows);
    for (int stream = 0, at = 0; stream < streams; ++stream) {
      const int count = rows / streams;
      const char** out = end_ + stream;
      for (int i = 0; i < count; ++i, ++at) {
        const char* from = reinterpret_cast<const char*>(row(at));
        for (int run = 0; run < runs; ++run, out += streams) {
          *out = from + run * kRunBytes;
        }
      }
    }
    end_ += rows / streams * streams * runs;
    for (int at = rows / streams * streams; at < rows; ++at) {
      for (int run = 0; run < runs; ++run) {
        *end_++ = reinterpret_cast<const char*>(row(at)) + run * kRunBytes;
      }
    }
  }

  // Spreads the list over this many calls of Tick.
  JAX_MOE_INLINE void Pace(int ticks) {
    rate_ = CeilDiv(static_cast<int>(end_ - next_) << kFractionBits, ticks);
  }

  JAX_MOE_INLINE void Tick(int ticks = 1) {
    for (due_ += ticks * rate_; due_ >> kFractionBits && next_ != end_;
         due_ -= 1 << kFractionBits) {
      JAX_MOE_UNROLL
      for (int at = 0; at < kRunBytes; at += kLineBytes) {
        PrefetchToL2(*next_, at);
      }
      ++next_;
    }
  }

 private:
  static constexpr int kFractionBits = 8;

  int streams_;
  const char** next_;
  const char** end_;
  const char** limit_;
  // In runs, as fixed-point numbers.
  unsigned rate_ = 0;
  unsigned due_ = 0;
};

// Lists `bytes` of each of `rows` rows, or of those that `index` names. It is a
// template only to give each instruction set its own copy.
template <typename Isa>
__attribute__((noinline)) void ListRuns(Prefetcher& prefetcher,
                                        const void* first, int rows,
                                        int64_t stride, int bytes,
                                        const int32_t* index = nullptr) {
  prefetcher.Add(rows, bytes, [=](int row) JAX_MOE_INLINE_LAMBDA {
    return static_cast<const char*>(first) +
           (index ? index[row] : row) * stride;
  });
}

}  // namespace jax_moe::cpu

#endif  // JAX_MOE_CPU_KERNEL_PREFETCHER_H_
