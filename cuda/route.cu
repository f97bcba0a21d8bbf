// Routing: a warp for each token, whose keys lie in shared memory. Lane l owns
// entries l, l + 32, ... of each array there.

#include <algorithm>
#include <cstdint>

#include "common/routing.h"
#include "cuda/backend.h"
#include "cuda/elements.cuh"
#include "cuda/launch.cuh"
#include "cuda/softmax_norm.cuh"
#include "cuda/warp.cuh"

namespace jax_moe::gpu {
namespace {

struct Best {
  uint32_t key = kExcludedKey;
  uint32_t index = UINT32_MAX;
};

__device__ __forceinline__ Best BestOfLane(const uint32_t* keys, int count) {
  Best best;
#pragma unroll 4
  for (int i = Lane(); i < count; i += kWarpSize) {
    if (keys[i] > best.key) best = {keys[i], static_cast<uint32_t>(i)};
  }
  return best;
}

// Gives `function` the rank and index of the `top` best keys, and excludes
// them.
template <typename Function>
__device__ __forceinline__ void TakeBest(uint32_t* keys, int count, int top,
                                         Function function) {
  for (int rank = 0; rank < top; ++rank) {
    const Best mine = BestOfLane(keys, count);
    const uint32_t key = __reduce_max_sync(kAllLanes, mine.key);
    const uint32_t index =
        __reduce_min_sync(kAllLanes, mine.key == key ? mine.index : UINT32_MAX);
    if (index == mine.index) keys[index] = kExcludedKey;
    function(rank, index);
  }
}

// The inverse of RankKey.
__device__ __forceinline__ float ValueOf(uint32_t key) {
  return __uint_as_float(key >> 31 ? key & 0x7fffffff : ~key);
}

// Excludes every expert outside the best groups. Lanes split into as many teams
// as there are groups to score, so that one pass usually does for all.
__device__ __forceinline__ void LimitToGroups(const RouteProblem& problem,
                                              SoftmaxNorm norm, uint32_t* keys,
                                              uint32_t* group_keys) {
  const int groups = problem.num_groups, size = problem.experts / groups;
  const int team = max(kWarpSize >> (32 - __clz(groups - 1)), 1);
  const auto score = [&](uint32_t key) {
    return problem.bias ? ValueOf(key)
                        : ScoreOf(problem.score, ValueOf(key), norm);
  };
  __syncwarp();
  for (int first = 0; first < groups; first += kWarpSize / team) {
    const int group = first + Lane() / team;
    uint32_t best = kExcludedKey, second = kExcludedKey;
    const auto admit = [&](uint32_t key) {
      second = max(second, min(best, key)), best = max(best, key);
    };
    for (int i = Lane() % team; group < groups && i < size; i += team)
      admit(keys[group * size + i]);
    for (int distance = team / 2; distance > 0; distance /= 2) {
      const uint32_t their_best = __shfl_xor_sync(kAllLanes, best, distance);
      second = max(second, __shfl_xor_sync(kAllLanes, second, distance));
      admit(their_best);
    }
    const bool pair = problem.group_score == GroupScore::kTop2 && size > 1;
    if (group < groups && Lane() % team == 0)
      group_keys[group] = pair ? RankKey(score(best) + score(second)) : best;
  }
  __syncwarp();
  TakeBest(group_keys, groups, problem.top_groups, [](int, int) {});
  __syncwarp();
  for (int expert = Lane(); expert < problem.experts; expert += kWarpSize) {
    if (group_keys[expert / size] != kExcludedKey) keys[expert] = kExcludedKey;
  }
  __syncwarp();
}

template <typename Value>
__device__ __forceinline__ SoftmaxNorm NormOfRow(int count, Value value) {
  return MergeLanes(NormOf([&](auto function) {
#pragma unroll 4
    for (int i = Lane(); i < count; i += kWarpSize) function(value(i));
  }));
}

// The experts' keys, then room for the groups' keys and later the chosen ids.
__host__ __device__ int WordsPerToken(const RouteProblem& problem) {
  return problem.experts + max(problem.top_k, problem.num_groups);
}

template <typename T>
__global__ void RouteKernel(const __grid_constant__ RouteProblem problem) {
  extern __shared__ uint32_t words[];
  const int warp = threadIdx.x / kWarpSize, experts = problem.experts,
            top_k = problem.top_k;
  const int64_t token = int64_t{blockIdx.x} * (blockDim.x / kWarpSize) + warp;
  if (token >= problem.tokens) return;
  uint32_t* keys = words + warp * WordsPerToken(problem);
  uint32_t* chosen = keys + experts;
  const T* logits = static_cast<const T*>(problem.logits) + token * experts;
  const auto logit = [&](int expert) -> float { return logits[expert]; };

  const bool grouped = problem.top_groups < problem.num_groups;
  SoftmaxNorm norm = {};
  if (problem.score == Score::kSoftmax &&
      (problem.bias || grouped || !problem.renormalize))
    norm = NormOfRow(experts, logit);
  if (problem.bias) {
#pragma unroll 4
    for (int i = Lane(); i < experts; i += kWarpSize)
      keys[i] =
          RankKey(ScoreOf(problem.score, logit(i), norm) + problem.bias[i]);
  } else {
#pragma unroll 4
    for (int i = Lane(); i < experts; i += kWarpSize)
      keys[i] = RankKey(logit(i));
  }
  if (grouped) LimitToGroups(problem, norm, keys, chosen);
  TakeBest(keys, experts, top_k, [&](int rank, int expert) {
    if (rank % kWarpSize == Lane()) chosen[rank] = expert;
  });

  const auto log_score = [&](int rank) {
    return LogScoreOf(problem.score, logit(chosen[rank]));
  };
  if (problem.renormalize) norm = NormOfRow(top_k, log_score);
  for (int rank = Lane(); rank < top_k; rank += kWarpSize) {
    const float weight =
        problem.renormalize ? ScoreOf(Score::kSoftmax, log_score(rank), norm)
                            : ScoreOf(problem.score, logit(chosen[rank]), norm);
    problem.ids[token * top_k + rank] = chosen[rank];
    problem.weights[token * top_k + rank] = weight * problem.scale;
  }
}

}  // namespace

void Backend::Route(cudaStream_t stream, const RouteProblem& problem) {
  Chain chain(stream);
  const int token_bytes = WordsPerToken(problem) * sizeof(uint32_t);
  const int warps = std::clamp(chain.device().shared_bytes / token_bytes, 1, 4);
  WithElement(problem.dtype, [&]<typename T>(T) {
    chain.Launch<RouteKernel<T>>({CeilDiv(problem.tokens, warps),
                                  warps * kWarpSize, warps * token_bytes},
                                 problem);
  });
}

}  // namespace jax_moe::gpu
