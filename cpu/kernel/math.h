#ifndef JAX_MOE_CPU_KERNEL_MATH_H_
#define JAX_MOE_CPU_KERNEL_MATH_H_

#include "cpu/kernel/vector.h"

namespace jax_moe::cpu {

// Elementary functions on vectors; the policy that common/activation.h takes.
// The polynomials are least-squares fits at Chebyshev points.
template <typename Isa>
struct Math {
  using Floats = typename Isa::Floats;
  using Words = typename Isa::Words;

  static JAX_MOE_INLINE Floats AtMost(Floats x, float bound) {
    return x > bound ? bound - Floats{} : x;
  }

  static JAX_MOE_INLINE Floats AtLeast(Floats x, float bound) {
    return x < bound ? bound - Floats{} : x;
  }

  // Within two units in the last place. Zero below -87.7, infinite above 88.4.
  static JAX_MOE_INLINE Floats Exp(Floats x) {
    x = AtLeast(AtMost(x, 89), -88);
    // Adding 1.5 * 2^23 rounds to an integer and leaves it in the low bits,
    // here with the exponent's bias.
    constexpr float kRounder = 0x1.8p23f + 127;
    const Floats biased = x * 1.44269504f + kRounder;
    const Floats n = biased - kRounder;
    const Floats r = x - n * 0.693359375f + n * 2.12194440e-4f;  // x - n ln 2
    return Floats(Words(biased) << 23) * Horner(r, 0.00139336435f,
                                                0.00836317557f, 0.041666465f,
                                                0.16666577f, 0.5f, 1.0f, 1.0f);
  }

  static JAX_MOE_INLINE Floats Sigmoid(Floats x) { return 1 / (1 + Exp(-x)); }

  // The tail beyond |x|, over exp(-x^2 / 2), is smooth in t.
  static JAX_MOE_INLINE Floats NormalCdf(Floats x) {
    const Floats t = 1 / (1 + 0.25f * (x < 0 ? -x : x));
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
