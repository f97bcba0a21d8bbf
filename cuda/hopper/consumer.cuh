// The role that multiplies: four warps, two weight blocks.

#ifndef JAX_MOE_CUDA_HOPPER_CONSUMER_CUH_
#define JAX_MOE_CUDA_HOPPER_CONSUMER_CUH_

#include <cooperative_groups.h>

#include <cstddef>
#include <cstdint>

#include "cuda/epilogue.cuh"
#include "cuda/hopper/pipeline.cuh"
#include "cuda/hopper/wgmma.cuh"
#include "cute/arch/copy_sm90.hpp"
#include "cute/arch/copy_sm90_tma.hpp"

namespace jax_moe::gpu::hopper {

struct StmatrixTransposer {
  __device__ __forceinline__ static void Store(const uint32_t (&pairs)[4],
                                               std::byte* lines, int pack) {
    std::byte* target =
        lines + Swizzled(Lane() / 16 * 8 + Lane() % 8, pack + Lane() / 8 % 2);
    cute::SM90_U16x8_STSM_T::copy(pairs[0], pairs[1], pairs[2], pairs[3],
                                  *reinterpret_cast<cute::uint128_t*>(target));
  }
};

template <typename T, bool kTransposed, typename Size>
class Consumer {
 public:
  __device__ __forceinline__ Consumer(Pipeline<Size>& pipe, int index)
      : pipe_(pipe), plan_(pipe.plan), index_(index) {}

  __device__ __forceinline__ void Run() {
    const Gemm& gemm = plan_.gemm;
    uint32_t passes = 0;
    pipe_.ForPasses([&](const Tile& tile, bool) {
      if (pipe_.TakeTurns()) {
        const uint32_t pass = passes++;
        if (pass % 2 != index_)
          return pipe_.stage.Skip(pipe_.Steps(), plan_.layout.stages);
        if (pass > 0) pipe_.control.turn[index_].wait((pass - 1) / 2 % 2);
      }
      if (Column(tile, 0) >= gemm.output.columns) return SkipPass();
      Sums<kChunks> sums;
      Multiply<1>(FromLane(0, CeilDiv(tile.rows, kChunkRows)), sums);
      const bool split = Size::kConsumers == 1 && plan_.splits > 1;
      if (split) GatherSplits(tile.rows, sums);
      if (!split || pipe_.Split() == 0) {
        const int warp_column =
            threadIdx.x % kGroupThreads / kWarpSize * kWarpColumns;
        const Placement place = {
            tile,
            pipe_.Rows(),
            {Column(tile, 0) + warp_column, Column(tile, 1) + warp_column}};
        ApplyTransform<FragmentLayout>(gemm.transform, gemm.output.columns,
                                       place, sums);
        Store(place, sums);
      }
      if (split) cute::cluster_wait();  // Shared memory outlives its readers.
    });
    cute::tma_store_wait<0>();
  }

 private:
  static constexpr int kChunks = Size::kMaxRows / kChunkRows;

  __device__ __forceinline__ int Column(const Tile& tile, int block) const {
    return pipe_.BlockColumn(tile, FirstBlock() + block);
  }

  __device__ __forceinline__ int FirstBlock() const {
    return pipe_.TakeTurns() ? 0 : 2 * index_;
  }

  __device__ __forceinline__ void SyncWarps() const {
    cutlass::arch::NamedBarrier::sync(kGroupThreads, index_);
  }

  __device__ __forceinline__ void AwaitStage() const {
    pipe_.control.stage_full[pipe_.stage.index].wait(pipe_.stage.phase);
  }

  __device__ __forceinline__ void Release(int stage) const {
    if (Lane() == 0) pipe_.control.stage_empty[stage].arrive();
  }

  __device__ __forceinline__ void SkipPass() {
    for (int steps = pipe_.Steps(); steps > 0; --steps) {
      AwaitStage();
      __syncwarp();
      Release(pipe_.stage.index);
      pipe_.stage.Advance(plan_.layout.stages);
    }
  }

  // wgmma's width is part of the instruction, so each height has its own loop.
  template <int kUsed>
  __device__ __forceinline__ void Multiply(int chunks, Sums<kChunks>& sums) {
    if constexpr (kUsed < kChunks) {
      if (chunks > kUsed) return Multiply<kUsed + 1>(chunks, sums);
    }
    const int steps = pipe_.Steps();
    int previous = -1, step = 0;
#pragma unroll 1
    do {
      AwaitStage();
      // cp.async writes through the generic proxy, and wgmma reads through the
      // other.
      if (plan_.gemm.rows.gather) cutlass::arch::fence_view_async_shared();
      MultiplyStep<T, kTransposed, kUsed>(
          Lines(pipe_.StageWeights(FirstBlock())), Lines(pipe_.StageRows()),
          step > 0, sums);
      cute::warpgroup_wait<1>();
      if (step > 0) Release(previous);
      previous = pipe_.stage.index;
      pipe_.stage.Advance(plan_.layout.stages);
    } while (++step < steps);
    if (pipe_.TakeTurns() && Lane() == 0)
      pipe_.control.turn[index_ ^ 1].arrive();
    AwaitSums<kUsed>(sums);
    Release(previous);
  }

  // The cluster's first block adds the others' sums to its own, in rank order.
  // A cluster has one tile, so the stages are free to hold them. The producers
  // have exited or soon will, which counts as arriving at the cluster barrier.
  __device__ __forceinline__ void GatherSplits(int rows, Sums<kChunks>& sums) {
    float4* mine =
        reinterpret_cast<float4*>(pipe_.shared) + threadIdx.x % kGroupThreads;
    const auto quads = [&](auto function) {
      sums.ForChunks(rows, [&](int chunk) {
#pragma unroll
        for (int i = 0; i < 4; ++i)
          function((4 * chunk + i) * kGroupThreads,
                   &sums.block[i / 2][chunk].at[i % 2 * 4]);
      });
    };
    if (pipe_.Split() > 0) {
      SyncWarps();
      quads([&](int at, const float* sum) {
        mine[at] = {sum[0], sum[1], sum[2], sum[3]};
      });
    }
    cute::cluster_sync();
    if (pipe_.Split() == 0) {
      for (int rank = 1; rank < plan_.splits; ++rank) {
        const float4* theirs =
            cooperative_groups::cluster_group::map_shared_rank(mine, rank);
        quads([&](int at, float* sum) {
          const float4 part = theirs[at];
          sum[0] += part.x, sum[1] += part.y, sum[2] += part.z,
              sum[3] += part.w;
        });
      }
    }
    cute::cluster_arrive();
  }

  // Whole chunks of adjacent rows leave by TMA, while the next tile is under
  // way.
  __device__ __forceinline__ void Store(const Placement& place,
                                        const Sums<kChunks>& sums) {
    const Output& output = plan_.gemm.output;
    const Tile& tile = place.tile;
    const int blocks = plan_.gemm.transform.gated ? 1 : 2;
    if (output.is_float) return StoreFloats(output, place, blocks, sums);
    const int tma_rows =
        plan_.store_by_tma ? tile.rows / kChunkRows * kChunkRows : 0;
    std::byte* staging = pipe_.shared + plan_.layout.staging_offset +
                         index_ * plan_.tiling.rows * kLineBytes;
#pragma unroll
    for (int block = 0; block < 2; ++block) {
      const int column = Column(tile, block);
      if (block >= blocks || column >= output.columns) break;
      cute::tma_store_wait<0>();
      SyncWarps();
      StageBlock<T, StmatrixTransposer>(sums.block[block], tile.rows, staging);
      cute::tma_store_fence();
      SyncWarps();
      if (Lane() == 0) {
#pragma unroll 1
        for (int row = threadIdx.x % kGroupThreads / kWarpSize * kChunkRows;
             row < tma_rows; row += 4 * kChunkRows) {
          cute::SM90_TMA_STORE_2D::copy(&plan_.output_map,
                                        staging + row * kLineBytes, column,
                                        tile.row + row);
        }
        cute::tma_store_arrive();
      }
      CopyStaged<T>(output, place, column, tma_rows, staging);
      __syncwarp();
    }
  }

  Pipeline<Size>& pipe_;
  const Plan& plan_;
  const int index_;
};

}  // namespace jax_moe::gpu::hopper

#endif  // JAX_MOE_CUDA_HOPPER_CONSUMER_CUH_
