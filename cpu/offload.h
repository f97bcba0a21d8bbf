#ifndef JAX_MOE_CPU_OFFLOAD_H_
#define JAX_MOE_CPU_OFFLOAD_H_

#include "common/offload.h"

namespace jax_moe::cpu {

// An offloaded layer with the calling thread in the GPU's place.
void Offload(const OffloadProblem& problem, void* scratch, void* moe_scratch);

}  // namespace jax_moe::cpu

#endif  // JAX_MOE_CPU_OFFLOAD_H_
