// The roles that feed the consumers: scheduler, weight loader and row loader.

#ifndef JAX_MOE_CUDA_HOPPER_PRODUCERS_CUH_
#define JAX_MOE_CUDA_HOPPER_PRODUCERS_CUH_

#include <cstddef>
#include <cstdint>

#include "cuda/async_copy.cuh"
#include "cuda/elements.cuh"
#include "cuda/hopper/pipeline.cuh"
#include "cute/arch/copy_sm90_tma.hpp"

namespace jax_moe::gpu::hopper {

// A tile is claimed this many steps before its loads begin: enough to hide the
// claim, and late enough that the last tiles go to the blocks that are free.
inline constexpr int kClaimLead = 4;

// One warp.
template <typename Size>
__device__ __forceinline__ void Schedule(Pipeline<Size>& pipe) {
  const Plan& plan = pipe.plan;
  Control& control = pipe.control;
  TileCursor cursor(plan.gemm.groups, plan.tiling);
  const unsigned clusters = gridDim.x / plan.splits;
  unsigned index = blockIdx.x / plan.splits;
  for (uint32_t wanted_phase = 0;;) {
    Tile tile;
    const bool found = cursor.Find(index, tile);
    if (found && tile.rows == 0) {
      index += clusters;
      continue;
    }
    if (!found) tile.rows = 0;
    control.tile_empty[pipe.slot.index].wait(pipe.slot.phase ^ 1);
    cursor.ListRows(plan.gemm, tile, pipe.Rows(), Lane(), kWarpSize);
    if (Lane() == 0) control.tiles[pipe.slot.index] = tile;
    control.tile_full[pipe.slot.index].arrive();
    if (!found) return;
    pipe.slot.Advance(kTileSlots);
    if (plan.gemm.tile_counter) {
      control.tile_wanted.wait(wanted_phase);
      wanted_phase ^= 1;
      if (Lane() == 0) index = clusters + atomicAdd(plan.gemm.tile_counter, 1);
      index = FromLane(0, index);
    } else {
      index += clusters;
    }
  }
}

// One thread.
template <bool kTransposed, typename Size>
__device__ __forceinline__ void LoadWeights(Pipeline<Size>& pipe) {
  using cute::TMA::CacheHintSm90;
  const Plan& plan = pipe.plan;
  const bool gated = plan.gemm.transform.gated;
  const uint64_t hint =
      static_cast<uint64_t>(plan.read_once ? CacheHintSm90::EVICT_FIRST
                                           : CacheHintSm90::EVICT_NORMAL);
  const int claim_step =
      plan.gemm.tile_counter ? max(pipe.FirstStep(1) - kClaimLead, 0) : -1;
  pipe.ForPasses([&](const Tile& tile, bool last) {
    // Blocks past the last column stay stale; their sums are never stored.
    const int blocks = min(
        CeilDiv(plan.gemm.output.columns - tile.column, kBlockColumns) << gated,
        pipe.WeightBlocks());
    pipe.FillStages([&](int step, Barrier& full) {
      if (last && step == claim_step) pipe.control.tile_wanted.arrive();
      full.arrive_and_expect_tx(blocks * kBlockBytes);
#pragma unroll
      for (int block = 0; block < 2 * Size::kConsumers; ++block) {
        if (block >= blocks) break;
        const int column = pipe.BlockColumn(tile, block), k = step * kStepDepth;
        cute::SM90_TMA_LOAD_3D::copy(
            &plan.weight_maps[block & gated],
            reinterpret_cast<uint64_t*>(&full), hint, pipe.StageWeights(block),
            kTransposed ? k : column, kTransposed ? column : k, tile.matrix);
      }
      if (plan.lookahead == 0) return;
      // Stages are few, and memory is slower to answer than they last.
#pragma unroll 1
      for (int k = (step ? step + plan.lookahead : 1) * kStepDepth;
           k <= (step + plan.lookahead) * kStepDepth && k < plan.gemm.depth;
           k += kStepDepth) {
#pragma unroll 1
        for (int block = 0; block < blocks; ++block) {
          const int column = pipe.BlockColumn(tile, block);
          cute::SM90_TMA_LOAD_3D::PREFETCH::copy(
              &plan.weight_maps[block & gated], kTransposed ? k : column,
              kTransposed ? column : k, tile.matrix);
        }
      }
    });
  });
}

// One thread. The last box may bring rows of the next group: each row's sums
// are its own, and theirs are not stored.
template <typename Size>
__device__ __forceinline__ void LoadAdjacentRows(Pipeline<Size>& pipe) {
  const Plan& plan = pipe.plan;
  pipe.ForPasses([&](const Tile& tile, bool) {
    const int rows = RoundUp(tile.rows, plan.row_box);
    pipe.FillStages([&](int step, Barrier& full) {
      full.arrive_and_expect_tx(rows * kLineBytes);
#pragma unroll 1
      for (int row = 0; row < rows; row += plan.row_box) {
        cute::SM90_TMA_LOAD_2D::copy(
            &plan.row_map, reinterpret_cast<uint64_t*>(&full),
            static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL),
            pipe.StageRows() + row * kLineBytes, step * kStepDepth,
            tile.row + row);
      }
    });
  });
}

// kGatherThreads threads, eight to a line. Each takes runs of four rows, whose
// tokens are one load: the two warps must keep pace with the tensor cores.
template <typename Size>
__device__ __forceinline__ void GatherRows(Pipeline<Size>& pipe, int thread) {
  constexpr int kRun = 4, kPassRows = kGatherThreads / 8 * kRun;
  const Gemm& gemm = pipe.plan.gemm;
  const int line = thread / 8 * kRun, pack = thread % 8;
  const uint32_t row_bytes = 2 * gemm.rows.stride;
  pipe.ForPasses([&](const Tile& tile, bool) {
    const uint4* runs =
        reinterpret_cast<const uint4*>(pipe.Rows().tokens + line);
    const uint4 first_run = line < tile.rows ? *runs : uint4{};
    pipe.FillStages([&](int step, Barrier& full) {
      const uint32_t offset = step * kLineBytes + pack * kPackBytes;
      const bool beyond = offset >= row_bytes;
      const std::byte* source =
          static_cast<const std::byte*>(gemm.rows.data) + offset;
      asm("" : "+l"(source));  // Or the sum is redone for each row.
      const uint32_t target =
          SharedAddress(pipe.StageRows()) + Swizzled(line, pack);
      const int rows = tile.rows - line;
      uint4 run = first_run;
#pragma unroll
      for (int first = 0; first < Size::kMaxRows; first += kPassRows) {
        if (first >= rows) break;
        const uint32_t tokens[kRun] = {run.x, run.y, run.z, run.w};
        if (first + kPassRows < rows) run = runs[(first + kPassRows) / kRun];
#pragma unroll
        for (int i = 0; i < kRun; ++i) {
          if (first + i >= rows) continue;
          CopyOrZeros<kPackBytes>(
              (target ^ i * kPackBytes) + (first + i) * kLineBytes,
              source + uint64_t{tokens[i]} * row_bytes, beyond);
        }
      }
      cutlass::arch::cpasync_barrier_arrive_noinc(
          reinterpret_cast<uint64_t*>(&full));
    });
  });
  asm volatile("cp.async.wait_all;" ::: "memory");
}

}  // namespace jax_moe::gpu::hopper

#endif  // JAX_MOE_CUDA_HOPPER_PRODUCERS_CUH_
