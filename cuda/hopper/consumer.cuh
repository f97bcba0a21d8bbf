// The role that multiplies: four warps, two weight blocks.

#ifndef JAX_MOE_CUDA_HOPPER_CONSUMER_CUH_
#define JAX_MOE_CUDA_HOPPER_CONSUMER_CUH_

#include <cstddef>
#include <cstdint>

#include "cuda/encode.cuh"
#include "cuda/epilogue.cuh"
#include "cuda/hopper/pipeline.cuh"
#include "cuda/hopper/steps.cuh"
#include "cuda/hopper/wgmma.cuh"
#include "cute/arch/cluster_sm90.hpp"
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

template <typename T, bool kTransposed, typename Config>
class Consumer {
 public:
  __device__ __forceinline__ Consumer(Pipeline<Config>& pipe, int index)
      : pipe_(pipe), plan_(pipe.plan), index_(index) {}

  __device__ __forceinline__ void Run() {
    const Gemm& gemm = plan_.gemm;
    uint32_t passes = 0;
    // A call would make ptxas wait after every product.
    pipe_.ForPasses([&](const Tile& tile, bool) __attribute__((always_inline)) {
      if (pipe_.TakeTurns()) {
        const uint32_t pass = passes++;
        if (pass % 2 != index_)
          return pipe_.stage.Skip(pipe_.Steps().size(), plan_.layout.stages);
        if (pass > 0) pipe_.control.turn[index_].wait((pass - 1) / 2 % 2);
      }
      if (Column(tile, 0) >= gemm.output.columns && !Encodes())
        return SkipPass();
      Sums<kChunks> sums;
      Multiply<kFewestChunks>(FromLane(0, tile.rows), sums);
      if (pipe_.IsSplit() && !ExchangeSums(tile.rows, sums)) return;
      const Placement place = {
          tile,
          pipe_.Rows(),
          {Column(tile, 0) + WarpColumn(), Column(tile, 1) + WarpColumn()}};
      ApplyTransform<FragmentLayout>(gemm.transform, gemm.output.columns, place,
                                     sums);
      if constexpr (!Config::kScaled) {
        if (pipe_.TakesSequel()) return MultiplySequel(tile, sums);
      }
      if constexpr (Config::kOperands == Operands::kBytes) {
        if (Encodes()) return StoreCodes(tile, sums);
      }
      Store(place, sums);
    });
    cute::tma_store_wait<0>();
  }

 private:
  static constexpr int kChunks = Config::kMaxRows / kChunkRows;
  static constexpr int kFewRows = 8;  // Too few to be worth staging.
  static constexpr int kFewestChunks = Config::kByWarps ? 0 : 1;

  __device__ __forceinline__ int Column(const Tile& tile, int block) const {
    return pipe_.BlockColumn(tile, FirstBlock() + block);
  }

  __device__ __forceinline__ int FirstBlock() const {
    return pipe_.TakeTurns() ? 0 : 2 * index_;
  }

  __device__ __forceinline__ static int WarpColumn() {
    return threadIdx.x % kGroupThreads / kWarpSize * kWarpColumns;
  }

  __device__ __forceinline__ bool Encodes() const {
    return Config::kOperands == Operands::kBytes && plan_.gemm.output.scales;
  }

  __device__ __forceinline__ std::byte* Staging(int consumer) const {
    return pipe_.shared + plan_.layout.staging_offset +
           consumer * pipe_.RowLinesBytes();
  }

  __device__ __forceinline__ void SyncWarps() const {
    cutlass::arch::NamedBarrier::sync(kGroupThreads, index_);
  }

  __device__ __forceinline__ void AwaitStage() const {
    pipe_.control.stage_full[pipe_.stage.index].wait(pipe_.stage.phase);
  }

  __device__ __forceinline__ void Release(int stage) const {
    // Each lane reads scales, whereas wgmma reads for the whole warp.
    if (Config::kScaled || Lane() == 0)
      pipe_.control.stage_empty[stage].arrive();
  }

  __device__ __forceinline__ void SkipPass() {
    for (int steps = pipe_.Steps().size(); steps > 0; --steps) {
      AwaitStage();
      __syncwarp();
      Release(pipe_.stage.index);
      pipe_.stage.Advance(plan_.layout.stages);
    }
  }

  __device__ __forceinline__ Stage CurrentStage(int step, int steps) const {
    return {{pipe_.StageWeights(FirstBlock()), pipe_.StageRows(),
             pipe_.RowLinesBytes(), pipe_.StageScales(FirstBlock())},
            pipe_.StageRowScales(index_),
            !plan_.gemm.rows.gather,
            step == 0,
            step == steps - 1};
  }

  // wgmma's width is part of the instruction, so each height has its own loop.
  template <int kUsed>
  __device__ __forceinline__ void Multiply(int rows, Sums<kChunks>& sums) {
    if constexpr (kUsed < kChunks) {
      if (rows > max(kUsed * kChunkRows, kFewRows))
        return Multiply<kUsed + 1>(rows, sums);
    }
    const int steps = pipe_.Steps().size();
    int previous = -1, step = 0;
    if constexpr (Config::kScaled) sums = {};
#pragma unroll 1
    do {
      AwaitStage();
      // cp.async writes through the generic proxy, and wgmma reads through the
      // other.
      if (!Config::kByWarps && plan_.gemm.rows.gather)
        cutlass::arch::fence_view_async_shared();
      Step<T, kTransposed, Config, kUsed>(CurrentStage(step, steps), sums);
      if (Config::kScaled || step > 0)
        Release(Config::kScaled ? pipe_.stage.index : previous);
      previous = pipe_.stage.index;
      pipe_.stage.Advance(plan_.layout.stages);
    } while (++step < steps);
    if (pipe_.TakeTurns() && Lane() == 0)
      pipe_.control.turn[index_ ^ 1].arrive();
    if constexpr (!Config::kScaled) {
      AwaitSums<kUsed>(sums);
      Release(previous);
    } else if constexpr (!Config::kByWarps) {
      AwaitSums<kUsed>(sums);
    }
  }

  // The blocks of a cluster send their sums to those that go on, which add them
  // in rank order and return true. The cluster has one tile, of one chunk.
  __device__ __forceinline__ bool ExchangeSums(int rows, Sums<kChunks>& sums) {
    constexpr int kPairQuads = kRowPairBytes / sizeof(float4);
    const int pairs = CeilDiv(rows, 2),
              receivers = pipe_.TakesSequel() ? plan_.splits : 1;
    Barrier& full = pipe_.control.sums_full;
    float4* const quads =
        reinterpret_cast<float4*>(pipe_.shared + plan_.layout.sums_offset) +
        threadIdx.x % kGroupThreads / 4;
    const auto for_quads = [&](int sender, auto function) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int pair = FragmentLayout::Row(i % 2 * 4) / 2;
        if (pair < pairs)
          function(quads[(sender * pairs + pair) * kPairQuads +
                         i / 2 * kPairQuads / 2],
                   &sums.block[i / 2][0].at[i % 2 * 4]);
      }
    };
#pragma unroll 1
    for (int rank = 0; rank < receivers; ++rank) {
      for_quads(pipe_.Split(), [&](float4& quad, const float* sum) {
        asm volatile(
            "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 "
            "[%0], {%2, %3, %4, %5}, [%1];" ::"r"(
                cute::set_block_rank(SharedAddress(&quad), rank)),
            "r"(cute::set_block_rank(SharedAddress(&full), rank)), "f"(sum[0]),
            "f"(sum[1]), "f"(sum[2]), "f"(sum[3])
            : "memory");
      });
    }
    if (pipe_.Split() >= receivers) return false;
    if (threadIdx.x == kGroupThreads)
      full.arrive_and_expect_tx(plan_.splits * pairs * kRowPairBytes);
    full.wait(0);
    sums.block[0][0] = sums.block[1][0] = {};
#pragma unroll 2
    for (int rank = 0; rank < plan_.splits; ++rank) {
      for_quads(rank, [&](float4 quad, float* sum) {
        sum[0] += quad.x, sum[1] += quad.y, sum[2] += quad.z, sum[3] += quad.w;
      });
    }
    return true;
  }

  // Staged for a store, the tile's results already lie as a stage's rows do.
  __device__ __forceinline__ void MultiplySequel(const Tile& tile,
                                                 Sums<kChunks>& sums) {
    const Output& sequel = plan_.gemm.sequel.output;
    SyncWarps();
    StageBlock<T, StmatrixTransposer>(sums.block[0], kChunkRows,
                                      Staging(index_));
    cute::tma_store_fence();
    SyncWarps();
    const Output parts = {
        .data = static_cast<float*>(sequel.data) +
                tile.column / kBlockColumns * sequel.stride,
        .stride =
            CeilDiv(plan_.gemm.output.columns, kBlockColumns) * sequel.stride,
        .columns = sequel.columns};
    const Range steps = pipe_.SequelSteps();
#pragma unroll 1
    for (int step = steps.first; step < steps.end; ++step) {
      AwaitStage();
      MultiplyStep<T, kTransposed, 1>(Lines(pipe_.StageWeights(0)),
                                      Lines(Staging(index_)), false, sums);
      AwaitSums<1>(sums);
      Release(pipe_.stage.index);
      pipe_.stage.Advance(plan_.layout.stages);
      const int column = 2 * step * kBlockColumns + WarpColumn();
      StoreDirectly<float, 1>(
          parts,
          {{.row = tile.row, .rows = 1}, {}, {column, column + kBlockColumns}},
          2, sums);
    }
  }

  // Whole chunks of adjacent rows leave by TMA, while the next tile is under
  // way.
  __device__ __forceinline__ void Store(const Placement& place,
                                        const Sums<kChunks>& sums) {
    const Output& output = plan_.gemm.output;
    const Tile& tile = place.tile;
    const int blocks = plan_.gemm.transform.gated ? 1 : 2;
    if (output.is_float)
      return StoreDirectly<float, Config::kMaxRows>(output, place, blocks,
                                                    sums);
    if (Config::kConsumers == 1 && tile.rows <= kFewRows)
      return StoreDirectly<T, kFewRows>(output, place, blocks, sums);
    const int tma_rows =
        plan_.store_by_tma ? tile.rows / kChunkRows * kChunkRows : 0;
    std::byte* staging = Staging(index_);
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

  // The consumers work together, since a run of codes spans two blocks.
  __device__ __forceinline__ void StoreCodes(const Tile& tile,
                                             const Sums<kChunks>& sums) {
    const Gemm& gemm = plan_.gemm;
    constexpr int kThreads = 2 * kGroupThreads, kBarrier = 2;
    const auto stage = [&](int block, int place) {
      StageBlock<T, StmatrixTransposer>(sums.block[block], tile.rows,
                                        Staging(place));
    };
#pragma unroll 1
    for (int run = 0; run < (gemm.transform.gated ? 1 : 2); ++run) {
      const int column = tile.column + run * kCodeRun;
      if (column >= gemm.output.columns) break;
      cutlass::arch::NamedBarrier::sync(kThreads, kBarrier);
      if (gemm.transform.gated) {
        stage(0, index_);
      } else if (run == index_) {
        stage(0, 0), stage(1, 1);
      }
      cutlass::arch::NamedBarrier::sync(kThreads, kBarrier);
      const unsigned thread = threadIdx.x - kGroupThreads;
      EncodeStaged<T, Config::kCode, kThreads>(gemm, tile, column,
                                               Staging(thread % 8 / 4), thread);
      __syncwarp();
    }
  }

  Pipeline<Config>& pipe_;
  const Plan& plan_;
  const int index_;
};

}  // namespace jax_moe::gpu::hopper

#endif  // JAX_MOE_CUDA_HOPPER_CONSUMER_CUH_
