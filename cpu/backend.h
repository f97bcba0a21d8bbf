// The CPU backend's operations. They may be called from any thread, and report
// failure by throwing.

#ifndef JAX_MOE_CPU_BACKEND_H_
#define JAX_MOE_CPU_BACKEND_H_

#include <cstddef>
#include <cstdint>

#include "common/problem.h"

namespace jax_moe::cpu {

struct Backend {
  static void Route(const RouteProblem& problem);

  static size_t MoeScratchBytes(const MoeShape& shape);
  static void Moe(const MoeProblem& problem, void* scratch);

  // Products need only the threads' own workspaces.
  static size_t RaggedDotScratchBytes(int /*groups*/) { return 1; }
  static void RaggedDot(const RaggedDotProblem& problem, void* scratch);

  static size_t GroupedGemmScratchBytes(size_t /*products*/) { return 1; }
  static void GroupedGemm(const GroupedGemmProblem& problem, void* scratch);

  static size_t ReduceRowsScratchBytes(int64_t rows, int64_t length);
  static void ReduceRows(const RowProblem& problem, void* scratch);
};

}  // namespace jax_moe::cpu

#endif  // JAX_MOE_CPU_BACKEND_H_
