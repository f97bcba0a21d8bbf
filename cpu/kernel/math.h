#ifndef JAX_MOE_CPU_KERNEL_MATH_H_
#define JAX_MOE_CPU_KERNEL_MATH_H_

#include "cpu/kernel/vector.h"

namespace jax_moe::cpu {

// Elementary functions on vectors; the policy that common/activation.h takes.
// The polynomials are fits at Chebyshev points.
template <typename Isa>
struct Math {
  using Floats = typename Isa::Floats;

  static JAX_MOE_INLINE Floats AtMost(Floats x, float bound) {
    return x > bound ? bound - Floats{} : x;
  }

  static JAX_MOE_INLINE Floats AtLeast(Floats x, float bound) {
    return x < bound ? bound - Floats{} : x;
  }

  // Within three units in the last place, for an `x` that is moved by one.
  static JAX_MOE_INLINE Floats Exp(Floats x) {
    return Isa::Exp2(x * 1.44269504f, [](Floats r) JAX_MOE_INLINE_LAMBDA {
      return Horner(r, 0.00132647273f, 0.00967151299f, 0.0555073358f,
                    0.240222424f, 0.693147004f, 1.0f);
    });
  }

  static JAX_MOE_INLINE Floats Sigmoid(Floats x) {
    return Isa::Reciprocal(1 + Exp(-x));
  }

  // The tail beyond |x|, over exp(-x^2 / 2), is smooth in t.
  static JAX_MOE_INLINE Floats NormalCdf(Floats x) {
    const Floats t = Isa::Reciprocal(1 + 0.25f * (x < 0 ? -x : x));
    const Floats tail = t * Exp(-0.5f * x * x) *
                        Horner(t, 0.0259654318f, -0.153897367f, 0.298177229f,
                               -0.207902536f, 0.203054814f, 0.0324496285f,
                               0.103849568f, 0.0985052091f, 0.0997979987f);
    return x < 0 ? tail : 1 - tail;
  }

 private:
  template <typename... Lower>
  static JAX_MOE_INLINE Floats Horner(Floats x, float highest, Lower... lower) {
    Floats value = highest - Floats{};
    ((value = value * x + lower), ...);
    return value;
  }
};

}  // namespace jax_moe::cpu

#endif  // JAX_MOE_CPU_KERNEL_MATH_H_
