#ifndef JAX_MOE_CPU_GEMM_PLAN_H_
#define JAX_MOE_CPU_GEMM_PLAN_H_

#include <cstdint>
#include <span>
#include <vector>

#include "cpu/gemm.h"

namespace jax_moe::cpu {

// Bounds the partial sums of a whole group.
inline constexpr int64_t kMaxPartialSums = 1 << 20;

// One axis of a product in `count` pieces of `size`; the last may be shorter.
struct Cut {
  int64_t size;
  int64_t count;
};

// How one product is cut into tasks: bands of rows, stripes of columns and
// parts of k. A product with several parts has one band.
struct GemmPlan {
  int64_t tasks() const { return bands.count * stripes.count * parts.count; }

  Cut bands, stripes, parts;
  int64_t first_task, first_band;  // Counted through the group.
  // With several parts, where their sums lie: one part's after another's.
  int64_t first_partial;
  int64_t part_sums;
};

std::vector<GemmPlan> PlanGroup(std::span<const Gemm> gemms, int threads,
                                int nodes);

}  // namespace jax_moe::cpu

#endif  // JAX_MOE_CPU_GEMM_PLAN_H_
