// The experts' activation, on a float or on a vector of floats.

#ifndef JAX_MOE_COMMON_ACTIVATION_H_
#define JAX_MOE_COMMON_ACTIVATION_H_

#include "common/portability.h"
#include "common/problem.h"

namespace jax_moe {

// `Math` has Sigmoid(v), NormalCdf(v), and AtMost(v, bound) and
// AtLeast(v, bound) for a float bound, which keep a NaN in `v`.
template <typename Math, typename V>
JAX_MOE_INLINE V Nonlinearity(ActivationKind kind, float alpha, V x) {
  switch (kind) {
    case ActivationKind::kSilu:
      return x * Math::Sigmoid(x * alpha);
    case ActivationKind::kGelu:
      return x * Math::NormalCdf(x);
    case ActivationKind::kGeluTanh:  // (1 + tanh(z)) / 2 is sigmoid(2 z).
      return x * Math::Sigmoid(x * (x * x * 0.0713548163f + 1.5957691216f));
    case ActivationKind::kRelu:
      return Math::AtLeast(x, 0.0f);
    case ActivationKind::kRelu2:
      return Math::AtLeast(x, 0.0f) * Math::AtLeast(x, 0.0f);
    default:
      return x;
  }
}

template <typename Math, typename V>
JAX_MOE_INLINE V ClampUp(const Activation& f, V up) {
  return Math::AtLeast(Math::AtMost(up, f.limit), -f.limit);
}

template <typename Math, typename V>
JAX_MOE_INLINE V ActivateGated(const Activation& f, V gate, V up) {
  return Nonlinearity<Math>(f.kind, f.alpha, Math::AtMost(gate, f.limit)) *
         (ClampUp<Math>(f, up) + f.up_offset);
}

template <typename Math, typename V>
JAX_MOE_INLINE V ActivateUngated(const Activation& f, V up) {
  return Nonlinearity<Math>(f.kind, f.alpha, ClampUp<Math>(f, up));
}

}  // namespace jax_moe

#endif  // JAX_MOE_COMMON_ACTIVATION_H_
