// With few tokens the time is that of one warp's instructions, so each rule has
// a short kernel. Member m of a token's team holds kHeld adjacent keys, and
// works out the weight of rank m.

#include <algorithm>
#include <bit>
#include <cstdint>

#include "cuda/elements.cuh"
#include "cuda/launch.cuh"
#include "cuda/quick_route.h"
#include "cuda/route_team.cuh"
#include "cuda/softmax_norm.cuh"

namespace jax_moe::gpu {
namespace {

constexpr int kThreads = 128;

// Teams past the last token repeat it, since whole warps exchange values.
template <int kTeam>
__device__ __forceinline__ uint64_t Token(const RouteProblem& problem) {
  return min(blockIdx.x * (kThreads / kTeam) + threadIdx.x / kTeam,
             static_cast<unsigned>(problem.tokens) - 1);
}

template <typename T, int kHeld>
struct alignas(std::min<int>(kHeld * sizeof(T), kPackBytes)) Run {
  // A member with no experts reads the first's.
  __device__ __forceinline__ static Run Load(const T* row, int first,
                                             int experts) {
    return *reinterpret_cast<const Run*>(row + (first < experts ? first : 0));
  }

  T values[kHeld];
};

// Excludes the team's `top` best keys. Whoever held one gives `function` its
// rank and index. Returns the key of rank m to member m.
template <int kTeam, int kHeld, typename Function>
__device__ __forceinline__ uint32_t TakeBestHeld(uint32_t (&keys)[kHeld],
                                                 int top, Function function) {
  const int member = Member<kTeam>();
  const unsigned me = 1u << Lane(), up_to_me = (me << 1) - (me >> member);
  uint32_t chosen = kExcludedKey;
#pragma unroll 1
  for (int rank = 0; rank < top; ++rank) {
    uint32_t mine = keys[0];
#pragma unroll
    for (int i = 1; i < kHeld; ++i) mine = max(mine, keys[i]);
    const uint32_t best = MaxOfTeam<kTeam>(mine);
    int place = kHeld - 1;
#pragma unroll
    for (int i = kHeld - 2; i >= 0; --i) place = keys[i] == mine ? i : place;
    const bool wins = (__ballot_sync(kAllLanes, mine == best) & up_to_me) == me;
#pragma unroll
    for (int i = 0; i < kHeld; ++i)
      keys[i] = wins && i == place ? kExcludedKey : keys[i];
    if (wins) function(rank, member * kHeld + place);
    if (rank == member) chosen = best;
  }
  return chosen;
}

// Softmax scores with no bias and no groups, which rank as the logits do.
template <typename T, int kTeam, int kHeld>
__global__ void __launch_bounds__(kThreads)
    SoftmaxKernel(const __grid_constant__ RouteProblem problem) {
  const int member = Member<kTeam>(), first = member * kHeld;
  const unsigned experts = problem.experts, top_k = problem.top_k;
  const uint64_t token = Token<kTeam>(problem);
  const auto run = Run<T, kHeld>::Load(
      static_cast<const T*>(problem.logits) + token * experts, first, experts);
  const uint32_t mask = first < experts ? UINT32_MAX : kExcludedKey;
  uint32_t keys[kHeld];
#pragma unroll
  for (int i = 0; i < kHeld; ++i) keys[i] = RankKey(run.values[i]) & mask;
  int32_t* ids = problem.ids + token * top_k;
  const float logit = ValueOf(TakeBestHeld<kTeam>(
      keys, top_k, [&](int rank, int expert) { ids[rank] = expert; }));

  const float peak = FromLane(Lane() - member, logit);
  const float power = member < top_k ? ExpBelow(peak, logit) : 0;
  float sum = power;
  if (!problem.renormalize) {
#pragma unroll
    for (uint32_t key : keys)
      sum += key == kExcludedKey ? 0 : ExpBelow(peak, ValueOf(key));
  }
  sum = ReduceLanes(sum, Sum(), kTeam);
  if (member < top_k)
    problem.weights[token * top_k + member] =
        __fdividef(power, sum) * problem.scale;
}

// Sigmoid scores, with or without a bias. A group of experts is `group_lanes`
// members' keys; 0 stands for no groups.
template <typename T, int kTeam, int kHeld>
__global__ void __launch_bounds__(kThreads)
    SigmoidKernel(const __grid_constant__ RouteProblem problem,
                  int group_lanes) {
  constexpr Score kScore = Score::kSigmoid;
  __shared__ int chosen[kThreads];
  const int member = Member<kTeam>(), first = member * kHeld;
  const unsigned experts = problem.experts, top_k = problem.top_k;
  const uint64_t token = Token<kTeam>(problem);
  const T* logits = static_cast<const T*>(problem.logits) + token * experts;
  const auto run = Run<T, kHeld>::Load(logits, first, experts);
  float values[kHeld];
#pragma unroll
  for (int i = 0; i < kHeld; ++i) values[i] = run.values[i];
  if (problem.bias) {
    const auto bias = Run<float, kHeld>::Load(problem.bias, first, experts);
#pragma unroll
    for (int i = 0; i < kHeld; ++i)
      values[i] = ScoreOf(kScore, values[i], {}) + bias.values[i];
  }
  const uint32_t mask = first < experts ? UINT32_MAX : kExcludedKey;
  uint32_t keys[kHeld];
#pragma unroll
  for (int i = 0; i < kHeld; ++i) keys[i] = RankKey(values[i]) & mask;

  if (group_lanes) {
    BestTwo two;
#pragma unroll
    for (uint32_t key : keys) two.Admit(key);
    two.MergeLanes(group_lanes);
    const int leader = Lane() & -group_lanes;
    uint32_t group[] = {Lane() == leader ? two.GroupKey(problem, kScore, {})
                                         : kExcludedKey};
    TakeBestHeld<kTeam>(group, problem.top_groups, [](int, int) {});
    const bool taken = FromLane(leader, group[0]) == kExcludedKey;
#pragma unroll
    for (uint32_t& key : keys) key = taken ? key : kExcludedKey;
  }
  int* ranks = chosen + threadIdx.x - member;
  TakeBestHeld<kTeam>(keys, top_k,
                      [&](int rank, int expert) { ranks[rank] = expert; });
  __syncwarp();

  const bool ranked = member < top_k;
  const int expert = ranks[ranked ? member : 0];
  const float logit = logits[expert], log_score = LogScoreOf(kScore, logit);
  const SoftmaxNorm norm = MergeLanes({log_score, ranked ? 1.f : 0.f}, kTeam);
  const float weight = problem.renormalize
                           ? ScoreOf(Score::kSoftmax, log_score, norm)
                           : ScoreOf(kScore, logit, {});
  if (!ranked) return;
  problem.ids[token * top_k + member] = expert;
  problem.weights[token * top_k + member] = weight * problem.scale;
}

template <typename T, int kTeam, int kHeld>
bool TryRuns(Chain& chain, const RouteProblem& problem) {
  if (problem.experts > kTeam * kHeld || problem.experts % kHeld ||
      problem.top_k > kTeam)
    return false;
  const Grid grid = {CeilDiv(problem.tokens, kThreads / kTeam), kThreads};
  const bool grouped = problem.top_groups < problem.num_groups;
  if (problem.score == Score::kSoftmax && !problem.bias && !grouped) {
    chain.Launch<SoftmaxKernel<T, kTeam, kHeld>>(grid, problem);
    return true;
  }
  const unsigned size = problem.experts / problem.num_groups;
  if (problem.score != Score::kSigmoid ||
      (grouped && (size < kHeld || !std::has_single_bit(size))))
    return false;
  const int group_lanes = grouped ? size / kHeld : 0;
  chain.Launch<SigmoidKernel<T, kTeam, kHeld>>(grid, problem, group_lanes);
  return true;
}

template <typename T, int kTeam>
bool TryTeam(Chain& chain, const RouteProblem& problem) {
  return TryRuns<T, kTeam, 1>(chain, problem) ||
         TryRuns<T, kTeam, 4>(chain, problem) ||
         TryRuns<T, kTeam, 8>(chain, problem) ||
         TryRuns<T, kTeam, 16>(chain, problem);
}

}  // namespace

bool TryQuickRoute(Chain& chain, const RouteProblem& problem,
                   bool many_tokens) {
  if (!IsPackAligned(problem.logits) || !IsPackAligned(problem.bias) ||
      problem.tokens > INT32_MAX)
    return false;
  bool launched;
  WithElement(problem.dtype, [&]<typename T>(T) {
    launched = TryRuns<T, 2, 4>(chain, problem) ||
               (many_tokens && TryTeam<T, kSmallTeam>(chain, problem)) ||
               TryTeam<T, kWarpSize>(chain, problem);
  });
  return launched;
}

}  // namespace jax_moe::gpu
