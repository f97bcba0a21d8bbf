// Fills a stage with cp.async, in the layout that TMA would give it, from
// operands of any alignment.

#ifndef JAX_MOE_CUDA_MMA_LOADS_CUH_
#define JAX_MOE_CUDA_MMA_LOADS_CUH_

#include <cstddef>
#include <cstdint>

#include "cuda/async_copy.cuh"
#include "cuda/elements.cuh"
#include "cuda/mma/jobs.cuh"

namespace jax_moe::gpu::mma {

template <typename T>
inline constexpr int kLineValues = kLineBytes / sizeof(T);

// Only the depth is padded with zeros. Other padding is left stale, and reaches
// only sums that are not stored.
struct PackSource {
  const std::byte* data;
  int wanted;   // Values to write; a pack's worth or more means all.
  int present;  // Values to read, likewise. The rest are zeros.
};

// The thread's pack of lines thread / 8, 16 more, and so on. One warp a
// scheduler issues these, so `source` must cost next to nothing.
template <int kPacks, typename T, typename Source>
__device__ __forceinline__ void CopyPacks(std::byte* lines, uint32_t alignment,
                                          Source source) {
  constexpr int kSize = Pack<T>::kSize,
                kStepBytes = kGroupThreads / 8 * kLineBytes;
  std::byte* const first = lines + Swizzled(threadIdx.x / 8, threadIdx.x % 8);
  const auto copy = [&]<int kBytes>(int i, int at) {
    const PackSource from = source(i);
    const int value = at / int{sizeof(T)};
    if (value < from.wanted)
      CopyOrZeros<kBytes>(SharedAddress(first) + i * kStepBytes + at,
                          from.data + at, value >= from.present);
  };
  if (alignment % kPackBytes == 0) {
#pragma unroll
    for (int i = 0; i < kPacks; ++i) copy.template operator()<kPackBytes>(i, 0);
  } else if (sizeof(T) == 4 || alignment % 4 == 0) {
#pragma unroll 1
    for (int at = 0; at < kPackBytes; at += 4) {
#pragma unroll
      for (int i = 0; i < kPacks; ++i) copy.template operator()<4>(i, at);
    }
  } else {  // cp.async moves at least 4 bytes. Load several packs, then store.
    constexpr int kBatch = kPacks > 4 ? 2 : kPacks;
#pragma unroll 1
    for (int batch = 0; batch < kPacks; batch += kBatch) {
      Pack<T> packs[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const PackSource from = source(batch + i);
#pragma unroll
        for (int j = 0; j < kSize; ++j)
          packs[i].values[j] = j < min(from.wanted, from.present)
                                   ? reinterpret_cast<const T*>(from.data)[j]
                                   : T();
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        packs[i].Store(reinterpret_cast<T*>(first + (batch + i) * kStepBytes));
    }
  }
}

// A line of a transposed block is one column's depth. Otherwise it is one
// depth's columns, and floats need two runs of lines for the 64 of them.
template <typename T>
__device__ __forceinline__ void LoadWeights(const Operands<T>& operands,
                                            bool transposed, int block,
                                            int column, int k,
                                            std::byte* stage) {
  constexpr int kLine = kLineValues<T>, kSize = Pack<T>::kSize;
  if (column >= operands.columns) return;
  const Operand<T>& matrix = operands.weights[block];
  const int line = threadIdx.x / 8, offset = threadIdx.x % 8 * kSize;
  column += transposed ? line : offset;
  k += transposed ? offset : line;
  const int columns = operands.columns - column, depth = operands.depth - k;
  std::byte* lines = stage + block * kBlockBytes;
  if (transposed) {
    const Operand<T> mine = matrix.From(column, k);
    CopyPacks<4, T>(lines, matrix.alignment, [&](int i) {
      return PackSource{mine.At(16 * i, 0), 16 * i < columns ? kSize : 0,
                        depth};
    });
  } else {
    const Operand<T> mine = matrix.From(k, column);
    CopyPacks<4, T>(lines, matrix.alignment, [&](int i) {
      const int across = 16 * i / kLine * kLine, down = 16 * i % kLine;
      return PackSource{mine.At(down, across), columns - across,
                        down < depth ? kSize : 0};
    });
  }
}

// `sources` has each row's place in the operand.
template <typename T, int kChunks>
__device__ __forceinline__ void LoadRows(const Operands<T>& operands, int rows,
                                         const int* sources, int k,
                                         std::byte* stage) {
  constexpr int kSize = Pack<T>::kSize;
  const uint32_t alignment =
      operands.rows.AlignmentUpTo(k + kLineValues<T>, operands.depth);
  k += threadIdx.x % 8 * kSize;
  const Operand<T> mine = operands.rows.From(0, k);
  CopyPacks<kChunks, T>(stage + 2 * kBlockBytes, alignment, [&](int i) {
    const int row = i * kChunkRows + threadIdx.x / 8;
    return PackSource{mine.At(sources[row], 0), row < rows ? kSize : 0,
                      operands.depth - k};
  });
}

}  // namespace jax_moe::gpu::mma

#endif  // JAX_MOE_CUDA_MMA_LOADS_CUH_
