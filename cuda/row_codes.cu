#include <algorithm>
#include <cstdint>

#include "cuda/encode.cuh"
#include "cuda/launch.cuh"
#include "cuda/row_codes.h"
#include "cuda/warp.cuh"

namespace jax_moe::gpu {
namespace {

constexpr int kMaxThreads = 1024, kMinThreads = 128, kPacks = 4;

// A team of threads, whole warps, holds a row.
template <typename T, Code kCode>
__global__ void __launch_bounds__(kMaxThreads)
    EncodeKernel(const __grid_constant__ RowCoding coding, unsigned team) {
  constexpr int kSize = Pack<T>::kSize;
  __shared__ uint32_t warp_maxima[kMaxThreads / kWarpSize];
  AdmitSuccessor();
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
  uint32_t largest = __reduce_max_sync(kAllLanes, LargestMagnitude(packs));
  if (team > kWarpSize) {
    const unsigned warps = team / kWarpSize;
    uint32_t* maxima = warp_maxima + threadIdx.x / team * warps;
    if (Lane() == 0) maxima[thread / kWarpSize] = largest;
    __syncthreads();
    largest = __reduce_max_sync(kAllLanes, Lane() < warps ? maxima[Lane()] : 0);
  }
  const Encoder<T, kCode> encode(largest);
  uint2* target = reinterpret_cast<uint2*>(static_cast<T*>(coding.target) +
                                           row * coding.width);
#pragma unroll
  for (int i = 0; i < kPacks; ++i) {
    const int pack = i * team + thread;
    if (pack < count) target[pack] = encode(packs[i]);
  }
  if (count && thread == 0)
    *const_cast<float*>(RowScale(coding.target, coding.width, row)) =
        encode.scale();
  AwaitPredecessor();
}

}  // namespace

bool CanEncodeRows(int width) { return width <= kMaxThreads * kPacks * 8; }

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
