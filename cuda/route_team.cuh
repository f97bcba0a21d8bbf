// What the routing kernels share: the lanes of one token, and ranking groups.

#ifndef JAX_MOE_CUDA_ROUTE_TEAM_CUH_
#define JAX_MOE_CUDA_ROUTE_TEAM_CUH_

#include <cstdint>

#include "common/routing.h"
#include "cuda/warp.cuh"

namespace jax_moe::gpu {

// A warp finishes one token soonest; smaller teams take fewer instructions.
inline constexpr int kSmallTeam = 8;

template <int kTeam>
__device__ __forceinline__ int Member() {
  return threadIdx.x % kTeam;
}

template <int kTeam>
__device__ __forceinline__ uint32_t MaxOfTeam(uint32_t value) {
  if constexpr (kTeam == kWarpSize) return __reduce_max_sync(kAllLanes, value);
  return ReduceLanes(
      value, [](uint32_t a, uint32_t b) { return max(a, b); }, kTeam);
}

// The inverse of RankKey.
__device__ __forceinline__ float ValueOf(uint32_t key) {
  return __uint_as_float(key >> 31 ? key & 0x7fffffff : ~key);
}

// The two best keys of a group of experts.
class BestTwo {
 public:
  __device__ __forceinline__ void Admit(uint32_t key) {
    second_ = max(second_, min(best_, key)), best_ = max(best_, key);
  }

  // Across each aligned run of `lanes` lanes.
  __device__ __forceinline__ void MergeLanes(int lanes) {
#pragma unroll 1
    for (int distance = lanes / 2; distance > 0; distance /= 2) {
      const uint32_t their_best = __shfl_xor_sync(kAllLanes, best_, distance);
      second_ = max(second_, __shfl_xor_sync(kAllLanes, second_, distance));
      Admit(their_best);
    }
  }

  __device__ __forceinline__ uint32_t GroupKey(const RouteProblem& problem,
                                               Score score,
                                               SoftmaxNorm norm) const {
    if (problem.group_score != GroupScore::kTop2 || second_ == kExcludedKey)
      return best_;
    const auto score_of = [&](uint32_t key) {
      return problem.bias ? ValueOf(key) : ScoreOf(score, ValueOf(key), norm);
    };
    return RankKey(score_of(best_) + score_of(second_));
  }

 private:
  uint32_t best_ = kExcludedKey, second_ = kExcludedKey;
};

}  // namespace jax_moe::gpu

#endif  // JAX_MOE_CUDA_ROUTE_TEAM_CUH_
