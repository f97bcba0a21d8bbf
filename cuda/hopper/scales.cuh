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
    if (bytes > pipe.plan.prefetch_scales) return;
#pragma unroll 1
    for (int at = Lane() * kLineBytes; at < bytes; at += kWarpSize * kLineBytes)
      asm volatile("prefetch.global.L2 [%0];" ::"l"(first + at));
  }
}

// kGroupThreads threads. Beyond the depth, finite scales become zero.
template <typename T, typename Scale, typename Config>
__device__ __forceinline__ void LoadScalesOfType(Pipeline<Config>& pipe) {
  constexpr bool kBytes = Config::kOperands == Operands::kBytes;
  constexpr int kPassColumns = kGroupThreads / Config::kColumnScales,
                kPasses = 2 * Config::kConsumers * kBlockColumns / kPassColumns;
  using Staged = std::conditional_t<kBytes, float, T>;
  const Gemm& gemm = pipe.plan.gemm;
  const unsigned thread = threadIdx.x % kGroupThreads;
  const int offset = thread % Config::kColumnScales * Config::kScaleDepth;
  const unsigned line = thread / Config::kColumnScales;
  const auto block_of = [&](int pass) {
    return (pass * kPassColumns + line) / kBlockColumns;
  };
  pipe.ForPasses([&](const Tile& tile, bool) {
    const Scale* matrices[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const Encoding& encoding = gemm.encodings[i & gemm.transform.gated];
      matrices[i] = static_cast<const Scale*>(encoding.scales) +
                    tile.matrix * encoding.matrix_stride;
      asm("" : "+l"(matrices[i]));  // Or the sum is redone for each scale.
    }
    uint32_t rows[kPasses];
#pragma unroll
    for (int i = 0; i < kPasses; ++i) {
      const Encoding& encoding =
          gemm.encodings[block_of(i) & gemm.transform.gated];
      const uint32_t column = min(pipe.BlockColumn(tile, block_of(i)) +
                                      (i * kPassColumns + line) % kBlockColumns,
                                  gemm.output.columns - 1);
      rows[i] =
          ((uint32_t(encoding.first_row) + column) >> encoding.out_shift) *
          uint32_t(encoding.row_stride);
    }
    float row_scale = 0;
    if (kBytes && thread < tile.rows) {
      row_scale = *RowScale(
          gemm.rows.data, gemm.rows.stride,
          gemm.rows.gather ? pipe.Rows().tokens[thread] : tile.row + thread);
    }
    const Range steps = pipe.Steps();
#pragma unroll 1
    for (int step = steps.first; step < steps.end; ++step) {
      const int k = step * Config::kStepDepth + offset;
      const uint32_t index =
          min(k, gemm.depth - 1) >> gemm.encodings[0].in_shift;
      Scale scales[kPasses];
#pragma unroll
      for (int i = 0; i < kPasses; ++i)
        scales[i] = InGlobal(block_of(i) % 2 ? matrices[1]
                                             : matrices[0])[rows[i] + index];
      pipe.FillStages({step, step + 1}, [&](int, Barrier& full) {
        const float gain = k >= gemm.depth ? 0
                           : kBytes        ? 1
                                           : Decoder<T, Config::kCode>::kGain;
        Staged* staged = reinterpret_cast<Staged*>(pipe.StageScales(0));
#pragma unroll
        for (int i = 0; i < kPasses; ++i) {
          if (i * kPassColumns >= pipe.WeightBlocks() * kBlockColumns) break;
          staged[i * kGroupThreads + thread] = ValueOfScale(scales[i]) * gain;
        }
        if (kBytes && thread < tile.rows)
          pipe.StageRowScales()[thread] = row_scale;
        full.arrive();
      });
    }
  });
}

template <typename T, typename Config>
__device__ __forceinline__ void LoadScales(Pipeline<Config>& pipe) {
  static_assert(Config::kMaxRows <= kGroupThreads);
  if constexpr (Config::kOperands == Operands::kBytes) AwaitPredecessor();
  WithScaleType(pipe.plan.gemm.encodings[0].scale_type, [&]<typename S>(S) {
    if constexpr (std::is_same_v<S, uint8_t> == (Config::kCode == Code::kE2M1))
      LoadScalesOfType<T, S>(pipe);
  });
}

}  // namespace jax_moe::gpu::hopper

#endif  // JAX_MOE_CUDA_HOPPER_SCALES_CUH_
