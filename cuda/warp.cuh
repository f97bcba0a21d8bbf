// Reductions and scans across the lanes of a warp.

#ifndef JAX_MOE_CUDA_WARP_CUH_
#define JAX_MOE_CUDA_WARP_CUH_

#include "cuda/launch.cuh"

namespace jax_moe::gpu {

struct Sum {
  template <typename T>
  __device__ T operator()(T a, T b) const {
    return a + b;
  }
};

struct Max {
  __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
};

// Each aligned run of `lanes` lanes, a power of two, gets its own result.
template <typename T, typename Combine>
__device__ __forceinline__ T ReduceLanes(T value, Combine combine,
                                         int lanes = kWarpSize) {
#pragma unroll
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    if (distance < lanes)
      value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

// Inclusive.
template <typename T, typename Combine>
__device__ __forceinline__ T ScanLanes(T value, Combine combine) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const T earlier = __shfl_up_sync(kAllLanes, value, distance);
    if (Lane() >= distance) value = combine(earlier, value);
  }
  return value;
}

template <typename T>
__device__ __forceinline__ T FromLane(int lane, T value) {
  return __shfl_sync(kAllLanes, value, lane);
}

}  // namespace jax_moe::gpu

#endif  // JAX_MOE_CUDA_WARP_CUH_
