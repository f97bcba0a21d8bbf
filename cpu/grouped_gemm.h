#ifndef JAX_MOE_CPU_GROUPED_GEMM_H_
#define JAX_MOE_CPU_GROUPED_GEMM_H_

#include <span>

#include "cpu/gemm.h"
#include "cpu/kernels.h"

namespace jax_moe::cpu {

// Computes a group of non-empty products in one stage of the pool, starting
// each node's in their order. The results depend neither on timing nor on the
// number of threads.
void MultiplyGroup(const Kernels& kernels, std::span<const Gemm> gemms);

}  // namespace jax_moe::cpu

#endif  // JAX_MOE_CPU_GROUPED_GEMM_H_
