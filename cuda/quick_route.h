// Routing by the two common rules, with the keys in registers.

#ifndef JAX_MOE_CUDA_QUICK_ROUTE_H_
#define JAX_MOE_CUDA_QUICK_ROUTE_H_

#include "common/problem.h"

namespace jax_moe::gpu {

class Chain;

// False, with nothing launched, for other rules and sizes. `many_tokens` asks
// for small teams.
bool TryQuickRoute(Chain& chain, const RouteProblem& problem, bool many_tokens);

}  // namespace jax_moe::gpu

#endif  // JAX_MOE_CUDA_QUICK_ROUTE_H_
