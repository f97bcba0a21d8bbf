// Softmax's denominator, built up from parts. The router and `softmax` share
// it.

#ifndef JAX_MOE_CUDA_SOFTMAX_NORM_CUH_
#define JAX_MOE_CUDA_SOFTMAX_NORM_CUH_

#include "common/routing.h"
#include "cuda/warp.cuh"

namespace jax_moe::gpu {

// exp(value - max), and zero for -inf even where the maximum is -inf too: a
// part with no finite value adds nothing.
__device__ __forceinline__ float ExpBelow(float max, float value) {
  float power = (value - (max == -INFINITY ? 0 : max)) * 1.4426950409f;
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(power));
  return power;
}

// Of the values that `for_values` passes to its argument.
template <typename ForValues>
__device__ __forceinline__ SoftmaxNorm NormOf(ForValues for_values) {
  SoftmaxNorm norm = {-INFINITY, 0};
  for_values([&](float value) { norm.max = fmaxf(norm.max, value); });
  for_values([&](float value) { norm.sum += ExpBelow(norm.max, value); });
  return norm;
}

__device__ __forceinline__ SoftmaxNorm MergeLanes(SoftmaxNorm part,
                                                  int lanes = kWarpSize) {
  const float max = ReduceLanes(part.max, Max(), lanes);
  return {max, ReduceLanes(part.sum * ExpBelow(max, part.max), Sum(), lanes)};
}

}  // namespace jax_moe::gpu

#endif  // JAX_MOE_CUDA_SOFTMAX_NORM_CUH_
