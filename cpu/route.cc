#include <algorithm>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "common/problem.h"
#include "common/routing.h"
#include "cpu/backend.h"
#include "cpu/dispatch.h"
#include "cpu/gemm.h"
#include "cpu/kernels.h"
#include "cpu/thread_pool.h"

namespace jax_moe::cpu {
namespace {

// Orders by value and then by lowest index, so no two are equal.
uint64_t Ranked(float value, int index) {
  return uint64_t{RankKey(value)} << 32 | ~static_cast<uint32_t>(index);
}

int IndexOf(uint64_t ranked) { return ~static_cast<uint32_t>(ranked); }

// Moves the best `count` to the front, best first.
void KeepBest(std::span<uint64_t> ranked, int count) {
  std::partial_sort(ranked.begin(), ranked.begin() + count, ranked.end(),
                    std::greater());
}

// Routes one token at a time.
class Router {
 public:
  Router(const RouteProblem& problem, const Kernels& kernels)
      : problem_(problem),
        kernels_(kernels),
        group_size_(problem.experts / problem.num_groups),
        logits_(problem.experts),
        scores_(problem.experts),
        experts_(group_size_ * problem.top_groups),
        groups_(problem.num_groups) {}

  void Route(int64_t token) {
    const int experts = problem_.experts, top_k = problem_.top_k;
    kernels_.widen(Advance(problem_.logits, problem_.dtype, token * experts),
                   problem_.dtype, experts, logits_.data());
    const bool grouped = problem_.top_groups < problem_.num_groups;
    const bool sums_scores =
        grouped && problem_.group_score == GroupScore::kTop2;
    const bool needs_scores = problem_.bias || sums_scores;
    SoftmaxNorm norm = {};
    if (problem_.score == Score::kSoftmax &&
        (needs_scores || !problem_.renormalize)) {
      norm = kernels_.softmax_norm(logits_.data(), DType::kF32, experts);
    }
    for (int e = 0; needs_scores && e < experts; ++e) {
      scores_[e] = ScoreOf(problem_.score, logits_[e], norm) +
                   (problem_.bias ? problem_.bias[e] : 0);
    }

    const float* values = problem_.bias ? scores_.data() : logits_.data();
    if (grouped) RankGroups(sums_scores ? scores_.data() : values, sums_scores);
    for (int i = 0; i < problem_.top_groups; ++i) {
      const int group = grouped ? IndexOf(groups_[i]) : i;
      RankGroup(values, group, &experts_[i * group_size_]);
    }
    KeepBest(experts_, top_k);

    int32_t* ids = problem_.ids + token * top_k;
    std::transform(experts_.begin(), experts_.begin() + top_k, ids, IndexOf);
    Weigh(ids, norm, problem_.weights + token * top_k);
  }

 private:
  void RankGroup(const float* values, int group, uint64_t* ranked) const {
    for (int i = 0, e = group * group_size_; i < group_size_; ++i, ++e) {
      ranked[i] = Ranked(values[e], e);
    }
  }

  void RankGroups(const float* values, bool best_two) {
    const int count = std::min(best_two ? 2 : 1, group_size_);
    for (int group = 0; group < problem_.num_groups; ++group) {
      RankGroup(values, group, experts_.data());
      KeepBest(std::span(experts_).first(group_size_), count);
      float score = 0;
      for (int i = 0; i < count; ++i) score += values[IndexOf(experts_[i])];
      groups_[group] = Ranked(score, group);
    }
    KeepBest(groups_, problem_.top_groups);
  }

  void Weigh(const int32_t* ids, SoftmaxNorm norm, float* weights) const {
    const int top_k = problem_.top_k;
    for (int i = 0; i < top_k; ++i) {
      const float logit = logits_[ids[i]];
      weights[i] = problem_.renormalize ? LogScoreOf(problem_.score, logit)
                                        : ScoreOf(problem_.score, logit, norm);
    }
    if (problem_.renormalize) {
      kernels_.softmax(weights, DType::kF32, top_k,
                       kernels_.softmax_norm(weights, DType::kF32, top_k),
                       weights);
    }
    for (int i = 0; i < top_k; ++i) weights[i] *= problem_.scale;
  }

  const RouteProblem& problem_;
  const Kernels& kernels_;
  const int group_size_;
  std::vector<float> logits_;
  std::vector<float> scores_;  // With the bias.
  std::vector<uint64_t> experts_;
  std::vector<uint64_t> groups_;
};

}  // namespace

void Backend::Route(const RouteProblem& problem) {
  // Ranking an expert takes about as long as reading this many bytes.
  constexpr int kBytesPerExpert = 32;
  const Kernels& kernels = *ChosenKernels().kernels;
  ParallelForRows(Stage::kRoute, problem.tokens,
                  problem.experts * kBytesPerExpert,
                  [&](int64_t first, int64_t last, Workspace&) {
                    Router router(problem, kernels);
                    while (first < last) router.Route(first++);
                  });
}

}  // namespace jax_moe::cpu
