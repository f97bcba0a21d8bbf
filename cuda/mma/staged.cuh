// Staged tiles: four warps load through shared memory, multiply and store each
// pass together. They serve every card from sm_80 on, and on Hopper float32 and
// what TMA cannot address.

#ifndef JAX_MOE_CUDA_MMA_STAGED_CUH_
#define JAX_MOE_CUDA_MMA_STAGED_CUH_

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "cuda/epilogue.cuh"
#include "cuda/mma/coded.cuh"
#include "cuda/mma/decode.cuh"
#include "cuda/mma/jobs.cuh"
#include "cuda/mma/loads.cuh"
#include "cuda/mma/multiply.cuh"
#include "cuda/mma/plan.h"
#include "cute/arch/copy_sm80.hpp"

namespace jax_moe::gpu::mma {

struct MovmatrixTransposer {
  __device__ __forceinline__ static void Store(const uint32_t (&pairs)[4],
                                               std::byte* lines, int pack) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      uint32_t transposed;
      cute::SM75_U32x1_MOVM_T::copy(pairs[i], transposed);
      reinterpret_cast<uint32_t*>(
          lines + Swizzled(i / 2 * 8 + Lane() / 4, pack + i % 2))[Lane() % 4] =
          transposed;
    }
  }
};

// How a stage is multiplied. `Publish` comes between a thread's copies and the
// barrier; `Step` calls `load_ahead` where that overlaps best.
template <typename T>
struct OnMmaSync {
  __device__ __forceinline__ static void Publish() {}

  template <int kChunks, typename Load>
  __device__ __forceinline__ static void Step(const Gemm& gemm,
                                              const std::byte* stage, int rows,
                                              Sums<kChunks>& sums,
                                              Load load_ahead) {
    load_ahead();
    const std::byte* lines = stage + 2 * kBlockBytes;
    constexpr int kGrain = kChunks > 2 ? 2 : 1;
    if (sizeof(T) == 4 && gemm.full_precision) {
      MultiplyExactly(stage, gemm.transposed, lines, rows, sums);
    } else if (gemm.transposed) {
      MultiplyOnTensorCores<T, true, kGrain>(stage, lines, rows, sums);
    } else {
      MultiplyOnTensorCores<T, false, kGrain>(stage, lines, rows, sums);
    }
  }
};

template <typename T, typename Size, typename Math, typename Weights>
__device__ __forceinline__ void Multiply(const Gemm& gemm, const Job<T>& job,
                                         const int (&columns)[2],
                                         const int* sources, std::byte* shared,
                                         Sums<Size::kChunks>& sums) {
  constexpr int kAhead = Size::kStages - 1;
  const int rows = job.tile.rows;
  const auto stage = [&](unsigned step) {
    return shared + step % Size::kStages * Size::kStageBytes;
  };
  Weights weights(gemm, job, columns);
  const int steps =
      CeilDiv<unsigned>(job.operands.depth, weights.row_lines * kLineValues<T>);
#pragma unroll 1
  for (int step = 0; step < min(steps, kAhead); ++step)
    weights.Load(step, stage(step));
  RowLoader<T, Size::kChunks> row_loader(job, sources);
  const auto load_rows = [&](int step) {
#pragma unroll 1
    for (int line = 0; line < weights.row_lines; ++line) {
      row_loader.Load(
          step * weights.row_lines + line,
          stage(step) + 2 * kBlockBytes + line * Size::kMaxRows * kLineBytes);
    }
  };
  AwaitPredecessor();
#pragma unroll 1
  for (int step = 0; step < kAhead; ++step) {
    if (step < steps) load_rows(step);
    cute::cp_async_fence();
  }
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    cute::cp_async_wait<kAhead - 1>();
    Math::Publish();
    __syncthreads();
    Math::Step(gemm, stage(step), rows, sums, [&] {
      const int ahead = step + kAhead;
      if (ahead < steps) weights.Load(ahead, stage(ahead)), load_rows(ahead);
      cute::cp_async_fence();
    });
  }
  __syncthreads();  // The stages are free.
}

template <typename T, typename Size, typename Math, typename Weights>
__device__ __forceinline__ void RunPass(const Gemm& gemm, const Job<T>& job,
                                        int column, const TileRows& rows,
                                        const int* sources, std::byte* shared) {
  const int blocks = gemm.transform.gated ? 1 : 2;
  const int columns[2] = {column, column + (blocks - 1) * kBlockColumns};
  Sums<Size::kChunks> sums = {};
  Multiply<T, Size, Math, Weights>(gemm, job, columns, sources, shared, sums);
  const int warp_column = threadIdx.x / kWarpSize * kWarpColumns;
  const Placement place = {
      job.tile, rows, {columns[0] + warp_column, columns[1] + warp_column}};
  ApplyTransform<FragmentLayout>(gemm.transform, job.output.columns, place,
                                 sums);
  if (sizeof(T) == 4 || job.output.is_float)
    return StoreDirectly<float, Size::kMaxRows>(job.output, place, blocks,
                                                sums);
  if constexpr (sizeof(T) == 2) {
    constexpr int kStagingBytes = Size::kMaxRows * kLineBytes;
    static_assert(2 * kStagingBytes <= Size::kStageBytes);
#pragma unroll
    for (int block = 0; block < 2; ++block) {
      if (block < blocks)
        StageBlock<T, MovmatrixTransposer>(sums.block[block], job.tile.rows,
                                           shared + block * kStagingBytes);
    }
    __syncthreads();
    for (int block = 0; block < blocks; ++block) {
      CopyStaged<T>(job.output, place, column + block * kBlockColumns, 0,
                    shared + block * kStagingBytes);
    }
  }
}

template <typename T, typename Size, typename Math,
          typename Weights = WeightLoader<T>>
__global__ void __launch_bounds__(kGroupThreads)
    StagedKernel(const __grid_constant__ Plan plan) {
  extern __shared__ __align__(kSwizzleBytes) std::byte shared[];
  ForJobs<T, Size::kMaxRows>(
      plan, [&](const Job<T>& job, const TileRows& rows, const int* sources) {
#pragma unroll 1
        for (int column = job.tile.column, end = job.EndColumn(plan.tiling);
             column < end; column += plan.tiling.pass_columns) {
          if (column > job.tile.column) __syncthreads();
          RunPass<T, Size, Math, Weights>(plan.gemm, job, column, rows, sources,
                                          shared);
        }
      });
}

template <typename T, typename Size>
void LaunchStaged(Chain& chain, const Grid& grid, const Plan& plan) {
  if (plan.gemm.quantized()) {
    if constexpr (sizeof(T) == 2 && Size::kMaxRows == Short::kMaxRows) {
      return chain.Launch<StagedKernel<T, Coded, OnCodes<T>, CodeLoader<T>>>(
          {grid.blocks, grid.threads, Coded::kStages * Coded::kStageBytes},
          plan);
    } else {
      // Decoding waits for its loads, so more blocks serve better than more
      // stages.
      using Lean = StagedSize<Size::kMaxRows, 2>;
      return chain
          .Launch<StagedKernel<T, Lean, OnMmaSync<T>, WeightDecoder<T>>>(
              {grid.blocks, grid.threads,
               std::min(grid.shared_bytes, Lean::kStages * Lean::kStageBytes)},
              plan);
    }
  }
  chain.Launch<StagedKernel<T, Size, OnMmaSync<T>>>(grid, plan);
}

}  // namespace jax_moe::gpu::mma

#endif  // JAX_MOE_CUDA_MMA_STAGED_CUH_
