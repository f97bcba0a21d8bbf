#include <cuda_fp8.h>

#include <algorithm>
#include <bit>
#include <cstdint>

#include "cuda/codes.cuh"
#include "cuda/launch.cuh"
#include "cuda/row_codes.h"
#include "cuda/warp.cuh"

namespace jax_moe::gpu {
namespace {

constexpr int kMaxThreads = 1024, kMinThreads = 128, kPacks = 4;

template <Code kCode>
__device__ __forceinline__ uint32_t Encode(const float (&values)[4]) {
  if constexpr (kCode == Code::kE4M3)
    return __nv_fp8x4_e4m3(float4{values[0], values[1], values[2], values[3]})
        .__x;
  uint32_t codes = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    // The sum rounds to an integer, and leaves it in the low bits.
    codes = __byte_perm(codes, __float_as_uint(values[i] + 0x1.8p23f), 0x4321);
  }
  return codes;
}

// A team of threads, whole warps, holds a whole row before it writes any of it.
template <typename T, Code kCode>
__global__ void __launch_bounds__(kMaxThreads)
    EncodeKernel(const __grid_constant__ RowCoding coding, unsigned team) {
  constexpr int kSize = Pack<T>::kSize;
  __shared__ uint32_t warp_maxima[kMaxThreads / kWarpSize];
  AdmitSuccessor();
  if (coding.await_source) AwaitPredecessor();
  const unsigned thread = threadIdx.x % team;
  const int64_t row =
      int64_t{blockIdx.x} * (blockDim.x / team) + threadIdx.x / team;
  const int count = row < coding.rows ? coding.width / kSize : 0;
  const T* source = static_cast<const T*>(coding.source) + row * coding.width;
  Pack<T> packs[kPacks] = {};
#pragma unroll
  for (int i = 0; i < kPacks; ++i) {
    const int pack = i * team + thread;
    if (pack < count) packs[i] = Pack<T>::Load(source + pack * kSize);
  }
  // Magnitudes order as their bits do, with NaN above infinity.
  uint32_t largest = 0;
#pragma unroll
  for (int i = 0; i < kPacks * kSize / 2; ++i)
    largest =
        __vmaxu2(largest, reinterpret_cast<uint32_t*>(packs)[i] & 0x7fff7fff);
  largest = __reduce_max_sync(kAllLanes, max(largest >> 16, largest & 0xffff));
  if (team > kWarpSize) {
    const unsigned warps = team / kWarpSize;
    uint32_t* maxima = warp_maxima + threadIdx.x / team * warps;
    if (Lane() == 0) maxima[thread / kWarpSize] = largest;
    __syncthreads();
    largest = __reduce_max_sync(kAllLanes, Lane() < warps ? maxima[Lane()] : 0);
  }
  const uint16_t bits = largest;
  const float magnitude = reinterpret_cast<const T&>(bits),
              scale = fmaxf(magnitude / (kCode == Code::kInt8 ? 127 : 448),
                            0x1p-126f),
              inverse = 1 / scale;
  uint2* target = reinterpret_cast<uint2*>(static_cast<T*>(coding.target) +
                                           row * coding.width);
#pragma unroll
  for (int i = 0; i < kPacks; ++i) {
    float values[2][4];
#pragma unroll
    for (int j = 0; j < kSize; ++j)
      values[j / 4][j % 4] = float(packs[i].values[j]) * inverse;
    const int pack = i * team + thread;
    if (pack < count)
      target[pack] = {Encode<kCode>(values[0]), Encode<kCode>(values[1])};
  }
  if (count && thread == 0)
    *const_cast<float*>(RowScale(coding.target, coding.width, row)) =
        isfinite(magnitude) ? scale : NAN;
  AwaitPredecessor();
}

}  // namespace

bool CanEncodeRows(int width) {
  return width % kPackBytes == 0 && width <= kMaxThreads * kPacks * 8;
}

void EncodeRows(Chain& chain, const RowCoding& coding) {
  const int team = RoundUp(CeilDiv(coding.width, kPacks * 8), kWarpSize),
            teams = std::max(kMinThreads / team, 1);
  const Grid grid = {CheckedCount(CeilDiv(coding.rows, teams)), team * teams};
  WithElement(coding.dtype, [&]<typename T>(T) {
    if constexpr (sizeof(T) == 2) {
      if (coding.code == Code::kInt8)
        return chain.Launch<EncodeKernel<T, Code::kInt8>>(grid, coding, team);
      chain.Launch<EncodeKernel<T, Code::kE4M3>>(grid, coding, team);
    }
  });
}

}  // namespace jax_moe::gpu
