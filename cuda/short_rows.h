// softmax and row sums of rows that are a few whole packs long.

#ifndef JAX_MOE_CUDA_SHORT_ROWS_H_
#define JAX_MOE_CUDA_SHORT_ROWS_H_

#include "common/problem.h"

namespace jax_moe::gpu {

class Chain;

bool HasShortRows(const RowProblem& problem);

void ReduceShortRows(Chain& chain, const RowProblem& problem);

}  // namespace jax_moe::gpu

#endif  // JAX_MOE_CUDA_SHORT_ROWS_H_
