// From 16-bit values to 8-bit codes and their scale.

#ifndef JAX_MOE_CUDA_ENCODE_CUH_
#define JAX_MOE_CUDA_ENCODE_CUH_

#include <cuda_fp8.h>

#include <cstddef>
#include <cstdint>

#include "cuda/elements.cuh"
#include "cuda/gemm.h"
#include "cuda/tiles.cuh"

namespace jax_moe::gpu {

// Its bits. Magnitudes order as those do, with NaN above infinity.
template <typename T, int kPacks>
__device__ __forceinline__ uint32_t
LargestMagnitude(const Pack<T> (&packs)[kPacks]) {
  uint32_t two = 0;
#pragma unroll
  for (int i = 0; i < kPacks * Pack<T>::kSize / 2; ++i)
    two =
        __vmaxu2(two, reinterpret_cast<const uint32_t*>(packs)[i] & 0x7fff7fff);
  return max(two >> 16, two & 0xffff);
}

template <typename T, Code kCode>
class Encoder {
 public:
  __device__ __forceinline__ explicit Encoder(uint16_t largest) {
    const float magnitude = reinterpret_cast<const T&>(largest);
    scale_ = fmaxf(magnitude * (1.0f / (kCode == Code::kInt8 ? 127 : 448)),
                   0x1p-126f);
    inverse_ = __fdividef(1, scale_);
    if (!isfinite(magnitude)) scale_ = NAN;
  }

  // NaN for values that are not all finite.
  __device__ __forceinline__ float scale() const { return scale_; }

  __device__ __forceinline__ uint2 operator()(const Pack<T>& pack) const {
    return {Word(pack.values), Word(pack.values + 4)};
  }

 private:
  __device__ __forceinline__ uint32_t Word(const T* values) const {
    const auto at = [&](int i) { return float(values[i]) * inverse_; };
    if constexpr (kCode == Code::kE4M3)
      return __nv_fp8x4_e4m3(float4{at(0), at(1), at(2), at(3)}).__x;
    uint32_t codes = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      // The sum rounds to an integer, and leaves it in the low bits.
      codes = __byte_perm(codes, __float_as_uint(at(i) + 0x1.8p23f), 0x4321);
    }
    return codes;
  }

  float scale_, inverse_;
};

// Stores a tile's run of results from `first_column` on, which is staged as two
// blocks. Eight threads take a row; `block` is the one that has this thread's
// share.
template <typename T, Code kCode, int kThreads>
__device__ __forceinline__ void EncodeStaged(const Gemm& gemm, const Tile& tile,
                                             int first_column,
                                             const std::byte* block,
                                             unsigned thread) {
  static_assert(kCodeRun == 2 * kBlockColumns);
  const Output& output = gemm.output;
  const int column = first_column + thread % 8 * kPackBytes;
  const bool present = column < output.columns;
  float* scales =
      output.scales + int64_t{first_column / kCodeRun} * gemm.groups.rows;
#pragma unroll 2
  for (int first = 0; first < tile.rows; first += kThreads / 8) {
    const int row = first + thread / 8;
    Pack<T> packs[2];
#pragma unroll
    for (int i = 0; i < 2; ++i)
      packs[i] = Pack<T>::Load(block + Swizzled(row, thread % 4 * 2 + i));
    const Encoder<T, kCode> encode(ReduceLanes(
        present ? LargestMagnitude(packs) : 0,
        [](uint32_t a, uint32_t b) { return max(a, b); }, 8));
    if (!present || row >= tile.rows) continue;
    const uint2 low = encode(packs[0]), high = encode(packs[1]);
    *reinterpret_cast<uint4*>(InGlobal(
        static_cast<T*>(output.data) + (tile.row + row) * output.stride +
        column / 2)) = {low.x, low.y, high.x, high.y};
    if (thread % 8 == 0) scales[tile.row + row] = encode.scale();
  }
}

}  // namespace jax_moe::gpu

#endif  // JAX_MOE_CUDA_ENCODE_CUH_
