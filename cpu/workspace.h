#ifndef JAX_MOE_CPU_WORKSPACE_H_
#define JAX_MOE_CPU_WORKSPACE_H_

#include <cstdint>

#include "cpu/gemm.h"

namespace jax_moe::cpu {

// One thread's buffers. Nothing in them outlives a task.
struct Workspace {
  static constexpr int kRowWords = 3 << 17;
  static constexpr int kPanelWords = 1024 * kPanelColumns;
  static constexpr int kPrefetchRuns = 8192;

  alignas(64) uint32_t panel[kPanelWords];
  alignas(64) const char* prefetch_runs[kPrefetchRuns];
  alignas(64) uint32_t rows[kRowWords];
  alignas(64) float sums[kMaxTaskSums];
};

}  // namespace jax_moe::cpu

#endif  // JAX_MOE_CPU_WORKSPACE_H_
