#ifndef JAX_MOE_CUDA_ASYNC_COPY_CUH_
#define JAX_MOE_CUDA_ASYNC_COPY_CUH_

#include <cstdint>

namespace jax_moe::gpu {

__device__ __forceinline__ uint32_t SharedAddress(const void* pointer) {
  return __cvta_generic_to_shared(pointer);
}

// Starts a copy of `bytes` bytes, padded with zeros to kBytes. With none to
// copy, `source` is not read.
template <int kBytes>
__device__ __forceinline__ void CopyAsync(uint32_t target, const void* source,
                                          int bytes) {
  if constexpr (kBytes == 16) {
    asm volatile(
        "cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(target),
        "l"(source), "r"(bytes)
        : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;" ::"r"(target),
                 "l"(source), "r"(bytes), "n"(kBytes)
                 : "memory");
  }
}

// Cheaper to issue than a copy with a byte count.
__device__ __forceinline__ void CopyPackOrZeros(uint32_t target,
                                                const void* source,
                                                bool zeros) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %2, 0;"
      "cp.async.cg.shared.global.L2::128B [%0], [%1], 16, p; }" ::"r"(target),
      "l"(source), "r"(int{zeros})
      : "memory");
}

}  // namespace jax_moe::gpu

#endif  // JAX_MOE_CUDA_ASYNC_COPY_CUH_
