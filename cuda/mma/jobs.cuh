// Deals tiles out to blocks, from groups or from a list of products.

#ifndef JAX_MOE_CUDA_MMA_JOBS_CUH_
#define JAX_MOE_CUDA_MMA_JOBS_CUH_

#include <cstddef>
#include <cstdint>

#include "cuda/clear.cuh"
#include "cuda/launch.cuh"
#include "cuda/mma/plan.h"
#include "cuda/tiles.cuh"

namespace jax_moe::gpu::mma {

// A matrix whose rows are contiguous.
template <typename T>
struct Operand {
  Operand() = default;

  __device__ __forceinline__ Operand(const void* data, int64_t stride,
                                     int row_length)
      : data(static_cast<const std::byte*>(data)),
        stride_bytes(stride * sizeof(T)),
        alignment(reinterpret_cast<uintptr_t>(data) | stride_bytes |
                  row_length * sizeof(T)) {}

  __device__ __forceinline__ const std::byte* At(uint32_t row,
                                                 uint32_t column) const {
    return data + uint64_t{row} * stride_bytes + column * sizeof(T);
  }

  __device__ __forceinline__ Operand From(uint32_t row, uint32_t column) const {
    Operand rest = *this;
    rest.data = At(row, column);
    asm("" : "+l"(rest.data));  // Or the sum is redone for each pack.
    return rest;
  }

  // Rows padded to whole packs are ragged only at their `length`.
  __device__ __forceinline__ uint32_t AlignmentUpTo(int end, int length) const {
    return end <= length ? reinterpret_cast<uintptr_t>(data) | stride_bytes
                         : alignment;
  }

  const std::byte* data;
  uint32_t stride_bytes;
  uint32_t alignment;  // Its lowest bit divides every row's start and end.
};

template <typename T>
struct Operands {
  Operand<T> weights[2];  // Each block's matrix.
  Operand<T> rows;
  int depth;
  int columns;
};

template <typename T>
struct Job {
  __device__ __forceinline__ int EndColumn(const Tiling& tiling) const {
    return tile.column + min(tiling.columns, output.columns - tile.column);
  }

  Tile tile;
  Operands<T> operands;
  Output output;
};

template <typename T>
__device__ __forceinline__ Operand<T> MatrixOf(const Matrices& stack,
                                               const Tile& tile,
                                               int row_length) {
  return Operand<T>(
      static_cast<const T*>(stack.data) + tile.matrix * stack.matrix_stride,
      stack.row_stride, row_length);
}

template <typename T>
__device__ __forceinline__ bool FindInGroups(const Gemm& gemm,
                                             TileCursor& cursor, unsigned index,
                                             Job<T>& job) {
  if (!cursor.Find(index, job.tile)) return false;
  const int columns = gemm.output.columns;
  const auto matrix = [&](const Matrices& stack) {
    return MatrixOf<T>(stack, job.tile, gemm.transposed ? gemm.depth : columns);
  };
  job.operands = {
      {matrix(gemm.weights[0]), matrix(gemm.weights[gemm.transform.gated])},
      Operand<T>(gemm.rows.data, gemm.rows.stride, gemm.depth),
      gemm.depth,
      columns};
  job.output = gemm.output;
  return true;
}

template <typename T>
__device__ __forceinline__ bool FindInProducts(const Plan& plan, unsigned index,
                                               Job<T>& job) {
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
  job.tile = TileOfGroup(plan.tiling,
                         CeilDiv<unsigned>(product.out, plan.tiling.columns),
                         product.rows, index - first_tile);
  const int stride = plan.gemm.transposed ? product.in : product.out;
  job.operands.weights[0] = job.operands.weights[1] =
      Operand<T>(product.rhs, stride, stride);
  job.operands.rows = Operand<T>(product.lhs, product.in, product.in);
  job.operands.depth = product.in, job.operands.columns = product.out;
  job.output = {.data = product.result,
                .stride = product.out,
                .columns = product.out,
                .is_float = plan.gemm.output.is_float};
  return true;
}

// Calls `function` for each of the block's tiles, with the job, its rows, and
// each row's place in the operand. One warp finds them, and they stay in shared
// memory, out of the way of the sums. `function` awaits the predecessor.
template <typename T, int kMaxRows, typename Function>
__device__ __forceinline__ void ForJobs(const Plan& plan, Function function) {
  __shared__ Job<T> job;
  __shared__ TileCursor::Place place;
  __shared__ bool exists;
  __shared__ int tokens[kMaxRows], sources[kMaxRows];
  __shared__ float factors[kMaxRows];
  const Gemm& gemm = plan.gemm;
  const int warp = threadIdx.x / kWarpSize;
  if (gemm.await_groups) AwaitPredecessor();
  AdmitSuccessor();
  const Output& last =
      gemm.sequel.output.data ? gemm.sequel.output : gemm.output;
  if (last.clear_rest && warp > 0)
    ClearRest(gemm.groups, last, (warp - 1) * gridDim.x + blockIdx.x,
              (blockDim.x / kWarpSize - 1) * gridDim.x);
#pragma unroll 1
  for (unsigned index = blockIdx.x; index < plan.max_tiles;
       index += gridDim.x) {
    if (warp == 0) {
      TileCursor cursor(gemm.groups, plan.tiling,
                        index == blockIdx.x ? TileCursor::Place{} : place);
      Job<T> found;
      const bool any = plan.products ? FindInProducts(plan, index, found)
                                     : FindInGroups(gemm, cursor, index, found);
      __syncwarp();
      if (Lane() == 0) job = found, place = cursor.place, exists = any;
      if (any) {
        cursor.ListRows(gemm, found.tile, {tokens, factors});
#pragma unroll 1
        for (int row = Lane(); row < found.tile.rows; row += kWarpSize)
          sources[row] = gemm.rows.gather ? tokens[row] : found.tile.row + row;
      }
    }
    __syncthreads();
    if (!exists) break;
    if (job.tile.rows > 0) function(job, TileRows{tokens, factors}, sources);
    if (index + gridDim.x < plan.max_tiles) __syncthreads();
  }
  AwaitPredecessor();  // A block with no tile has not yet.
}

}  // namespace jax_moe::gpu::mma

#endif  // JAX_MOE_CUDA_MMA_JOBS_CUH_
