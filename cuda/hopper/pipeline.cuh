// The shared memory through which a block's roles hand each other work.

#ifndef JAX_MOE_CUDA_HOPPER_PIPELINE_CUH_
#define JAX_MOE_CUDA_HOPPER_PIPELINE_CUH_

#include <cstddef>
#include <cstdint>

#include "cuda/hopper/plan.h"
#include "cuda/tiles.cuh"
#include "cutlass/arch/barrier.h"

namespace jax_moe::gpu::hopper {

using Barrier = cutlass::arch::ClusterTransactionBarrier;

inline constexpr int kGatherThreads = 2 * kWarpSize;

// A place in a ring of buffers, and the parity of the lap.
struct RingPlace {
  __device__ __forceinline__ void Advance(int size) {
    if (++index == size) index = 0, phase ^= 1;
  }

  int index = 0;
  uint32_t phase = 0;
};

template <typename Size>
struct Control {
  Tile tiles[Size::kTileSlots];  // One of no rows ends the kernel.
  Barrier tile_full[Size::kTileSlots], tile_empty[Size::kTileSlots];
  Barrier stage_full[kMaxStages], stage_empty[kMaxStages];
  Barrier tile_wanted;
};

// One thread's view, with its own place in the rings.
template <typename Size>
class Pipeline {
 public:
  static constexpr int kWeightBlocks = 2 * Size::kConsumers;
  static constexpr int kConsumerWarps = 4 * Size::kConsumers;

  __device__ __forceinline__ Pipeline(const Plan& plan, std::byte* shared)
      : plan(plan),
        shared(shared),
        control(*reinterpret_cast<Control<Size>*>(
            shared + plan.layout.control_offset)) {}

  // By one warp.
  __device__ __forceinline__ void InitBarriers() const {
    const int row_loaders = plan.gemm.rows.gather ? kGatherThreads : 1;
    const int i = Lane();
    if (i < kMaxStages) {
      control.stage_full[i].init(1 + row_loaders);
      control.stage_empty[i].init(kConsumerWarps);
    }
    if (i < Size::kTileSlots) {
      control.tile_full[i].init(kWarpSize);
      control.tile_empty[i].init(1 + row_loaders + kConsumerWarps * kWarpSize);
    }
    if (i == 0) control.tile_wanted.init(1);
    cutlass::arch::fence_view_async_shared();
  }

  // Runs `function` on each tile that the scheduler publishes.
  template <typename Function>
  __device__ __forceinline__ void ForTiles(Function function) {
    for (;; slot.Advance(Size::kTileSlots)) {
      control.tile_full[slot.index].wait(slot.phase);
      const Tile tile = control.tiles[slot.index];
      if (tile.rows == 0) return;
      function(tile);
      control.tile_empty[slot.index].arrive();
    }
  }

  // Runs `function` for each of this block's steps, once the stage is free.
  template <typename Function>
  __device__ __forceinline__ void FillStages(Function function) {
    for (int step = FirstStep(0), end = FirstStep(1); step < end; ++step) {
      control.stage_empty[stage.index].wait(stage.phase ^ 1);
      function(step, control.stage_full[stage.index]);
      stage.Advance(plan.layout.stages);
    }
  }

  __device__ __forceinline__ int Split() const {
    return blockIdx.x & (plan.splits - 1);
  }

  // Of the block `ahead` places on in the cluster.
  __device__ __forceinline__ int FirstStep(int ahead) const {
    return CeilDiv(plan.gemm.depth, kStepDepth) * (Split() + ahead) >>
           (__ffs(plan.splits) - 1);
  }

  __device__ __forceinline__ std::byte* StageWeights(int block) const {
    return shared + stage.index * plan.layout.stage_bytes + block * kBlockBytes;
  }

  __device__ __forceinline__ std::byte* StageRows() const {
    return StageWeights(kWeightBlocks);
  }

  __device__ __forceinline__ TileRows Rows() const {
    int* tokens = reinterpret_cast<int*>(shared + plan.layout.rows_offset) +
                  slot.index * 2 * plan.tiling.rows;
    return {tokens, reinterpret_cast<float*>(tokens + plan.tiling.rows)};
  }

  // The first output column of a stage's weight block.
  __device__ __forceinline__ int BlockColumn(const Tile& tile,
                                             int block) const {
    return tile.column + (block >> plan.gemm.transform.gated) * kBlockColumns;
  }

  const Plan& plan;
  std::byte* const shared;
  Control<Size>& control;
  RingPlace slot, stage;
};

}  // namespace jax_moe::gpu::hopper

#endif  // JAX_MOE_CUDA_HOPPER_PIPELINE_CUH_
