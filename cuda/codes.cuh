// From quantized codes and scales to 16-bit weights, two at a time.

#ifndef JAX_MOE_CUDA_CODES_CUH_
#define JAX_MOE_CUDA_CODES_CUH_

#include <cuda_fp8.h>

#include <cstdint>
#include <type_traits>

#include "common/encoding.h"
#include "cuda/elements.cuh"

namespace jax_moe::gpu {

template <typename T>
using PairOf =
    std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162>;

// Calls `function` with the code as a type's `value`.
#pragma nv_exec_check_disable
template <typename Function>
JAX_MOE_INLINE void WithCode(Code code, Function function) {
  using enum Code;
  if (code == kInt8) return function(std::integral_constant<Code, kInt8>());
  if (code == kE4M3) return function(std::integral_constant<Code, kE4M3>());
  if (code == kInt4) return function(std::integral_constant<Code, kInt4>());
  function(std::integral_constant<Code, kE2M1>());
}

// A code's bits are moved into a float's mantissa and the rest is arithmetic,
// all exact. For bfloat16, whose mantissa is a bit too short, they go into a
// subnormal: values stay evenly spaced up to the end of the first binade.
template <typename T, Code kCode>
class Decoder {
  static constexpr bool kHalf = std::is_same_v<T, __half>;

 public:
  // Values come out divided by this, so a scale must be multiplied by it. That
  // keeps the scale in float16's range whenever the weights are.
  static constexpr float kGain = kCode == Code::kInt8            ? 64
                                 : kCode == Code::kInt4          ? 4
                                 : kCode == Code::kE4M3 && kHalf ? 256
                                                                 : 1;

  // Decodes pair `index` of a word of codes.
  __device__ __forceinline__ explicit Decoder(uint32_t index)
      : selector_(kCode == Code::kInt8   ? index * 0x202 + 0x100
                  : kCode == Code::kE4M3 ? index * 0x22 + 0x3210
                  : kCode == Code::kInt4 ? index * 0x101
                                         : index + 0x4440),
        // An instruction has room for one constant. Adding a zero that the
        // compiler cannot see keeps the other in a register.
        factor_(FactorBits() + threadIdx.y) {}

  __device__ __forceinline__ PairOf<T> operator()(uint32_t codes) const {
    const auto& factor = reinterpret_cast<const PairOf<T>&>(factor_);
    const uint32_t bytes = __byte_perm(codes, 0, selector_);
    if constexpr (kCode == Code::kInt8) {
      if constexpr (kHalf)
        return __hfma2(Insert(bytes, 0x00ff00ff, 0x64806480), factor,
                       Both(-18));
      return __hfma2(Insert(bytes, 0x00ff00ff, 0x00800080), factor, Both(-2));
    } else if constexpr (kCode == Code::kInt4) {
      if constexpr (kHalf)
        return __hfma2(Insert(bytes, 0x00f0000f, 0x64006400), factor,
                       Pair(-258, -18));
      return __hfma2(Insert(bytes, 0x00f0000f, 0x00004300), factor,
                     Pair(-34, -2));
    } else if constexpr (kCode == Code::kE4M3) {
      const __half2 values = __nv_cvt_fp8x2_to_halfraw2(bytes, __NV_E4M3);
      if constexpr (kHalf) {
        return __hmul2(values, Both(1 / kGain));
      } else {
        return __float22bfloat162_rn(__half22float2(values));
      }
    } else {
      // Each product holds two copies of the byte, one for each of its codes.
      const uint32_t spread = bytes * 0x1001 << (kHalf ? 9 : 6),
                     signs = bytes * 0x1001 << 12 & 0x80008000;
      return __hmul2(Insert(spread, kHalf ? 0x0e000e00 : 0x01c001c0, signs),
                     Both(kHalf ? 0x1p14f : 0x1p126f));
    }
  }

 private:
  __device__ __forceinline__ static uint32_t FactorBits() {
    const uint32_t high = BitsOfConstant(kHalf ? 0x1p-6f : 0x1p127f);
    return high << 16 | (kCode == Code::kInt4 ? BitsOfConstant(0x1p-2f) : high);
  }

  // (bits & mask) ^ rest in one instruction, which the compiler does not find
  // when two of them are constants.
  __device__ __forceinline__ static PairOf<T> Insert(uint32_t bits,
                                                     uint32_t mask,
                                                     uint32_t rest) {
    asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(bits) : "r"(mask), "r"(rest));
    return reinterpret_cast<const PairOf<T>&>(bits);
  }

  __device__ __forceinline__ static PairOf<T> Pair(float low, float high) {
    const uint32_t bits = BitsOfConstant(low) | BitsOfConstant(high) << 16;
    return reinterpret_cast<const PairOf<T>&>(bits);
  }

  __device__ __forceinline__ static PairOf<T> Both(float value) {
    return Pair(value, value);
  }

  // For a normal number that T holds exactly. Unlike a conversion, this folds.
  __device__ __forceinline__ static uint32_t BitsOfConstant(float value) {
    const uint32_t bits = __float_as_uint(value);
    if constexpr (!kHalf) return bits >> 16;
    return (bits >> 16 & 0x8000) | ((bits & 0x7fffffff) - (112 << 23)) >> 13;
  }

  uint32_t selector_, factor_;
};

// Calls `function` with a value of the scales' type.
template <typename Function>
__device__ __forceinline__ void WithScaleType(ScaleType type,
                                              Function function) {
  if (type == ScaleType::kBF16) return function(__nv_bfloat16());
  if (type == ScaleType::kF32) return function(float());
  if (type == ScaleType::kE8M0) return function(uint8_t());
  function(__half());
}

template <typename Scale>
__device__ __forceinline__ float ValueOfScale(Scale scale) {
  if constexpr (std::is_same_v<Scale, uint8_t>) {
    // The highest mantissa bit makes 2^-127 of zero, and NaN of infinity.
    return __uint_as_float(scale << 23 | (uint8_t(scale + 1) < 2) << 22);
  } else {
    return scale;
  }
}

}  // namespace jax_moe::gpu

#endif  // JAX_MOE_CUDA_CODES_CUH_
