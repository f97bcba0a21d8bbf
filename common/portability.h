// Lets one definition serve the CPU compiler and nvcc.

#ifndef JAX_MOE_COMMON_PORTABILITY_H_
#define JAX_MOE_COMMON_PORTABILITY_H_

// Always inlined: the CPU backend compiles these functions once per ISA, and
// the linker must not pick one ISA's copy for another.
#ifdef __CUDACC__
#define JAX_MOE_INLINE __host__ __device__ __forceinline__
#else
#define JAX_MOE_INLINE inline __attribute__((always_inline))
#endif

namespace jax_moe {

template <typename T, typename U>
JAX_MOE_INLINE constexpr T CeilDiv(T value, U divisor) {
  return (value + divisor - 1) / divisor;
}

template <typename T, typename U>
JAX_MOE_INLINE constexpr T RoundUp(T value, U multiple) {
  return CeilDiv(value, multiple) * multiple;
}

}  // namespace jax_moe

#endif  // JAX_MOE_COMMON_PORTABILITY_H_
