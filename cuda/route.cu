// Routing: a team of lanes for each token. In general its keys lie in shared
// memory, where member m of n owns entries m, m + n, ... of each array.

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

// A warp finishes one token soonest; smaller teams take fewer instructions.
constexpr int kSmallTeam = 8;
constexpr int kPlainThreads = 128;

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

// The inverse of RankKey.
__device__ __forceinline__ float ValueOf(uint32_t key) {
  return __uint_as_float(key >> 31 ? key & 0x7fffffff : ~key);
}

// Excludes every expert outside the best groups. The team splits into as many
// runs of lanes as there are groups, so that one pass usually does for all.
template <int kTeam>
__device__ __forceinline__ void LimitToGroups(const RouteProblem& problem,
                                              SoftmaxNorm norm, uint32_t* keys,
                                              uint32_t* group_keys) {
  const int groups = problem.num_groups, size = problem.experts / groups;
  const int run = max(kTeam >> (32 - __clz(groups - 1)), 1);
  const auto score = [&](uint32_t key) {
    return problem.bias ? ValueOf(key)
                        : ScoreOf(problem.score, ValueOf(key), norm);
  };
  __syncwarp();
  for (int first = 0; first < groups; first += kTeam / run) {
    const int group = first + Member<kTeam>() / run;
    uint32_t best = kExcludedKey, second = kExcludedKey;
    const auto admit = [&](uint32_t key) {
      second = max(second, min(best, key)), best = max(best, key);
    };
    for (int i = Lane() % run; group < groups && i < size; i += run)
      admit(keys[group * size + i]);
    for (int distance = run / 2; distance > 0; distance /= 2) {
      const uint32_t their_best = __shfl_xor_sync(kAllLanes, best, distance);
      second = max(second, __shfl_xor_sync(kAllLanes, second, distance));
      admit(their_best);
    }
    const bool pair = problem.group_score == GroupScore::kTop2 && size > 1;
    if (group < groups && Lane() % run == 0)
      group_keys[group] = pair ? RankKey(score(best) + score(second)) : best;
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

// Softmax scores with no bias and no groups, which rank as the logits do. A
// call's time is mostly that of fetching its instructions, so this case has a
// short kernel of its own. Member m holds kHeld adjacent keys in registers, and
// the weight of rank m.
template <typename T, int kTeam, int kHeld>
__global__ void __launch_bounds__(kPlainThreads)
    PlainKernel(const T* logits, int32_t* ids, float* weights, int tokens,
                int experts, int top_k, bool renormalize, float scale) {
  struct alignas(std::min<int>(kHeld * sizeof(T), kPackBytes)) Run {
    T values[kHeld];
  };
  const int member = Member<kTeam>(), first = member * kHeld;
  const unsigned token = min(
      blockIdx.x * (kPlainThreads / kTeam) + threadIdx.x / kTeam, tokens - 1u);
  const Run run = *reinterpret_cast<const Run*>(
      logits + uint64_t{token} * experts + (first < experts ? first : 0));
  uint32_t keys[kHeld];
#pragma unroll
  for (int i = 0; i < kHeld; ++i)
    keys[i] = first < experts ? RankKey(run.values[i]) : kExcludedKey;
  ids += uint64_t{token} * top_k, weights += uint64_t{token} * top_k;

  const unsigned me = 1u << Lane(), up_to_me = (me << 1) - (me >> member);
  uint32_t chosen = kExcludedKey;
#pragma unroll 1
  for (int rank = 0; rank < top_k; ++rank) {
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
    if (wins) ids[rank] = first + place;
    if (rank == member) chosen = best;
  }

  const float logit = ValueOf(chosen), peak = FromLane(Lane() - member, logit);
  const float power = member < top_k ? ExpBelow(peak, logit) : 0;
  float sum = power;
  if (!renormalize) {
#pragma unroll
    for (uint32_t key : keys)
      sum += key == kExcludedKey ? 0 : ExpBelow(peak, ValueOf(key));
  }
  sum = ReduceLanes(sum, Sum(), kTeam);
  if (member < top_k) weights[member] = __fdividef(power, sum) * scale;
}

// False, with nothing launched, unless the experts divide among the members.
template <typename T, int kTeam, int kHeld>
bool TryPlain(Chain& chain, const RouteProblem& problem) {
  if (problem.experts > kTeam * kHeld || problem.experts % kHeld ||
      problem.top_k > kTeam)
    return false;
  chain.Launch<PlainKernel<T, kTeam, kHeld>>(
      {CeilDiv(problem.tokens, kPlainThreads / kTeam), kPlainThreads},
      static_cast<const T*>(problem.logits), problem.ids, problem.weights,
      static_cast<int>(problem.tokens), problem.experts, problem.top_k,
      problem.renormalize, problem.scale);
  return true;
}

template <typename T, int kTeam>
bool TryPlain(Chain& chain, const RouteProblem& problem) {
  return TryPlain<T, kTeam, 1>(chain, problem) ||
         TryPlain<T, kTeam, 4>(chain, problem) ||
         TryPlain<T, kTeam, 8>(chain, problem) ||
         TryPlain<T, kTeam, 16>(chain, problem);
}

}  // namespace

void Backend::Route(cudaStream_t stream, const RouteProblem& problem) {
  Chain chain(stream);
  const bool plain = problem.score == Score::kSoftmax && !problem.bias &&
                     problem.top_groups == problem.num_groups &&
                     IsPackAligned(problem.logits) &&
                     problem.tokens <= INT32_MAX;
  const int token_bytes = WordsPerToken(problem) * sizeof(uint32_t);
  // Small teams need many tokens to fill the card, and room for many teams'
  // keys.
  constexpr int kManyTokensPerSm = 16, kMaxSmallTeamBytes = 2 << 10;
  const bool small = problem.tokens > kManyTokensPerSm * chain.device().sms &&
                     token_bytes <= kMaxSmallTeamBytes;
  const int threads =
                std::clamp(chain.device().shared_bytes / token_bytes, 1, 4) *
                kWarpSize,
            teams = threads / (small ? kSmallTeam : kWarpSize);
  const Grid grid = {CeilDiv(problem.tokens, teams), threads,
                     teams * token_bytes};
  WithElement(problem.dtype, [&]<typename T>(T) {
    if (plain && (TryPlain<T, 2, 4>(chain, problem) ||
                  (small && TryPlain<T, kSmallTeam>(chain, problem)) ||
                  TryPlain<T, kWarpSize>(chain, problem)))
      return;
    if (small) return chain.Launch<RouteKernel<T, kSmallTeam>>(grid, problem);
    chain.Launch<RouteKernel<T, kWarpSize>>(grid, problem);
  });
}

}  // namespace jax_moe::gpu
