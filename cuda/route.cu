// Routing by any rule: a team of lanes for each token, whose keys lie in shared
// memory. Member m of a team of n owns entries m, m + n, ... of each array
// there.

#include <algorithm>
#include <cstdint>

#include "common/routing.h"
#include "cuda/backend.h"
#include "cuda/elements.cuh"
#include "cuda/launch.cuh"
#include "cuda/quick_route.h"
#include "cuda/route_team.cuh"
#include "cuda/softmax_norm.cuh"
#include "cuda/warp.cuh"

namespace jax_moe::gpu {
namespace {

// Gives `function` the rank and index of the `top` best keys, and excludes
// them.
template <int kTeam, typename Function>
__device__ __forceinline__ void TakeBest(uint32_t* keys, int count, int top,
                                         Function function) {
  for (int rank = 0; rank < top; ++rank) {
    uint32_t my_key = kExcludedKey, my_index = UINT32_MAX;
#pragma unroll 4
    for (int i = Member<kTeam>(); i < count; i += kTeam) {
      if (keys[i] > my_key) my_key = keys[i], my_index = i;
    }
    const uint32_t key = MaxOfTeam<kTeam>(my_key);
    const uint32_t index = ~MaxOfTeam<kTeam>(my_key == key ? ~my_index : 0);
    if (index == my_index) keys[index] = kExcludedKey;
    function(rank, index);
  }
}

// Excludes every expert outside the best groups. The team splits into as many
// runs of lanes as there are groups, so that one pass usually does for all.
template <int kTeam>
__device__ __forceinline__ void LimitToGroups(const RouteProblem& problem,
                                              SoftmaxNorm norm, uint32_t* keys,
                                              uint32_t* group_keys) {
  const int groups = problem.num_groups, size = problem.experts / groups;
  const int run = max(kTeam >> (32 - __clz(groups - 1)), 1);
  __syncwarp();
  for (int first = 0; first < groups; first += kTeam / run) {
    const int group = first + Member<kTeam>() / run;
    BestTwo two;
    for (int i = Lane() % run; group < groups && i < size; i += run)
      two.Admit(keys[group * size + i]);
    two.MergeLanes(run);
    if (group < groups && Lane() % run == 0)
      group_keys[group] = two.GroupKey(problem, problem.score, norm);
  }
  __syncwarp();
  TakeBest<kTeam>(group_keys, groups, problem.top_groups, [](int, int) {});
  __syncwarp();
  for (int expert = Member<kTeam>(); expert < problem.experts;
       expert += kTeam) {
    if (group_keys[expert / size] != kExcludedKey) keys[expert] = kExcludedKey;
  }
  __syncwarp();
}

template <int kTeam, typename Value>
__device__ __forceinline__ SoftmaxNorm NormOfRow(int count, Value value) {
  return MergeLanes(NormOf([&](auto function) {
#pragma unroll 4
                      for (int i = Member<kTeam>(); i < count; i += kTeam)
                        function(value(i));
                    }),
                    kTeam);
}

// The experts' keys, then room for the groups' keys and later the chosen ids.
// An odd multiple of kSmallTeam gives each team of a warp its own banks.
__host__ __device__ int WordsPerToken(const RouteProblem& problem) {
  return (CeilDiv(problem.experts + max(problem.top_k, problem.num_groups),
                  kSmallTeam) |
          1) *
         kSmallTeam;
}

template <typename T, int kTeam>
__global__ void RouteKernel(const __grid_constant__ RouteProblem problem) {
  extern __shared__ uint32_t words[];
  const int team = threadIdx.x / kTeam, experts = problem.experts,
            top_k = problem.top_k;
  // Teams past the last token repeat it, since whole warps exchange values.
  const int64_t token = min(int64_t{blockIdx.x} * (blockDim.x / kTeam) + team,
                            problem.tokens - 1);
  uint32_t* keys = words + team * WordsPerToken(problem);
  uint32_t* chosen = keys + experts;
  const T* logits = static_cast<const T*>(problem.logits) + token * experts;
  const auto logit = [&](int expert) -> float { return logits[expert]; };

  const bool grouped = problem.top_groups < problem.num_groups;
  SoftmaxNorm norm = {};
  if (problem.score == Score::kSoftmax &&
      (problem.bias || grouped || !problem.renormalize))
    norm = NormOfRow<kTeam>(experts, logit);
  if (problem.bias) {
#pragma unroll 4
    for (int i = Member<kTeam>(); i < experts; i += kTeam)
      keys[i] =
          RankKey(ScoreOf(problem.score, logit(i), norm) + problem.bias[i]);
  } else {
#pragma unroll 4
    for (int i = Member<kTeam>(); i < experts; i += kTeam)
      keys[i] = RankKey(logit(i));
  }
  if (grouped) LimitToGroups<kTeam>(problem, norm, keys, chosen);
  TakeBest<kTeam>(keys, experts, top_k, [&](int rank, int expert) {
    if (rank % kTeam == Member<kTeam>()) chosen[rank] = expert;
  });

  const auto log_score = [&](int rank) {
    return LogScoreOf(problem.score, logit(chosen[rank]));
  };
  if (problem.renormalize) norm = NormOfRow<kTeam>(top_k, log_score);
  for (int rank = Member<kTeam>(); rank < top_k; rank += kTeam) {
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
  // Small teams need many tokens to fill the card, and room for many teams'
  // keys.
  constexpr int kManyTokensPerSm = 16, kMaxSmallTeamBytes = 2 << 10;
  const bool many = problem.tokens > kManyTokensPerSm * chain.device().sms;
  if (TryQuickRoute(chain, problem, many)) return;
  const bool small = many && token_bytes <= kMaxSmallTeamBytes;
  const int threads =
                std::clamp(chain.device().shared_bytes / token_bytes, 1, 4) *
                kWarpSize,
            teams = threads / (small ? kSmallTeam : kWarpSize);
  const Grid grid = {CeilDiv(problem.tokens, teams), threads,
                     teams * token_bytes};
  WithElement(problem.dtype, [&]<typename T>(T) {
    if (small) return chain.Launch<RouteKernel<T, kSmallTeam>>(grid, problem);
    chain.Launch<RouteKernel<T, kWarpSize>>(grid, problem);
  });
}

}  // namespace jax_moe::gpu
