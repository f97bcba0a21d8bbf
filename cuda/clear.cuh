// Zeroes the output rows that no tile writes.

#ifndef JAX_MOE_CUDA_CLEAR_CUH_
#define JAX_MOE_CUDA_CLEAR_CUH_

#include <cstdint>

#include "cuda/elements.cuh"
#include "cuda/gemm.h"
#include "cuda/tiles.cuh"
#include "cuda/warp.cuh"

namespace jax_moe::gpu {

__device__ __forceinline__ void ClearRows(const Output& output, int64_t first,
                                          int64_t last, int thread,
                                          int threads) {
  const int64_t row_bytes = output.stride * (output.is_float ? 4 : 2);
  const uintptr_t begin =
      reinterpret_cast<uintptr_t>(output.data) + first * row_bytes;
  const uintptr_t end = begin + (last - first) * row_bytes;
  for (uintptr_t pack = (begin / kPackBytes + thread) * kPackBytes; pack < end;
       pack += threads * kPackBytes) {
    if (pack >= begin && pack + kPackBytes <= end) {
      *reinterpret_cast<uint4*>(pack) = {};
      continue;
    }
    for (uintptr_t at = max(pack, begin); at < min(pack + kPackBytes, end);
         at += 2) {
      *reinterpret_cast<uint16_t*>(at) = 0;
    }
  }
}

// Called by warp `warp` of the `warps` in the grid that share the work.
__device__ __forceinline__ void ClearRest(const Groups& groups,
                                          const Output& output, int warp,
                                          int warps) {
  if (output.scatter) {  // A row for each slot: clear those not held.
    const HeldExperts held(groups.window);
    for (int64_t first = warp; first < groups.rows;
         first += warps * kWarpSize) {
      const int64_t slot = first + Lane() * warps;
      unsigned idle = __ballot_sync(
          kAllLanes, slot < groups.rows && RowOfSlot(groups, held, slot) < 0);
      for (; idle; idle &= idle - 1) {
        const int64_t row = first + (__ffs(idle) - 1) * warps;
        ClearRows(output, row, row + 1, Lane(), kWarpSize);
      }
    }
    return;
  }
  // The held groups are consecutive: clear what lies before and after them.
  const int64_t offset = groups.window.offset ? *groups.window.offset : 0;
  int64_t begin = 0, end = 0;
#pragma unroll 4
  for (unsigned group = Lane(); group < groups.count; group += kWarpSize) {
    const int size = max(groups.sizes[group], 0);
    if (group < offset) begin += size;
    if (group < offset + groups.window.experts) end += size;
  }
  const int64_t rows = groups.rows;
  const int thread = warp * kWarpSize + Lane(), threads = warps * kWarpSize;
  ClearRows(output, 0, min(ReduceLanes(begin, Sum()), rows), thread, threads);
  ClearRows(output, min(ReduceLanes(end, Sum()), rows), rows, thread, threads);
}

}  // namespace jax_moe::gpu

#endif  // JAX_MOE_CUDA_CLEAR_CUH_
