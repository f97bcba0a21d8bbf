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

  // A word's codes 2 * index and 2 * index + 1.
  __device__ __forceinline__ static PairOf<T> Adjacent(uint32_t codes,
                                                       uint32_t index) {
    if constexpr (kCode == Code::kInt8) {
      const uint32_t bits = __byte_perm(
          codes ^ 0x80808080, kHalf ? 0x64646464 : 0, index * 0x202 + 0x4140);
      return MultiplyAdd(AsPair(bits), Both(kHighFactor),
                         Both(kHalf ? -18 : -2));
    } else if constexpr (kCode == Code::kE4M3) {
      const __half2 values =
          __nv_cvt_fp8x2_to_halfraw2(codes >> 16 * index, __NV_E4M3);
      if constexpr (kHalf) {
        return __hmul2(values, Both(1 / kGain));
      } else {
        return __float22bfloat162_rn(__half22float2(values));
      }
    } else if constexpr (kCode == Code::kInt4) {
      return Integers(__byte_perm(codes, 0, index * 0x101), false, true);
    } else {
      return Floats(__byte_perm(codes, 0, index + 0x4440) * 0x1001, false);
    }
  }

  // A word's 4-bit codes `index` and `index + 4`, which costs less.
  __device__ __forceinline__ static PairOf<T> Apart(uint32_t codes, int index) {
    const bool high = index % 2;
    codes >>= index / 2 * 8;
    return kCode == Code::kInt4 ? Integers(codes, high, high)
                                : Floats(codes, high);
  }

 private:
  // From the bits below the eighth, to a quarter of the number that the upper
  // four of them make.
  static constexpr float kHighFactor = kHalf ? 0x1p-6f : 0x1p127f;

  // Each code is in the low byte of a half of `bits`, in its low or high
  // nibble.
  __device__ __forceinline__ static PairOf<T> Integers(uint32_t bits,
                                                       bool first_high,
                                                       bool second_high) {
    const auto halves = [&](uint32_t low, uint32_t high) {
      return (first_high ? high : low) | (second_high ? high : low) << 16;
    };
    const auto constants = [&](float low, float high) {
      return AsPair(halves(BitsOfConstant(low), BitsOfConstant(high)));
    };
    return MultiplyAdd(
        Insert(bits, halves(0x0f, 0xf0),
               kHalf ? halves(0x6400, 0x6400) : halves(0x4300, 0)),
        constants(0.25f, kHighFactor),
        kHalf ? constants(-258, -18) : constants(-34, -2));
  }

  // Likewise. One copy of a code gives the magnitude, and another the sign.
  __device__ __forceinline__ static PairOf<T> Floats(uint32_t bits, bool high) {
    const int place = high ? 4 : 0;
    bits &= 0x000f000f << place;
    // In bfloat16 the copies do not meet, so one product makes both.
    const uint32_t copies = kHalf ? bits << (9 - place) | bits << (12 - place)
                                  : bits * (0x1040 >> place);
    return __hmul2(AsPair(copies & (kHalf ? 0x8e008e00 : 0x81c081c0)),
                   Both(kHalf ? 0x1p14f : 0x1p126f));
  }

  // An instruction has room for one constant. Adding a zero that the compiler
  // cannot see keeps the other in a register.
  __device__ __forceinline__ static PairOf<T> MultiplyAdd(PairOf<T> values,
                                                          PairOf<T> factors,
                                                          PairOf<T> terms) {
    return __hfma2(values,
                   AsPair(reinterpret_cast<uint32_t&>(factors) + threadIdx.y),
                   terms);
  }

  // (bits & mask) ^ rest in one instruction, which the compiler does not find
  // when two of them are constants.
  __device__ __forceinline__ static PairOf<T> Insert(uint32_t bits,
                                                     uint32_t mask,
                                                     uint32_t rest) {
    asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(bits) : "r"(mask), "r"(rest));
    return AsPair(bits);
  }

  __device__ __forceinline__ static PairOf<T> AsPair(uint32_t bits) {
    return reinterpret_cast<const PairOf<T>&>(bits);
  }

  __device__ __forceinline__ static PairOf<T> Both(float value) {
    return AsPair(BitsOfConstant(value) * 0x10001);
  }

  // For a normal number that T holds exactly. Unlike a conversion, this folds.
  __device__ __forceinline__ static uint32_t BitsOfConstant(float value) {
    const uint32_t bits = __float_as_uint(value);
    if constexpr (!kHalf) return bits >> 16;
    return (bits >> 16 & 0x8000) | ((bits & 0x7fffffff) - (112 << 23)) >> 13;
  }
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
