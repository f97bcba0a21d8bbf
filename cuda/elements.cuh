// The three element types, and 16-byte packs of them.

#ifndef JAX_MOE_CUDA_ELEMENTS_CUH_
#define JAX_MOE_CUDA_ELEMENTS_CUH_

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#include "common/problem.h"

namespace jax_moe::gpu {

// Calls `function` with a value of the element type.
template <typename Function>
void WithElement(DType dtype, Function function) {
  if (dtype == DType::kBF16) return function(__nv_bfloat16());
  if (dtype == DType::kF16) return function(__half());
  function(float());
}

__device__ __forceinline__ float LoadFloat(const void* data, DType dtype,
                                           int64_t index) {
  if (dtype == DType::kBF16)
    return static_cast<const __nv_bfloat16*>(data)[index];
  if (dtype == DType::kF16) return static_cast<const __half*>(data)[index];
  return static_cast<const float*>(data)[index];
}

template <typename T>
__device__ __forceinline__ uint32_t RoundPair(float low, float high) {
  if constexpr (std::is_same_v<T, __half>) {
    const __half2 pair = __floats2half2_rn(low, high);
    return reinterpret_cast<const uint32_t&>(pair);
  } else {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
    return reinterpret_cast<const uint32_t&>(pair);
  }
}

// For a pointer whose origin the compiler has lost sight of.
template <typename T>
__device__ __forceinline__ T* InGlobal(T* pointer) {
  __builtin_assume(__isGlobal(pointer));
  return pointer;
}

inline constexpr int kPackBytes = 16;

__host__ __device__ __forceinline__ bool IsPackAligned(
    const void* data, int64_t stride_bytes = 0) {
  return (reinterpret_cast<uintptr_t>(data) | stride_bytes) % kPackBytes == 0;
}

template <typename T>
struct alignas(kPackBytes) Pack {
  static constexpr int kSize = kPackBytes / sizeof(T);

  __device__ __forceinline__ static Pack Load(const void* source) {
    Pack pack;
    reinterpret_cast<uint4&>(pack) = *static_cast<const uint4*>(source);
    return pack;
  }

  __device__ __forceinline__ static Pack Round(const float (&floats)[kSize]) {
    Pack pack;
#pragma unroll
    for (int i = 0; i < kSize; i += 2) {
      if constexpr (sizeof(T) == 2) {
        reinterpret_cast<uint32_t&>(pack.values[i]) =
            RoundPair<T>(floats[i], floats[i + 1]);
      } else {
        pack.values[i] = floats[i], pack.values[i + 1] = floats[i + 1];
      }
    }
    return pack;
  }

  // Stops the compiler from keeping unpacked values in registers from earlier
  // on.
  __device__ __forceinline__ void KeepPacked() {
    uint4& words = reinterpret_cast<uint4&>(*this);
    asm volatile(""
                 : "+r"(words.x), "+r"(words.y), "+r"(words.z), "+r"(words.w));
  }

  __device__ __forceinline__ void Store(T* target) const {
    *reinterpret_cast<uint4*>(target) = reinterpret_cast<const uint4&>(*this);
  }

  // Writes the first `count` values, which may be more than it has, or none, at
  // any alignment.
  __device__ __forceinline__ void Store(T* target, int count) const {
    if (count >= kSize && IsPackAligned(target)) return Store(target);
    StoreEach(target, count);
  }

  __device__ __forceinline__ void StoreEach(T* target, int count) const {
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      if (i < count) target[i] = values[i];
    }
  }

  T values[kSize];
};

}  // namespace jax_moe::gpu

#endif  // JAX_MOE_CUDA_ELEMENTS_CUH_
