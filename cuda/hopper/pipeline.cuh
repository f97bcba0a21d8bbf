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

inline constexpr int kGatherThreads = 3 * kWarpSize;
inline constexpr int kScaleTeam = kGroupThreads / 2;

// A place in a ring of buffers, and the parity of the lap.
struct RingPlace {
  __device__ __forceinline__ void Advance(int size) {
    if (++index == size) index = 0, phase ^= 1;
  }

  __device__ __forceinline__ void Skip(unsigned count, unsigned size) {
    count += index;
    index = count % size, phase ^= count / size % 2;
  }

  int index = 0;
  uint32_t phase = 0;
};

struct Range {
  __device__ __forceinline__ int size() const { return end - first; }

  int first, end;
};

struct Control {
  Tile tiles[kTileSlots];  // One of no rows ends the kernel.
  Barrier tile_full[kTileSlots], tile_empty[kTileSlots];
  Barrier stage_full[kMaxStages], stage_empty[kMaxStages];
  Barrier tile_wanted;
  Barrier sums_full;
  Barrier turn[2];
};

// One thread's view, with its own place in the rings.
template <typename Config>
class Pipeline {
 public:
  static constexpr int kConsumerWarps = 4 * Config::kConsumers;
  static constexpr int kScaleThreads = Config::kScaled * kGroupThreads;

  __device__ __forceinline__ Pipeline(const Plan& plan, std::byte* shared)
      : plan(plan),
        shared(shared),
        control(
            *reinterpret_cast<Control*>(shared + plan.layout.control_offset)) {}

  // By one thread of each of three warps: a barrier takes a whole warp's turn
  // to set up.
  __device__ __forceinline__ void InitBarriers(int part) const {
    const int row_loaders = plan.gemm.rows.gather ? kGatherThreads : 1;
    const auto init = [](auto& barriers, int arrivals) {
#pragma unroll
      for (Barrier& barrier : barriers) barrier.init(arrivals);
    };
    if (part == 0) {
      init(control.stage_full, 1 + row_loaders + Config::kScaled * kScaleTeam);
      control.tile_wanted.init(1), control.sums_full.init(1);
    } else if (part == 1) {
      init(control.stage_empty,
           2 * WeightBlocks() * (Config::kScaled ? kWarpSize : 1));
      init(control.turn, 4);
    } else {
      init(control.tile_full, kWarpSize);
      init(control.tile_empty,
           max(row_loaders, 2) + kScaleThreads + kConsumerWarps * kWarpSize);
    }
    cutlass::arch::fence_barrier_init();
  }

  // Runs `function` on each pass of each tile that the scheduler publishes. It
  // gets the pass as a tile, and whether it is the tile's last.
  template <typename Function>
  __device__ __forceinline__ void ForPasses(Function function) {
    for (;; slot.Advance(kTileSlots)) {
      control.tile_full[slot.index].wait(slot.phase);
      Tile tile = control.tiles[slot.index];
      if (tile.rows == 0) return;
      int left =
          min(plan.tiling.columns, plan.gemm.output.columns - tile.column);
#pragma unroll 1
      do {
        left -= plan.tiling.pass_columns;
        function(tile, left <= 0);
        tile.column += plan.tiling.pass_columns;
      } while (left > 0);
      control.tile_empty[slot.index].arrive();
    }
  }

  // Runs `function` for each step, once the stage is free.
  template <typename Function>
  __device__ __forceinline__ void FillStages(Range steps, Function function) {
#pragma unroll 1
    for (int step = steps.first; step < steps.end; ++step) {
      control.stage_empty[stage.index].wait(stage.phase ^ 1);
      function(step, control.stage_full[stage.index]);
      stage.Advance(plan.layout.stages);
    }
  }

  __device__ __forceinline__ bool TakeTurns() const {
    return Config::kConsumers == 2 && plan.take_turns;
  }

  __device__ __forceinline__ int WeightBlocks() const {
    return TakeTurns() ? 2 : 2 * Config::kConsumers;
  }

  __device__ __forceinline__ bool TakesSequel() const {
    return Config::kConsumers == 1 && !Config::kScaled &&
           plan.gemm.sequel.output.data;
  }

  __device__ __forceinline__ bool IsSplit() const {
    return Config::kConsumers == 1 && plan.splits > 1;
  }

  __device__ __forceinline__ int SplitBits() const {
    return __popc(plan.splits - 1);
  }

  __device__ __forceinline__ int Split() const {
    return blockIdx.x & (plan.splits - 1);
  }

  // This block's, along the depth.
  __device__ __forceinline__ Range Steps() const {
    return ShareOf(CeilDiv(plan.gemm.depth, Config::kStepDepth));
  }

  // The sequel is one step deep, and its steps run along the columns.
  __device__ __forceinline__ Range SequelSteps() const {
    return ShareOf(CeilDiv(plan.gemm.sequel.output.columns, 2 * kBlockColumns));
  }

  __device__ __forceinline__ Range ShareOf(int steps) const {
    return {steps * Split() >> SplitBits(),
            steps * (Split() + 1) >> SplitBits()};
  }

  __device__ __forceinline__ std::byte* StageWeights(int block) const {
    return shared + stage.index * plan.layout.stage_bytes +
           block * Config::kWeightBlockBytes;
  }

  __device__ __forceinline__ std::byte* StageRows() const {
    return StageWeights(Config::kConsumers == 1 ? plan.layout.weight_blocks
                                                : WeightBlocks());
  }

  __device__ __forceinline__ int RowLinesBytes() const {
    return plan.tiling.rows * kLineBytes;
  }

  __device__ __forceinline__ std::byte* StageScales(int block) const {
    return StageWeights(0) + plan.layout.scales_offset +
           block * Config::kBlockScaleBytes;
  }

  __device__ __forceinline__ float* StageRowScales(int consumer) const {
    return reinterpret_cast<float*>(StageScales(WeightBlocks())) +
           consumer * Config::kMaxRows;
  }

  __device__ __forceinline__ TileRows Rows() const {
    int* tokens = reinterpret_cast<int*>(shared + plan.layout.rows_offset +
                                         slot.index * plan.layout.slot_bytes);
    return {tokens, reinterpret_cast<float*>(tokens + plan.tiling.rows)};
  }

  // A wide multiplication waits some 50 cycles beside wgmma, and is what the
  // compiler would make of a shift that it knew.
  __device__ __forceinline__ const std::byte* AfterPacks(const std::byte* start,
                                                         uint32_t packs) const {
    return start + (uint64_t{__funnelshift_l(packs, 0, plan.pack_shift)} << 32 |
                    __funnelshift_l(0, packs, plan.pack_shift));
  }

  // The first output column of a stage's weight block.
  __device__ __forceinline__ int BlockColumn(const Tile& tile,
                                             int block) const {
    return tile.column + (block >> plan.gemm.transform.gated) * kBlockColumns;
  }

  const Plan& plan;
  std::byte* const shared;
  Control& control;
  RingPlace slot, stage;
};

}  // namespace jax_moe::gpu::hopper

#endif  // JAX_MOE_CUDA_HOPPER_PIPELINE_CUH_
