// The roles that feed the consumers: scheduler, weight loader and row loader.

#ifndef JAX_MOE_CUDA_HOPPER_PRODUCERS_CUH_
#define JAX_MOE_CUDA_HOPPER_PRODUCERS_CUH_

#include <cstddef>
#include <cstdint>

#include "cuda/async_copy.cuh"
#include "cuda/elements.cuh"
#include "cuda/hopper/pipeline.cuh"
#include "cuda/hopper/scales.cuh"
#include "cute/arch/copy_sm90_tma.hpp"

namespace jax_moe::gpu::hopper {

// One warp.
template <typename Config>
__device__ __forceinline__ void Schedule(Pipeline<Config>& pipe) {
  const Plan& plan = pipe.plan;
  Control& control = pipe.control;
  TileCursor cursor(plan.gemm.groups, plan.tiling);
  const unsigned clusters = gridDim.x >> pipe.SplitBits();
  unsigned index = blockIdx.x >> pipe.SplitBits();
  for (uint32_t wanted_phase = 0;;) {
    Tile tile;
    const bool found = cursor.Find(index, tile);
    if (found && tile.rows == 0) {
      index += clusters;
      continue;
    }
    if (!found) tile.rows = 0;
    if (Config::kScaled && found) PrefetchScales(pipe, tile);
    control.tile_empty[pipe.slot.index].wait(pipe.slot.phase ^ 1);
    cursor.ListRows(plan.gemm, tile, pipe.Rows(), plan.token_step);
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
__device__ __forceinline__ void PrefetchWeights(const Gemm& gemm, int bytes) {
  const Matrices& stack = gemm.weights[0];
  const int64_t layer = HeldExperts(gemm.groups.window).Matrix(0) *
                        stack.matrix_stride * gemm.WeightUnitBytes();
  const std::byte* share = static_cast<const std::byte*>(stack.data) + layer +
                           int64_t{blockIdx.x} * bytes;
#pragma unroll 1
  for (int at = 0; at < bytes; at += kPrefetchUnit) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(share + at),
                 "n"(kPrefetchUnit));
  }
}

template <bool kTransposed, typename Config>
__device__ __forceinline__ void LoadWeightBlock(Pipeline<Config>& pipe,
                                                const CUtensorMap& map,
                                                int block, const Tile& tile,
                                                int k, int column,
                                                Barrier& full) {
  using cute::TMA::CacheHintSm90;
  cute::SM90_TMA_LOAD_3D::copy(
      &map, reinterpret_cast<uint64_t*>(&full),
      static_cast<uint64_t>(pipe.plan.read_once ? CacheHintSm90::EVICT_FIRST
                                                : CacheHintSm90::EVICT_NORMAL),
      pipe.StageWeights(block), kTransposed ? k : column,
      kTransposed ? column : k, tile.matrix);
}

// One thread.
template <bool kTransposed, typename Config>
__device__ __forceinline__ void LoadWeightStep(Pipeline<Config>& pipe,
                                               const Tile& tile, bool last_pass,
                                               int step, Barrier& full) {
  const Plan& plan = pipe.plan;
  const bool gated = plan.gemm.transform.gated;
  if (last_pass && step == plan.claim_step) pipe.control.tile_wanted.arrive();
  // Blocks past the last column stay stale; their sums are never stored.
  const int blocks = min(
      CeilDiv<unsigned>(plan.gemm.output.columns - tile.column, kBlockColumns)
          << gated,
      pipe.WeightBlocks());
  full.arrive_and_expect_tx(blocks * Config::kWeightBlockBytes);
#pragma unroll
  for (int block = 0; block < 2 * Config::kConsumers; ++block) {
    if (block >= blocks) break;
    LoadWeightBlock<kTransposed>(
        pipe, plan.weight_maps[block & gated], block, tile,
        step * Config::kWeightLineBytes / (Config::kScaled ? 1 : 2),
        pipe.BlockColumn(tile, block), full);
  }
}

template <bool kTransposed, typename Config>
__device__ __forceinline__ void LoadSequelStep(Pipeline<Config>& pipe,
                                               const Tile& tile, int step,
                                               Barrier& full) {
  full.arrive_and_expect_tx(2 * kBlockBytes);
#pragma unroll
  for (int block = 0; block < 2; ++block) {
    LoadWeightBlock<kTransposed>(pipe, pipe.plan.sequel_map, block, tile,
                                 tile.column,
                                 (2 * step + block) * kBlockColumns, full);
  }
}

template <bool kTransposed, typename Config>
__device__ __forceinline__ void LoadWeights(Pipeline<Config>& pipe) {
  pipe.ForPasses([&](const Tile& tile, bool last) {
    pipe.FillStages(pipe.Steps(), [&](int step, Barrier& full) {
      LoadWeightStep<kTransposed>(pipe, tile, last, step, full);
    });
  });
}

// One thread. The last box may bring rows of the next group: each row's sums
// are its own, and theirs are not stored.
template <typename Config>
__device__ __forceinline__ void LoadAdjacentRows(Pipeline<Config>& pipe) {
  const Plan& plan = pipe.plan;
  pipe.ForPasses([&](const Tile& tile, bool) {
    const int rows = RoundUp(tile.rows, plan.row_box);
    pipe.FillStages(pipe.Steps(), [&](int step, Barrier& full) {
      full.arrive_and_expect_tx(rows * Config::kRowLines * kLineBytes);
#pragma unroll 1
      for (int row = 0; row < rows; row += plan.row_box) {
#pragma unroll
        for (int line = 0; line < Config::kRowLines; ++line) {
          cute::SM90_TMA_LOAD_2D::copy(
              &plan.row_map, reinterpret_cast<uint64_t*>(&full),
              static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL),
              pipe.StageRows() + line * pipe.RowLinesBytes() + row * kLineBytes,
              (step * Config::kRowLines + line) *
                  (8 * kLineBytes / Config::kRowBits),
              tile.row + row);
        }
      }
    });
  });
}

// kGatherThreads threads, eight to a line. Each takes runs of four rows, whose
// places are one load: three warps must keep pace with the tensor cores. One of
// them loads the weights too.
template <bool kTransposed, typename Config>
__device__ __forceinline__ void GatherRows(Pipeline<Config>& pipe, int thread) {
  constexpr int kRun = kListedRun, kPassRows = kGatherThreads / 8 * kRun;
  const Gemm& gemm = pipe.plan.gemm;
  const int line = thread / 8 * kRun, pack = thread % 8;
  const bool last_warp = FromLane(0, thread) ==
                         kGatherThreads - kWarpSize;  // It has the fewest rows.
  const uint32_t row_bytes = gemm.depth * (Config::kRowBits / 8);
  pipe.ForPasses([&](const Tile& tile, bool last) {
    const uint4* runs =
        reinterpret_cast<const uint4*>(pipe.Rows().tokens + line);
    pipe.FillStages(pipe.Steps(), [&](int step, Barrier& full) {
      if (last_warp && cute::elect_one_sync())
        LoadWeightStep<kTransposed>(pipe, tile, last, step, full);
      const uint32_t offset =
          step * Config::kRowLines * kLineBytes + pack * kPackBytes;
      const std::byte* source =
          static_cast<const std::byte*>(gemm.rows.data) + offset;
      asm("" : "+l"(source));  // Or the sum is redone for each row.
      const uint32_t target =
          SharedAddress(pipe.StageRows()) + Swizzled(line, pack);
      const int rows = tile.rows - line;
#pragma unroll
      for (int first = 0; first < Config::kMaxRows; first += kPassRows) {
        if (first >= rows) break;
        const uint4 run = runs[first / kRun];
        const uint32_t packs[kRun] = {run.x, run.y, run.z, run.w};
        const std::byte* sources[kRun];
#pragma unroll
        for (int i = 0; i < kRun; ++i)
          sources[i] = pipe.AfterPacks(source, packs[i]);
#pragma unroll
        for (int j = 0; j < Config::kRowLines; ++j) {
#pragma unroll
          for (int i = 0; i < kRun; ++i) {
            CopyOrZeros<kPackBytes>((target ^ i * kPackBytes) +
                                        (first + i) * kLineBytes +
                                        j * pipe.RowLinesBytes(),
                                    sources[i] + j * kLineBytes,
                                    offset + j * kLineBytes >= row_bytes);
          }
        }
      }
      cutlass::arch::cpasync_barrier_arrive_noinc(
          reinterpret_cast<uint64_t*>(&full));
    });
    if (!pipe.TakesSequel()) return;
    pipe.FillStages(pipe.SequelSteps(), [&](int step, Barrier& full) {
      if (last_warp && cute::elect_one_sync())
        LoadSequelStep<kTransposed>(pipe, tile, step, full);
      cutlass::arch::cpasync_barrier_arrive_noinc(
          reinterpret_cast<uint64_t*>(&full));
    });
  });
  asm volatile("cp.async.wait_all;" ::: "memory");
}

}  // namespace jax_moe::gpu::hopper

#endif  // JAX_MOE_CUDA_HOPPER_PRODUCERS_CUH_
