// The router's arithmetic on one logit. Each backend supplies the reductions.

#ifndef JAX_MOE_COMMON_ROUTING_H_
#define JAX_MOE_COMMON_ROUTING_H_

#include <math.h>

#include <cstdint>
#include <cstring>

#include "common/portability.h"
#include "common/problem.h"

namespace jax_moe {

JAX_MOE_INLINE float Softplus(float x) {
  return (x > 0 ? x : 0) + log1pf(expf(-fabsf(x)));
}

// Softmax's denominator for one row: `sum` is that of exp(logit - max).
struct SoftmaxNorm {
  float max;
  float sum;
};

JAX_MOE_INLINE float ScoreOf(Score score, float logit, SoftmaxNorm norm) {
  if (score == Score::kSoftmax) return expf(logit - norm.max) / norm.sum;
  if (score == Score::kSigmoid) return 1 / (1 + expf(-logit));
  return sqrtf(Softplus(logit));
}

// The score's logarithm, up to a constant for the row. Renormalized weights are
// the softmax of the chosen experts' values, which holds where scores
// underflow.
JAX_MOE_INLINE float LogScoreOf(Score score, float logit) {
  if (score == Score::kSoftmax) return logit;
  if (score == Score::kSigmoid) return -Softplus(-logit);
  // Below -20, softplus(x) and exp(x) are the same float.
  return 0.5f * (logit < -20 ? logit : logf(Softplus(logit)));
}

// Ranks below every value's key: an expert that is taken or outside the groups.
inline constexpr uint32_t kExcludedKey = 0;

// Orders as the floats do, with NaN on top so that it shows in the weights.
// Without a bias experts are ranked by logit: every score rises with it, and it
// does not tie where a score saturates. With one, by score plus bias.
JAX_MOE_INLINE uint32_t RankKey(float value) {
  if (value != value) return UINT32_MAX;
  value += 0.0f;  // -0 ties with +0.
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return bits >> 31 ? ~bits : bits | 0x80000000u;
}

}  // namespace jax_moe

#endif  // JAX_MOE_COMMON_ROUTING_H_
