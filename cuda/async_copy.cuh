#ifndef JAX_MOE_CUDA_ASYNC_COPY_CUH_
#define JAX_MOE_CUDA_ASYNC_COPY_CUH_

#include <cstdint>

namespace jax_moe::gpu {

__device__ __forceinline__ uint32_t SharedAddress(const void* pointer) {
  return __cvta_generic_to_shared(pointer);
}

// Starts a copy, or writes zeros and reads nothing.
template <int kBytes>
__device__ __forceinline__ void CopyOrZeros(uint32_t target, const void* source,
                                            bool zeros) {
  if constexpr (kBytes == 16) {
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %2, 0;"
        "cp.async.cg.shared.global.L2::128B [%0], [%1], 16, p; }" ::"r"(target),
        "l"(source), "r"(int{zeros}));
  } else {
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %2, 0;"
        "cp.async.ca.shared.global [%0], [%1], %3, p; }" ::"r"(target),
        "l"(source), "r"(int{zeros}), "n"(kBytes));
  }
}

// Starts a copy of 16 bytes unless `wanted` is zero. A branch would have the
// copies share a register for their addresses, and wait for each other.
__device__ __forceinline__ void CopyIf(uint32_t target, const void* source,
                                       uint32_t wanted) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %2, 0;"
      "@p cp.async.cg.shared.global.L2::128B [%0], [%1], 16; }" ::"r"(target),
      "l"(source), "r"(wanted));
}

}  // namespace jax_moe::gpu

#endif  // JAX_MOE_CUDA_ASYNC_COPY_CUH_
