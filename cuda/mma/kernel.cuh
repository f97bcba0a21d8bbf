// The grouped GEMM on mma.sync: four warps load, multiply and store each tile
// together. It serves every card from sm_80 on, and on Hopper what TMA cannot
// address and float32.

#ifndef JAX_MOE_CUDA_MMA_KERNEL_CUH_
#define JAX_MOE_CUDA_MMA_KERNEL_CUH_

#include <cstddef>
#include <cstdint>

#include "cuda/clear.cuh"
#include "cuda/epilogue.cuh"
#include "cuda/launch.cuh"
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

template <typename T>
struct Job {
  Tile tile;
  Operands<T> operands;
  Output output;
};

template <typename T>
__device__ __forceinline__ bool FindInGroups(const Gemm& gemm,
                                             TileCursor& cursor, unsigned index,
                                             Job<T>& job) {
  if (!cursor.Find(index, job.tile)) return false;
  const auto matrix = [&](const Matrices& stack) {
    return static_cast<const T*>(stack.data) +
           job.tile.matrix * stack.matrix_stride;
  };
  job.operands = {.weights = {matrix(gemm.weights[0]),
                              matrix(gemm.weights[gemm.transform.gated])},
                  .weight_stride = gemm.weights[0].row_stride,
                  .rows = static_cast<const T*>(gemm.rows.data),
                  .row_stride = gemm.rows.stride,
                  .depth = gemm.depth,
                  .columns = gemm.output.columns};
  job.output = gemm.output;
  return true;
}

template <typename T>
__device__ __forceinline__ bool FindInProducts(const Plan& plan, unsigned index,
                                               Job<T>& job) {
  if (index >= plan.product_tiles) return false;
  const ListedProduct* list = plan.list ? plan.list : plan.inline_list;
  // The lanes probe evenly spaced entries, and then those between two of them.
  int found = 0;
  for (int count = plan.products; count > 1;) {
    const int spacing = CeilDiv(count, kWarpSize), probe = Lane() * spacing;
    const int passed =
        __popc(__ballot_sync(
            kAllLanes,
            probe < count && list[found + probe].first_tile <= index)) -
        1;
    found += passed * spacing;
    count = min(spacing, count - passed * spacing);
  }
  const auto [product, first_tile] = list[found];
  const Tiling tiling = {plan.tiling.rows, plan.tiling.columns,
                         CeilDiv(product.out, plan.tiling.columns)};
  job.tile = TileOfGroup(tiling, product.rows, index - first_tile);
  job.operands = {
      .weights = {static_cast<const T*>(product.rhs),
                  static_cast<const T*>(product.rhs)},
      .weight_stride = plan.gemm.transposed ? product.in : product.out,
      .rows = static_cast<const T*>(product.lhs),
      .row_stride = product.in,
      .depth = product.in,
      .columns = product.out};
  job.output = {.data = product.result,
                .stride = product.out,
                .columns = product.out,
                .is_float = plan.gemm.output.is_float};
  return true;
}

template <typename T, typename Size>
__device__ __forceinline__ void Multiply(const Gemm& gemm, const Job<T>& job,
                                         const int (&columns)[2],
                                         const int* tokens, std::byte* shared,
                                         Sums<Size::kChunks>& sums) {
  constexpr int kStages = Size::kStages,
                kStepDepth = Size::kSlices * kLineValues<T>;
  const int steps = CeilDiv(job.operands.depth, kStepDepth);
  const auto stage = [&](unsigned step) {
    return shared + step % kStages * Size::kStageBytes;
  };
  const auto load_weights = [&](int step) {
#pragma unroll
    for (int block = 0; block < 2; ++block)
      LoadWeights<T, Size>(job.operands, gemm.transposed, block, columns[block],
                           step * kStepDepth, stage(step));
  };
#pragma unroll 1
  for (int step = 0; step < min(steps, kStages - 1); ++step) load_weights(step);
  AwaitPredecessor();
#pragma unroll 1
  for (int step = 1 - kStages; step < steps; ++step) {
    if (step >= 0) cute::cp_async_wait<kStages - 2>();
    __syncthreads();
    if (const int ahead = step + kStages - 1; ahead < steps) {
      if (step >= 0) load_weights(ahead);
      LoadRows<T, Size>(job.operands, job.tile, tokens, ahead * kStepDepth,
                        stage(ahead));
    }
    cute::cp_async_fence();
    if (step < 0) continue;
    const int slice = threadIdx.x / kWarpSize % Size::kSlices;
    const std::byte* lines =
        stage(step) + 2 * kBlockBytes + slice * Size::kMaxRows * kLineBytes;
    if (sizeof(T) == 4 && gemm.full_precision) {
      MultiplyExactly(stage(step), gemm.transposed, lines, job.tile.rows, sums);
    } else {
      MultiplyOnTensorCores<T>(stage(step), gemm.transposed, lines,
                               job.tile.rows, sums);
    }
  }
  __syncthreads();  // The stages are free.
}

// Leaves the total of the four warps' sums in the first.
template <int kChunks>
__device__ __forceinline__ void AddSlices(std::byte* shared,
                                          Sums<kChunks>& sums) {
  constexpr int kValues = 2 * kChunks * Chunk::kSize;
  const auto value = [&](int i) -> float& {
    return sums.block[i % 2][i / 2 / Chunk::kSize].at[i / 2 % Chunk::kSize];
  };
  float* mine = reinterpret_cast<float*>(shared) + threadIdx.x;
#pragma unroll
  for (int i = 0; i < kValues; ++i) mine[i * kGroupThreads] = value(i);
  __syncthreads();
  if (threadIdx.x >= kWarpSize) return;
#pragma unroll
  for (int other = kWarpSize; other < kGroupThreads; other += kWarpSize) {
#pragma unroll
    for (int i = 0; i < kValues; ++i)
      value(i) += mine[i * kGroupThreads + other];
  }
}

template <typename T, typename Size>
__device__ __forceinline__ void RunTile(const Gemm& gemm, const Job<T>& job,
                                        const TileRows& rows,
                                        std::byte* shared) {
  const Tile& tile = job.tile;
  const int blocks = gemm.transform.gated ? 1 : 2;
  const int columns[2] = {tile.column,
                          tile.column + (blocks - 1) * Size::kColumns};
  Sums<Size::kChunks> sums = {};
  Multiply<T, Size>(gemm, job, columns,
                    gemm.rows.gather ? rows.tokens : nullptr, shared, sums);
  if constexpr (Size::kSlices > 1) {
    AddSlices(shared, sums);
    if (threadIdx.x >= kWarpSize) return;
  }
  const int warp_column = threadIdx.x / kWarpSize * kWarpColumns;
  const Placement place = {
      tile, rows, {columns[0] + warp_column, columns[1] + warp_column}};
  ApplyTransform(gemm.transform, job.output.columns, place, sums);
  if (sizeof(T) == 4 || job.output.is_float)
    return StoreDirectly<float>(job.output, place, blocks, sums);
  if constexpr (sizeof(T) == 2 && Size::kSlices > 1) {
    StoreDirectly<T>(job.output, place, blocks, sums);
  } else if constexpr (sizeof(T) == 2) {
    constexpr int kStagingBytes = Size::kMaxRows * kLineBytes;
    static_assert(2 * kStagingBytes <= Size::kStageBytes);
#pragma unroll
    for (int block = 0; block < 2; ++block) {
      if (block < blocks)
        StageBlock<T, MovmatrixTransposer>(sums.block[block], tile.rows,
                                           shared + block * kStagingBytes);
    }
    __syncthreads();
    for (int block = 0; block < blocks; ++block) {
      CopyStaged<T>(job.output, place, tile.column + block * kBlockColumns, 0,
                    shared + block * kStagingBytes);
    }
  }
}

template <typename T, typename Size>
__global__ void __launch_bounds__(kGroupThreads)
    GemmKernel(const __grid_constant__ Plan plan) {
  extern __shared__ __align__(kLineBytes) std::byte shared[];
  __shared__ int tokens[Size::kMaxRows];
  __shared__ float factors[Size::kMaxRows];
  const Gemm& gemm = plan.gemm;
  if (gemm.await_groups) AwaitPredecessor();
  AdmitSuccessor();
  if (gemm.output.clear_rest)
    ClearRest(gemm, threadIdx.x / kWarpSize * gridDim.x + blockIdx.x,
              4 * gridDim.x);
  TileCursor cursor(gemm.groups, plan.tiling);
  for (unsigned index = blockIdx.x;; index += gridDim.x) {
    Job<T> job;
    if (!(plan.products ? FindInProducts(plan, index, job)
                        : FindInGroups(gemm, cursor, index, job)))
      break;
    if (job.tile.rows == 0) continue;
    cursor.ListRows(gemm, job.tile, {tokens, factors}, threadIdx.x,
                    kGroupThreads);
    RunTile<T, Size>(gemm, job, {tokens, factors}, shared);
    __syncthreads();
  }
  AwaitPredecessor();  // A block with no tile has not yet.
}

template <typename T, typename Size>
void Launch(Chain& chain, const Grid& grid, const Plan& plan) {
  chain.Launch<GemmKernel<T, Size>>(grid, plan);
}

}  // namespace jax_moe::gpu::mma

#endif  // JAX_MOE_CUDA_MMA_KERNEL_CUH_
