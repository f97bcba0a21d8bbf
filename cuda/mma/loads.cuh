// Fills a stage with cp.async, in the layout that TMA would give it, from
// operands of any alignment.

#ifndef JAX_MOE_CUDA_MMA_LOADS_CUH_
#define JAX_MOE_CUDA_MMA_LOADS_CUH_

#include <cstddef>
#include <cstdint>

#include "cuda/async_copy.cuh"
#include "cuda/elements.cuh"
#include "cuda/mma/plan.h"

namespace jax_moe::gpu::mma {

// One tile's operands. Strides are in elements.
template <typename T>
struct Operands {
  const T* weights[2];  // Each block's matrix.
  int64_t weight_stride;
  const T* rows;
  int64_t row_stride;
  int depth;
  int columns;
};

// `count` values, of which a pack's worth at most are copied; zeros follow.
// Only the depth needs the zeros: other padding reaches sums that are not
// stored.
template <typename T>
struct PackSource {
  bool wanted;
  const T* data;
  int count;
};

// The thread's pack of lines thread / 8, 16 more, and so on.
template <int kPacks, typename T, typename Source>
__device__ __forceinline__ void CopyPacks(std::byte* lines, const T* base,
                                          int64_t stride, Source source) {
  constexpr int kSize = Pack<T>::kSize,
                kStepBytes = kGroupThreads / 8 * kLineBytes;
  std::byte* const first = lines + Swizzled(threadIdx.x / 8, threadIdx.x % 8);
  const unsigned alignment =
      reinterpret_cast<uintptr_t>(base) | stride * sizeof(T);
  const auto copy = [&]<int kBytes>(int i) {
    const PackSource<T> from = source(i);
    if (!from.wanted) return;
#pragma unroll
    for (int at = 0; at < kPackBytes; at += kBytes) {
      const int bytes =
          min(max(min(from.count, kSize) * int{sizeof(T)} - at, 0), kBytes);
      CopyAsync<kBytes>(SharedAddress(first) + i * kStepBytes + at,
                        bytes ? from.data + at / sizeof(T) : base, bytes);
    }
  };
  if (alignment % kPackBytes == 0) {
#pragma unroll
    for (int i = 0; i < kPacks; ++i) copy.template operator()<kPackBytes>(i);
  } else if (sizeof(T) == 4 || alignment % 4 == 0) {
#pragma unroll 1
    for (int i = 0; i < kPacks; ++i) copy.template operator()<4>(i);
  } else {  // cp.async moves at least 4 bytes. Load several packs, then store.
    constexpr int kBatch = kPacks > 4 ? 2 : kPacks;
#pragma unroll 1
    for (int batch = 0; batch < kPacks; batch += kBatch) {
      Pack<T> packs[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const PackSource<T> from = source(batch + i);
#pragma unroll
        for (int j = 0; j < kSize; ++j)
          packs[i].values[j] =
              from.wanted && j < from.count ? from.data[j] : T();
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        packs[i].Store(reinterpret_cast<T*>(first + (batch + i) * kStepBytes));
    }
  }
}

template <typename T>
inline constexpr int kLineValues = kLineBytes / sizeof(T);

// A line of a transposed block is one column's depth. Otherwise it is one
// depth's columns, and floats need two runs of lines for the 64 of them.
template <typename T, typename Size>
__device__ __forceinline__ void LoadWeights(const Operands<T>& operands,
                                            bool transposed, int block,
                                            int first_column, int first_k,
                                            std::byte* stage) {
  constexpr int kLine = kLineValues<T>;
  if (first_column >= operands.columns) return;
  const T* matrix = operands.weights[block];
  const int64_t stride = operands.weight_stride;
  const int line = threadIdx.x / 8, offset = threadIdx.x % 8 * Pack<T>::kSize;
  // Place `spot` of the block's 64 names a column and a slice.
  const auto column_at = [&](int spot) {
    return first_column + spot % Size::kColumns;
  };
  const auto k_at = [&](int spot, int k) {
    return first_k + spot / Size::kColumns * kLine + k;
  };
  std::byte* lines = stage + block * kBlockBytes;
  if (transposed) {
    CopyPacks<4>(lines, matrix, stride, [&](int i) {
      const int spot = line + 16 * i, column = column_at(spot),
                k = k_at(spot, offset);
      return PackSource<T>{column < operands.columns,
                           matrix + column * stride + k, operands.depth - k};
    });
  } else {
    CopyPacks<4>(lines, matrix, stride, [&](int i) {
      const int spot = 16 * i / kLine * kLine + offset,
                column = column_at(spot), k = k_at(spot, line + 16 * i % kLine);
      return PackSource<T>{column < operands.columns,
                           matrix + k * stride + column,
                           k < operands.depth ? operands.columns - column : 0};
    });
  }
}

// `tokens` is null for adjacent rows.
template <typename T, typename Size>
__device__ __forceinline__ void LoadRows(const Operands<T>& operands,
                                         const Tile& tile, const int* tokens,
                                         int first_k, std::byte* stage) {
  CopyPacks<Size::kSlices * Size::kChunks>(
      stage + 2 * kBlockBytes, operands.rows, operands.row_stride, [&](int i) {
        const int row = i % Size::kChunks * kChunkRows + threadIdx.x / 8;
        const int k = first_k + i / Size::kChunks * kLineValues<T> +
                      threadIdx.x % 8 * Pack<T>::kSize;
        const bool wanted = row < tile.rows;
        const int source = tokens && wanted ? tokens[row] : tile.row + row;
        return PackSource<T>{wanted,
                             operands.rows + source * operands.row_stride + k,
                             operands.depth - k};
      });
}

}  // namespace jax_moe::gpu::mma

#endif  // JAX_MOE_CUDA_MMA_LOADS_CUH_
