// The weighted sum of each token's slots, in a fixed order.

#ifndef JAX_MOE_CUDA_COMBINE_H_
#define JAX_MOE_CUDA_COMBINE_H_

#include <cstdint>

#include "common/portability.h"
#include "common/problem.h"
#include "cuda/gemm.h"

namespace jax_moe::gpu {

struct Combination {
  Groups groups;
  const void* rows;  // Padded to whole packs.
  int64_t stride;
  const float* weights;  // Null for ones.
  int columns;
  void* y;
};

void CombineRows(Chain& chain, const MoeShape& shape,
                 const Combination& combination);

// A part of the sums is padded to whole sectors.
JAX_MOE_INLINE int64_t PartStride(int64_t columns) {
  return RoundUp(columns, 8);
}

// From the parts of the down projection, as a `Sequel` leaves them.
void CombineParts(Chain& chain, const MoeProblem& problem, const float* parts);

}  // namespace jax_moe::gpu

#endif  // JAX_MOE_CUDA_COMBINE_H_
