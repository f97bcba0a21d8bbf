// Thin tiles: 16 rows whose operands go from global memory straight to the
// tensor cores. They serve products with a narrow side, such as LoRA's, and
// those too small to fill the card, where a pipeline never gets going. A
// block's warps divide a pass by columns, by matrix and by depth.
//
// Sums over the depth may run in any order, and columns may be numbered in any
// order, so each lane takes what lies together in memory. Lane (g, t) holds a
// pack's worth of depth from t packs on: of rows g and g + 8, and of span g of
// the warp's eight spans of kWidth columns. It ends with those rows' sums for
// spans 2t and 2t + 1.

#ifndef JAX_MOE_CUDA_MMA_THIN_CUH_
#define JAX_MOE_CUDA_MMA_THIN_CUH_

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "cuda/epilogue.cuh"
#include "cuda/mma/jobs.cuh"
#include "cuda/mma/multiply.cuh"
#include "cuda/mma/plan.h"
#include "cuda/mma/shallow.cuh"

namespace jax_moe::gpu::mma {

// A chunk here is eight adjacent columns of one row.
struct RunLayout {
  __device__ __forceinline__ static int Column(int i) { return i; }
  __device__ __forceinline__ static int Row(int) { return 0; }
};

// kPacks packs for each of kSteps steps, at `source(step, i)`, each with
// `count(step, i)` values before the operand ends.
template <typename T, int kSteps, int kPacks, typename Source, typename Count>
__device__ __forceinline__ void LoadPacks(bool aligned, Source source,
                                          Count count,
                                          Fragment (&packs)[kSteps][kPacks]) {
  const auto for_packs = [&](auto load) {
#pragma unroll
    for (int i = 0; i < kSteps * kPacks; ++i) {
      const uint4 words =
          load(source(i / kPacks, i % kPacks), count(i / kPacks, i % kPacks));
      Fragment& pack = packs[i / kPacks][i % kPacks];
      pack[0] = words.x, pack[1] = words.y, pack[2] = words.z,
      pack[3] = words.w;
    }
  };
  if (aligned) {
    for_packs([](const std::byte* data, int values) {
      return values > 0 ? *reinterpret_cast<const uint4*>(InGlobal(data))
                        : uint4{};
    });
  } else {
    for_packs([](const std::byte* data, int values) {
      const auto word = [&](int i) -> uint32_t {
        if constexpr (sizeof(T) == 4)
          return i < values ? reinterpret_cast<const uint32_t*>(data)[i] : 0;
        const auto half = [&](int j) -> uint32_t {
          return j < values ? reinterpret_cast<const uint16_t*>(data)[j] : 0;
        };
        return half(2 * i) | half(2 * i + 1) << 16;
      };
      return uint4{word(0), word(1), word(2), word(3)};
    });
  }
}

template <typename T, int kWidth>
class ThinWarp {
 public:
  static constexpr int kColumns = 8 * kWidth;
  static constexpr int kSize = Pack<T>::kSize;
  static constexpr int kStepDepth = 4 * kSize;
  static constexpr int kSteps = ThinBatchSteps(kWidth);
  static constexpr int kBatchDepth = kSteps * kStepDepth;

  __device__ __forceinline__ ThinWarp(const Plan& plan, const Job<T>& job)
      : plan_(plan), job_(job) {
    const int warp = threadIdx.x / kWarpSize,
              team = warp >> (__ffs(plan.slices) - 1);
    first_k_ = (warp & (plan.slices - 1)) * kBatchDepth;
    matrix_ = team & plan.gemm.transform.gated ? job.operands.weights[1]
                                               : job.operands.weights[0];
    column = job.tile.column + (team >> plan.gemm.transform.gated) * kColumns;
  }

  __device__ __forceinline__ void Multiply(const int* sources) {
    const Operands<T>& operands = job_.operands;
    const int group = Lane() / 4, offset = Lane() % 4 * kSize;
    const int columns = operands.columns - column - group * kWidth;
    const std::byte* lines[2] = {operands.rows.At(sources[group], offset),
                                 operands.rows.At(sources[group + 8], offset)};
#pragma unroll
    for (int j = 0; j < 4 * kWidth; ++j) sums_[j / 4][j % 4] = 0;
    if (column >= operands.columns) return;
#pragma unroll 1
    for (int k = first_k_; k < operands.depth;
         k += plan_.slices * kBatchDepth) {
      const int depth = operands.depth - k - offset;
      Fragment rows[kSteps][2], weights[kSteps][kWidth];
      const auto load_rows = [&] {
        LoadPacks<T>(
            operands.rows.AlignmentUpTo(k + kBatchDepth, operands.depth) %
                    kPackBytes ==
                0,
            [&](int step, int i) {
              return lines[i] + k * sizeof(T) + step * kStepDepth * sizeof(T);
            },
            [&](int step, int i) {
              return group + 8 * i < job_.tile.rows ? depth - step * kStepDepth
                                                    : 0;
            },
            rows);
      };
      if (plan_.gemm.transposed) {
        const Operand<T> mine =
            matrix_.From(column + group * kWidth, k + offset);
        load_rows();
        LoadPacks<T>(
            mine.alignment % kPackBytes == 0,
            [&](int step, int j) { return mine.At(j, step * kStepDepth); },
            [&](int step, int j) {
              return j < columns ? depth - step * kStepDepth : 0;
            },
            weights);
      } else {
        Across across[kSteps][kSize];
        const Operand<T> mine =
            matrix_.From(k + offset, column + group * kWidth);
        const int present = columns > 0 ? depth : 0;
#pragma unroll
        for (int i = 0; i < kSteps * kSize; ++i) {
          const int down = i / kSize * kStepDepth + i % kSize;
          across[i / kSize][i % kSize] =
              down < present
                  ? *reinterpret_cast<const Across*>(InGlobal(mine.At(down, 0)))
                  : Across{};
        }
        load_rows();
#pragma unroll
        for (int step = 0; step < kSteps; ++step)
          Transpose(across[step], weights[step]);
      }
#pragma unroll
      for (int step = 0; step < kSteps; ++step)
        MultiplyStep(rows[step], weights[step]);
    }
  }

  // Column i of the lane's 2 * kWidth, in row g (`half` 0) or g + 8.
  __device__ __forceinline__ float SumAt(int half, int i) const {
    return sums_[i % kWidth][2 * half + i / kWidth];
  }

  // Of the sums above, among the warp's columns.
  __device__ __forceinline__ static int SumColumn(int i) {
    return Lane() % 4 * 2 * kWidth + i;
  }

  int column;  // The warp's first.

 private:
  // One depth's kWidth columns. The host picks a width that the rows' alignment
  // allows.
  struct alignas(kWidth * sizeof(T)) Across {
    using Word =
        std::conditional_t<kWidth * sizeof(T) == 2, uint16_t, uint32_t>;
    Word words[kWidth * sizeof(T) / sizeof(Word)];
  };

  __device__ __forceinline__ static void Transpose(
      const Across (&across)[kSize], Fragment (&weights)[kWidth]) {
#pragma unroll
    for (int i = 0; i < 4 * kWidth; ++i) {
      const int j = i / 4, word = i % 4;
      if constexpr (sizeof(T) == 4) {
        weights[j][word] = across[word].words[j];
      } else {
        weights[j][word] = PairOfColumn(across[2 * word].words[j / 2],
                                        across[2 * word + 1].words[j / 2], j);
      }
    }
  }

  __device__ __forceinline__ void MultiplyStep(Fragment (&rows)[2],
                                               Fragment (&weights)[kWidth]) {
    RoundToTf32<T>(rows[0]), RoundToTf32<T>(rows[1]);
#pragma unroll
    for (int j = 0; j < kWidth; ++j) RoundToTf32<T>(weights[j]);
#pragma unroll
    for (int i = 0; i < 2 * kWidth; ++i) {
      const int j = i % kWidth, at = i / kWidth * 2;
      MultiplyAdd<T>(
          {rows[0][at], rows[1][at], rows[0][at + 1], rows[1][at + 1]},
          &weights[j][at], sums_[j]);
    }
  }

  const Plan& plan_;
  const Job<T>& job_;
  Operand<T> matrix_;
  int first_k_;
  float sums_[kWidth][4];
};

template <typename Out>
__device__ __forceinline__ void StoreRun(const Output& output,
                                         const Placement& place,
                                         const Chunk& run) {
  constexpr int kSize = Pack<Out>::kSize;
#pragma unroll
  for (int first = 0; first < Chunk::kSize; first += kSize) {
    const int column = place.column[0] + first;
    Pack<Out>::Round(reinterpret_cast<const float (&)[kSize]>(run.at[first]))
        .Store(OutputRow<Out>(output, place, 0) + column,
               output.columns - column);
  }
}

// Adds the warps' sums in order of depth, through shared memory.
template <typename T, int kWidth>
__device__ __forceinline__ void FinishPass(const Plan& plan, const Job<T>& job,
                                           const TileRows& rows,
                                           const ThinWarp<T, kWidth>& warp,
                                           int first_column) {
  constexpr int kColumns = 8 * kWidth;
  __shared__ __align__(
      16) float parts[kThinWarps][kChunkRows]
                     [kColumns + 4];  // Padded against bank conflicts.
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = Lane() / 4 + 8 * half;
#pragma unroll
    for (int i = 0; i < 2 * kWidth && row < job.tile.rows; ++i)
      parts[threadIdx.x / kWarpSize][row][warp.SumColumn(i)] =
          warp.SumAt(half, i);
  }
  __syncthreads();
  const bool gated = plan.gemm.transform.gated;
  const int runs = plan.tiling.pass_columns / Chunk::kSize,
            run = threadIdx.x & (runs - 1), shift = __ffs(runs) - 1;
  const int column = first_column + run * Chunk::kSize;
#pragma unroll 1
  for (int row = threadIdx.x >> shift;
       row < job.tile.rows && column < job.output.columns;
       row += blockDim.x >> shift) {
    Sums<1> sums = {};
#pragma unroll
    for (int block = 0; block < 2; ++block) {
      if (block && !gated) break;
      const int team = ((run / kWidth << gated) + block) * plan.slices;
#pragma unroll 4
      for (int slice = 0; slice < plan.slices; ++slice) {
#pragma unroll
        for (int i = 0; i < Chunk::kSize; ++i)
          sums.block[block][0].at[i] +=
              parts[team + slice][row][run % kWidth * Chunk::kSize + i];
      }
    }
    const Placement place = {{job.tile.matrix, job.tile.row + row, 1},
                             {rows.tokens + row, rows.factors + row},
                             {column, column}};
    ApplyTransform<RunLayout>(plan.gemm.transform, job.output.columns, place,
                              sums);
    job.output.is_float ? StoreRun<float>(job.output, place, sums.block[0][0])
                        : StoreRun<T>(job.output, place, sums.block[0][0]);
  }
  __syncthreads();
}

template <typename T, int kWidth>
__global__ void __launch_bounds__(kThinWarps* kWarpSize, kThinBlocksPerSm)
    ThinKernel(const __grid_constant__ Plan plan) {
  ForJobs<T, kChunkRows>(
      plan, [&](const Job<T>& job, const TileRows& rows, const int* sources) {
        ThinWarp<T, kWidth> warp(plan, job);
        AwaitPredecessor();
#pragma unroll 1
        for (int column = job.tile.column, end = job.EndColumn(plan.tiling);
             column < end; column += plan.tiling.pass_columns) {
          warp.Multiply(sources);
          FinishPass(plan, job, rows, warp, column);
          warp.column += plan.tiling.pass_columns;
        }
        if constexpr (sizeof(T) == 2 && 8 * kWidth <= kMaxShallowDepth) {
          if (plan.gemm.sequel.output.data)
            RunShallowSequel<T, kThinWarps>(plan.gemm.sequel, job, rows);
        }
      });
}

template <typename T>
void LaunchThin(Chain& chain, const Grid& grid, const Plan& plan, int width) {
  if (width == 1) return chain.Launch<ThinKernel<T, 1>>(grid, plan);
  if (width == 2) return chain.Launch<ThinKernel<T, 2>>(grid, plan);
  if (width == 4) return chain.Launch<ThinKernel<T, 4>>(grid, plan);
  chain.Launch<ThinKernel<T, Pack<T>::kSize>>(grid, plan);
}

}  // namespace jax_moe::gpu::mma

#endif  // JAX_MOE_CUDA_MMA_THIN_CUH_
