// Counters of the thread pool, since the module was loaded.

#ifndef JAX_MOE_CPU_STATS_H_
#define JAX_MOE_CPU_STATS_H_

#include <array>
#include <atomic>
#include <chrono>
#include <cstdint>

namespace jax_moe::cpu {

using Clock = std::chrono::steady_clock;

enum class Stage { kRoute, kSort, kPages, kMultiply, kCombine, kRows };
inline constexpr std::array kStageNames = {"route",    "sort",    "pages",
                                           "multiply", "combine", "rows"};

// How often something happened, and how long it took in all.
struct alignas(64) Tally {
  void AddSince(Clock::time_point start) {
    const std::chrono::nanoseconds elapsed = Clock::now() - start;
    count.fetch_add(1, std::memory_order_relaxed);
    nanoseconds.fetch_add(elapsed.count(), std::memory_order_relaxed);
  }

  std::atomic<int64_t> count;
  std::atomic<int64_t> nanoseconds;
};

struct Stats {
  Tally& operator[](Stage stage) { return stages[static_cast<int>(stage)]; }

  std::array<Tally, kStageNames.size()> stages;
  Tally wakeups;  // From a caller's signal until the worker runs.
  std::atomic<int64_t> sleeps;
  // By whether a product's task ran on its weights' node.
  std::atomic<int64_t> local_tasks;
  std::atomic<int64_t> remote_tasks;
};

inline constinit Stats stats = {};

}  // namespace jax_moe::cpu

#endif  // JAX_MOE_CPU_STATS_H_
