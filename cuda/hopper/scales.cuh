// The role that puts scales in the stages, in one form whatever their type and
// blocks. TMA cannot: their rows may start at any byte.

#ifndef JAX_MOE_CUDA_HOPPER_SCALES_CUH_
#define JAX_MOE_CUDA_HOPPER_SCALES_CUH_

#include <cstddef>
#include <cstdint>

#include "cuda/codes.cuh"
#include "cuda/hopper/pipeline.cuh"
#include "cuda/row_codes.h"

namespace jax_moe::gpu::hopper {

// One warp. A block's scales for the whole depth lie together, and if they are
// few, every step would otherwise wait for memory.
template <typename Config>
__device__ __forceinline__ void PrefetchScales(const Pipeline<Config>& pipe,
                                               const Tile& tile) {
  const Gemm& gemm = pipe.plan.gemm;
  constexpr int kMostBytes = 32 << 10;
  const int end =
      min(tile.column + pipe.plan.tiling.columns, gemm.output.columns);
  for (int i = 0; i <= gemm.transform.gated; ++i) {
    const Encoding& encoding = gemm.encodings[i];
    const auto row = [&](int column, int64_t skipped) {
      return static_cast<const std::byte*>(
          encoding.ScaleAt(tile.matrix * encoding.matrix_stride +
                           encoding.ScaleRow(column) + skipped));
    };
    const std::byte* first = row(tile.column, 0);
    const int64_t bytes = row(end - 1, encoding.row_stride) - first;
    if (bytes > kMostBytes) return;
#pragma unroll 1
    for (int at = Lane() * kLineBytes; at < bytes; at += kWarpSize * kLineBytes)
      asm volatile("prefetch.global.L2 [%0];" ::"l"(first + at));
  }
}

// A team's loads for one step. Beyond the depth, finite scales become zero.
template <typename T, typename Scale, typename Config>
__device__ __forceinline__ void LoadScaleStep(Pipeline<Config>& pipe,
                                              const Tile& tile, int step) {
  constexpr bool kBytes = Config::kOperands == Operands::kBytes;
  constexpr int kBlocks = 2 * Config::kConsumers, kRuns = Config::kColumnScales,
                kRunColumns = kBlockColumns / kRuns,
                kRowRuns = kBytes ? Config::kMaxRows / kScaleTeam : 0;
  static_assert(kScaleTeam == kBlockColumns);
  const Gemm& gemm = pipe.plan.gemm;
  const unsigned thread = threadIdx.x % kScaleTeam;
  const int k =
      step * Config::kStepDepth + thread % kRuns * Config::kScaleDepth;
  Scale scales[kBlocks][kRuns];
#pragma unroll
  for (int block = 0; block < kBlocks; ++block) {
    const Encoding& encoding = gemm.encodings[block & gemm.transform.gated];
    const Scale* first = static_cast<const Scale*>(encoding.scales) +
                         tile.matrix * encoding.matrix_stride +
                         (min(k, gemm.depth - 1) >> encoding.in_shift);
    asm("" : "+l"(first));  // Or the sum is redone for each scale.
    const uint32_t skipped = encoding.first_row,
                   row_bytes = encoding.row_stride * sizeof(Scale);
    uint32_t start = skipped + pipe.BlockColumn(tile, block) + thread / kRuns;
    asm volatile("" : "+r"(start));  // Or every step's offsets would be kept.
#pragma unroll
    for (int i = 0; i < kRuns; ++i) {
      uint32_t row =
          min(start + i * kRunColumns, skipped + gemm.output.columns - 1);
      if (Config::kCode == Code::kE4M3) row >>= encoding.out_shift;
      scales[block][i] = *InGlobal(reinterpret_cast<const Scale*>(
          reinterpret_cast<const std::byte*>(first) + row * row_bytes));
    }
  }
  float row_scales[kRowRuns + 1] = {};
  const bool by_step = !gemm.rows.gather, last = step == pipe.Steps().end - 1;
#pragma unroll
  for (int i = 0; i < kRowRuns; ++i) {
    const int row = i * kScaleTeam + thread;
    if (!(by_step || last) || row >= tile.rows) break;
    const std::byte* rows = static_cast<const std::byte*>(gemm.rows.data);
    row_scales[i] =
        by_step ? gemm.rows
                      .scales[int64_t{step} * gemm.groups.rows + tile.row + row]
                : *RowScale(pipe.AfterPacks(rows, pipe.Rows().tokens[row]),
                            gemm.rows.stride, 0);
  }
  pipe.FillStages({step, step + 1}, [&](int, Barrier& full) {
    using Staged = std::conditional_t<kBytes, float, T>;
    const float gain = k >= gemm.depth ? 0
                       : kBytes        ? 1
                                       : Decoder<T, Config::kCode>::kGain;
    Staged* staged = reinterpret_cast<Staged*>(pipe.StageScales(0)) + thread;
    // Where both sides' scales change with the step, the rows' take the others
    // in.
    const bool merged =
        kBytes && by_step && gemm.encodings[0].in_shift != kWholeRowShift;
    const auto value = [&](int i) {
      return ValueOfScale(scales[i / kRuns][i % kRuns]);
    };
#pragma unroll
    for (int i = 0; i < kBlocks * kRuns; ++i) {
      if (i / kRuns >= pipe.WeightBlocks()) break;
      staged[i * kScaleTeam] = merged ? 1 : value(i) * gain;
    }
#pragma unroll
    for (int i = 0; i < kRowRuns * Config::kConsumers; ++i) {
      const int run = i / Config::kConsumers, consumer = i % Config::kConsumers;
      pipe.StageRowScales(consumer)[run * kScaleTeam + thread] =
          row_scales[run] * (merged ? value(2 * consumer) : 1);
    }
    full.arrive();
  });
}

// kGroupThreads threads. Two teams take the steps in turn, as a step is over
// sooner than a load.
template <typename T, typename Config>
__device__ __forceinline__ void LoadScales(Pipeline<Config>& pipe) {
  if constexpr (Config::kOperands == Operands::kBytes) AwaitPredecessor();
  WithScaleType(pipe.plan.gemm.encodings[0].scale_type, [&]<typename S>(S) {
    if constexpr (std::is_same_v<S, uint8_t> ==
                  (Config::kCode == Code::kE2M1)) {
      bool mine = threadIdx.x % kGroupThreads < kScaleTeam;
      pipe.ForPasses([&](const Tile& tile, bool) {
        const Range steps = pipe.Steps();
#pragma unroll 1
        for (int step = steps.first; step < steps.end; ++step, mine = !mine)
          mine ? LoadScaleStep<T, S>(pipe, tile, step)
               : pipe.stage.Advance(pipe.plan.layout.stages);
      });
    }
  });
}

}  // namespace jax_moe::gpu::hopper

#endif  // JAX_MOE_CUDA_HOPPER_SCALES_CUH_
