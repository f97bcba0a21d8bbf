// Shallow tiles, for a depth of a few values: the product is little more than
// its stores. A warp keeps 16 rows in registers and runs along the tile's
// columns, 64 to a pass.
//
// A word is 8 values of depth. Lane (g, t) holds pair t of each word: of rows g
// and g + 8, and of span g of a pass's eight spans of one pack. Spans are
// numbered so that it ends with whole packs of those rows.

#ifndef JAX_MOE_CUDA_MMA_SHALLOW_CUH_
#define JAX_MOE_CUDA_MMA_SHALLOW_CUH_

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "cuda/epilogue.cuh"
#include "cuda/mma/jobs.cuh"
#include "cuda/mma/multiply.cuh"
#include "cuda/mma/plan.h"

namespace jax_moe::gpu::mma {

// One of a block's kWarps. It loads kWords words of weights together: one pass
// of the greatest depth, or several of a lesser.
template <typename T, int kWarps>
class ShallowWarp {
 public:
  __device__ __forceinline__ ShallowWarp(const Operands<T>& operands,
                                         bool transposed)
      : weights_(operands.weights[0]),
        rows_(operands.rows),
        depth_(operands.depth),
        word_bits_((depth_ > 8) + (depth_ > 16)),
        transposed_(transposed) {}

  // From the tile's first column to `end`. `source` gives a row's place in the
  // operand.
  template <typename Source>
  __device__ __forceinline__ void Run(const Output& output,
                                      const Placement& place, int end,
                                      bool has_factors, Source source) {
    const int begin =
                  place.tile.column + threadIdx.x / kWarpSize * kBlockColumns,
              last = place.tile.rows - 1;
#pragma unroll 1
    for (int first = 0; first <= last; first += kChunkRows) {
      Row rows[2];
#pragma unroll 1
      for (int column = begin; column < end; column += PassOffset(kWords)) {
        Words weights;
        LoadWeights(column, end, weights);
        if (column == begin) {
          if (first == 0) AwaitPredecessor();
#pragma unroll
          for (int half = 0; half < 2; ++half) {
            // Rows past the last repeat it, and are not stored.
            const int wanted = first + Lane() / 4 + 8 * half,
                      row = min(wanted, last);
            const std::byte* values = rows_.At(source(row), 0);
#pragma unroll
            for (int word = 0; word < kWords; ++word)
              rows[half].pairs[word] = LoadPair(values, word, rows_.alignment);
            rows[half].factor = has_factors ? place.rows.factors[row] : 1;
            rows[half].target = OutputRow<T>(output, place, row);
            rows[half].end = wanted <= last ? end : 0;
          }
        }
        Multiply(rows, weights, column, end);
      }
    }
  }

 private:
  static constexpr int kSize = Pack<T>::kSize, kWords = kMaxShallowDepth / 8;
  using Mma = std::conditional_t<std::is_same_v<T, __half>,
                                 cute::SM80_16x8x8_F32F16F16F32_TN,
                                 cute::SM80_16x8x8_F32BF16BF16F32_TN>;
  using Words = uint32_t[kWords][kSize];

  struct Row {
    uint32_t pairs[kWords];
    float factor;
    T* target;
    int end;
  };

  // Each store of a row's four lanes fills whole sectors.
  __device__ __forceinline__ static int SpanColumn(int span) {
    return (span % 2 * 4 + span / 2) * kSize;
  }

  __device__ __forceinline__ int PassOffset(int word) const {
    return (word >> word_bits_) * kWarps * kBlockColumns;
  }

  __device__ __forceinline__ int InPass(int word) const {
    return word & ((1 << word_bits_) - 1);
  }

  __device__ __forceinline__ int DepthOf(int word) const {
    return InPass(word) * 8 + Lane() % 4 * 2;
  }

  __device__ __forceinline__ uint32_t LoadPair(const std::byte* values,
                                               int word,
                                               uint32_t alignment) const {
    const uint16_t* pair =
        reinterpret_cast<const uint16_t*>(InGlobal(values)) + DepthOf(word);
    const int present = depth_ - DepthOf(word);
    if (alignment % 4 == 0)
      return present > 0 ? *reinterpret_cast<const uint32_t*>(pair) : 0;
    return (present > 0 ? pair[0] : 0) | (present > 1 ? pair[1] : 0) << 16;
  }

  // Untransposed, a word is left as the packs of its two depths.
  __device__ __forceinline__ void LoadWeights(int first_column, int end,
                                              Words& weights) const {
    // Spans past the last column repeat it, and are not stored.
    const auto column = [&](int word) {
      return min(first_column + PassOffset(word) + SpanColumn(Lane() / 4),
                 end - kSize);
    };
    if (transposed_) {
#pragma unroll
      for (int i = 0; i < kWords * kSize; ++i)
        weights[i / kSize][i % kSize] =
            LoadPair(weights_.At(column(i / kSize) + i % kSize, 0), i / kSize,
                     weights_.alignment);
      return;
    }
#pragma unroll
    for (int i = 0; i < 2 * kWords; ++i) {
      const int word = i / 2, k = DepthOf(word) + i % 2;
      const uint4 pack = k < depth_ ? *reinterpret_cast<const uint4*>(InGlobal(
                                          weights_.At(k, column(word))))
                                    : uint4{};
      uint32_t* held = weights[word] + i % 2 * 4;
      held[0] = pack.x, held[1] = pack.y, held[2] = pack.z, held[3] = pack.w;
    }
  }

  __device__ __forceinline__ void Multiply(const Row (&rows)[2],
                                           const Words& weights,
                                           int first_column, int end) const {
    float sums[kSize][4];
#pragma unroll
    for (int word = 0; word < kWords; ++word) {
      if (first_column + PassOffset(word) >= end) break;
      if (InPass(word) == 0) {
#pragma unroll
        for (int i = 0; i < 4 * kSize; ++i) sums[i / 4][i % 4] = 0;
      }
#pragma unroll
      for (int j = 0; j < kSize; ++j) {
        const uint32_t pair = transposed_
                                  ? weights[word][j]
                                  : PairOfColumn(weights[word][j / 2],
                                                 weights[word][4 + j / 2], j);
        float* d = sums[j];
        Mma::fma(d[0], d[1], d[2], d[3], rows[0].pairs[word],
                 rows[1].pairs[word], pair, d[0], d[1], d[2], d[3]);
      }
      if (InPass(word + 1) != 0) continue;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const Row& row = rows[i / 2];
        const int column = first_column + PassOffset(word) +
                           SpanColumn(Lane() % 4 * 2 + i % 2);
        if (column < row.end)
          Pack<T>::Round(
              Chunk::Of([&](int j) { return sums[j][i] * row.factor; }).at)
              .Store(InGlobal(row.target + column));
      }
    }
  }

  const Operand<T> weights_, rows_;
  const int depth_;
  const int word_bits_;  // A pass has 2^word_bits_ words.
  const bool transposed_;
};

template <typename T>
__global__ void __launch_bounds__(kGroupThreads, kShallowBlocksPerSm)
    ShallowKernel(const __grid_constant__ Plan plan) {
  ForJobs<T, kMaxShallowRows>(
      plan, [&](const Job<T>& job, const TileRows& rows, const int* sources) {
        ShallowWarp<T, kGroupThreads / kWarpSize>(job.operands,
                                                  plan.gemm.transposed)
            .Run(job.output, {job.tile, rows}, job.EndColumn(plan.tiling),
                 plan.gemm.transform.weights,
                 [&](int row) { return sources[row]; });
      });
}

// Multiplies the results that a block of kWarps has just stored, all of a
// tile's columns.
template <typename T, int kWarps>
__device__ __forceinline__ void RunShallowSequel(const Sequel& sequel,
                                                 const Job<T>& job,
                                                 const TileRows& rows) {
  const int depth = job.output.columns, columns = sequel.output.columns;
  const Operands<T> operands = {
      {MatrixOf<T>(sequel.weights, job.tile,
                   sequel.transposed ? depth : columns)},
      Operand<T>(job.output.data, job.output.stride, depth),
      depth,
      columns};
  ShallowWarp<T, kWarps>(operands, sequel.transposed)
      .Run(sequel.output, {job.tile, rows}, columns, sequel.factors,
           [&](int row) { return job.tile.row + row; });
}

template <typename T>
void LaunchShallow(Chain& chain, const Grid& grid, const Plan& plan) {
  chain.Launch<ShallowKernel<T>>(grid, plan);
}

}  // namespace jax_moe::gpu::mma

#endif  // JAX_MOE_CUDA_MMA_SHALLOW_CUH_
