// The CPU backend's operations. They may be called from any thread, and report
// failure by throwing.

#ifndef JAX_MOE_CPU_BACKEND_H_
#define JAX_MOE_CPU_BACKEND_H_

#include <cstddef>

#include "common/problem.h"

namespace jax_moe::cpu {

struct Backend {
  static void Route(const RouteProblem& problem);

  static size_t MoeScratchBytes(const MoeShape& shape);
  static void Moe(const MoeProblem& problem, void* scratch);
};

}  // namespace jax_moe::cpu

#endif  // JAX_MOE_CPU_BACKEND_H_
