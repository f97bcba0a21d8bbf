// How a consumer multiplies one stage, for each kind of operands.
//
// `Step` adds the stage's products for the first kUsed chunks to the sums. With
// plain operands the first step sets them, and each step's products, but no
// earlier one's, are still under way when it returns.

#ifndef JAX_MOE_CUDA_HOPPER_STEPS_CUH_
#define JAX_MOE_CUDA_HOPPER_STEPS_CUH_

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "cuda/codes.cuh"
#include "cuda/hopper/config.h"
#include "cuda/hopper/wgmma.cuh"
#include "cuda/mma/lane_runs.cuh"
#include "cuda/mma/multiply.cuh"
#include "cutlass/arch/barrier.h"

namespace jax_moe::gpu::hopper {

// A consumer's part of a stage.
struct Stage : mma::CodedStage {
  const float* row_scales;
  // Each step takes the rows' scales, and a pass's last takes the columns' too.
  // Otherwise it is the other way round.
  bool by_rows;
  bool first, last;  // Of a pass.
};

using mma::ThreadColumn;

template <typename T, bool kTransposed, typename Config, int kUsed, int kChunks>
  requires(Config::kOperands == Operands::kPlain)
__device__ __forceinline__ void Step(const Stage& stage, Sums<kChunks>& sums) {
  MultiplyStep<T, kTransposed, kUsed>(Lines(stage.weights), Lines(stage.rows),
                                      !stage.first, sums);
  cute::warpgroup_wait<1>();
}

// With kUsed zero, for eight rows.
template <typename T, bool kTransposed, typename Config, int kUsed, int kChunks>
  requires(Config::kByWarps)
__device__ __forceinline__ void Step(const Stage& stage, Sums<kChunks>& sums) {
  static_assert(Config::kStepDepth == mma::LineDepth(Config::kCode) &&
                Config::kColumnScales == mma::LineScales(Config::kCode));
  mma::MultiplyCodes<T, Config::kCode, kUsed ? 2 * kUsed : 1>(stage, sums);
  // The stage's release can overtake loads that are still under way, and TMA
  // would then overwrite what they read. Elsewhere wgmma has taken the loaded
  // values before the release.
  cutlass::arch::fence_view_async_shared();
}

// A thread's weights, as the tensor cores take them from registers. Each of a
// column's four lanes decodes every fourth pair of codes, so that the rows can
// stay in order.
template <typename T, typename Config>
class StageDecoder {
 public:
  static constexpr int kBatchDepth = 32;
  static constexpr int kBatches = Config::kStepDepth / kBatchDepth;
  // By 16 of depth, and by block.
  using Batch = mma::Fragment[2][2];

  __device__ __forceinline__ explicit StageDecoder(const Stage& stage)
      : weights_(stage.weights) {
    // TMA's swizzle takes the bits from the seventh up, whatever a line's
    // length.
    start_ = ThreadColumn() * kLine;
    start_ ^= start_ / kLineBytes * kPackBytes % kLine;
    if (kSingly) start_ += Lane() % 4 * kPairBytes;
    if (kLoadAhead) Load(0);
#pragma unroll
    for (int i = 0; i < kColumns; ++i)
      scales_[i] = reinterpret_cast<const Scales*>(
          stage.scales)[ThreadColumn() + Line(i)];
  }

  // Batches are taken in order.
  __device__ __forceinline__ void Decode(int batch, Batch& fragments) {
    if (batch + kLoadAhead < kBatches) Load(batch + kLoadAhead);
#pragma unroll
    for (int i = 0; i < 4 * kColumns; ++i) {
      const int octet = i / kColumns, column = i % kColumns;
      const T scale =
          scales_[column].at[batch * kBatchDepth / Config::kScaleDepth];
      const PairOf<T> pair = __hmul2(
          Decoder<T, Config::kCode>::Adjacent(
              (&words_[batch % 2][column].x)[octet], kSingly ? 0 : Lane() % 4),
          PairOf<T>(scale, scale));
      fragments[octet / 2][column / 2][octet % 2 * 2 + column % 2] =
          reinterpret_cast<const uint32_t&>(pair);
    }
  }

 private:
  static constexpr int kColumns = 4, kLine = Config::kWeightLineBytes;
  static constexpr int kPairBytes = Config::kWeightBits / 4;
  // Otherwise the four lanes read the same pack.
  static constexpr bool kSingly = kPairBytes == 2;
  static constexpr bool kLoadAhead = kSingly;

  struct alignas(Config::kColumnScales * sizeof(T)) Scales {
    T at[Config::kColumnScales];
  };

  __device__ __forceinline__ static int Line(int column) {
    return column / 2 * kBlockColumns + column % 2 * 8;
  }

  __device__ __forceinline__ void Load(int batch) {
    using Codes = std::conditional_t<kPairBytes == 2, uint16_t, uint8_t>;
#pragma unroll
    for (int column = 0; column < kColumns; ++column) {
      const auto octet = [&](int i) {
        const int bytes = (4 * batch + i) * Config::kWeightBits;
        return weights_ + (start_ ^ bytes / kPackBytes * kPackBytes) +
               bytes % kPackBytes + Line(column) * kLine;
      };
      const auto pair = [&](int i) -> uint32_t {
        return *reinterpret_cast<const Codes*>(octet(i));
      };
      words_[batch % 2][column] =
          kSingly ? uint4{pair(0), pair(1), pair(2), pair(3)}
                  : *reinterpret_cast<const uint4*>(octet(0));
    }
  }

  const std::byte* weights_;
  unsigned start_;
  uint4 words_[2][kColumns];  // One for each eight codes.
  Scales scales_[kColumns];
};

// Where the rows' values at a depth lie, before swizzling.
template <typename T>
__device__ __forceinline__ int RowOffset(const Stage& stage, int depth) {
  const int bytes = depth * sizeof(T);
  return bytes / kLineBytes * stage.row_lines_bytes + bytes % kLineBytes;
}

// One batch is decoded while the one before it is multiplied.
template <typename T, bool kTransposed, typename Config, int kUsed, int kChunks>
  requires(Config::kOperands == Operands::kDecoded && !Config::kByWarps)
__device__ __forceinline__ void Step(const Stage& stage, Sums<kChunks>& sums) {
  using Weights = StageDecoder<T, Config>;
  Weights weights(stage);
#pragma unroll
  for (int batch = 0; batch < Weights::kBatches; ++batch) {
    typename Weights::Batch fragments;
    weights.Decode(batch, fragments);
#pragma unroll
    for (int i = 0; i < 16; ++i)
      cute::warpgroup_fence_operand(fragments[i / 8][i / 4 % 2][i % 4]);
    cute::warpgroup_arrive();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const mma::Fragment& w = fragments[i / 2][i % 2];
      Issue<RegisterInstruction<T, kUsed>>(
          sums.block[i % 2][0].at, true, w[0], w[1], w[2], w[3],
          Lines(stage.rows)
              .Descriptor(RowOffset<T>(
                  stage, batch * Weights::kBatchDepth + i / 2 * 16)));
    }
    cute::warpgroup_commit_batch();
    cute::warpgroup_wait<1>();
  }
  // Or ptxas would wait after every product.
  cute::warpgroup_wait<0>();
}

// Of one of a thread's two columns, where both operands are codes.
__device__ __forceinline__ float ColumnScale(const Stage& stage, int block,
                                             int i) {
  return reinterpret_cast<const float*>(
      stage.scales)[block * kBlockColumns + ThreadColumn() + 8 * i];
}

// Each step's sums are scaled and added in float32, which the tensor cores' own
// sums of 8-bit floats fall short of.
template <typename T, bool kTransposed, typename Config, int kUsed, int kChunks>
  requires(Config::kOperands == Operands::kBytes)
__device__ __forceinline__ void Step(const Stage& stage, Sums<kChunks>& sums) {
  constexpr int kSums = kUsed * Chunk::kSize, kDepth = 32;
  constexpr bool kIntegers = Config::kCode == Code::kInt8;
  using Instruction = ByteInstruction<Config::kCode, kUsed>;
#pragma unroll
  for (int block = 0; block < 2; ++block) {
    std::conditional_t<kIntegers, uint32_t, float> partial[kSums];
    cute::warpgroup_arrive();
#pragma unroll
    for (int k = 0; k < kLineBytes; k += kDepth) {
      Issue<Instruction>(
          partial, k > 0,
          Lines(stage.weights).Descriptor(block * kBlockBytes + k),
          Lines(stage.rows).Descriptor(k));
    }
    cute::warpgroup_commit_batch();
    const float scales[] = {ColumnScale(stage, block, 0),
                            ColumnScale(stage, block, 1)};
    cute::warpgroup_wait<0>();
#pragma unroll
    for (int i = 0; i < kSums; ++i) cute::warpgroup_fence_operand(partial[i]);
    const auto add = [&](auto factors_of) {
#pragma unroll
      for (int octet = 0; octet < 2 * kUsed; ++octet) {
        const Pack<float> factors = factors_of(octet);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const auto bits = partial[4 * octet + i];
          float& sum = sums.block[block][octet / 2].at[octet % 2 * 4 + i];
          sum = fmaf(kIntegers ? float(int32_t(bits)) : float(bits),
                     factors.values[i], sum);
        }
      }
    };
    if (stage.by_rows) {
      add([&](int octet) {
        const float2 two = reinterpret_cast<const float2*>(
            stage.row_scales)[4 * octet + threadIdx.x % 4];
        return Pack<float>{two.x, two.y, two.x, two.y};
      });
    } else {
      add([&](int) {
        return Pack<float>{scales[0], scales[0], scales[1], scales[1]};
      });
    }
  }
  if (!stage.last) return;
  if (!stage.by_rows)
    return ApplyFactors<FragmentLayout>(stage.row_scales, kUsed * kChunkRows,
                                        sums);
#pragma unroll
  for (int block = 0; block < 2; ++block) {
    const Chunk scales =
        Chunk::Of([&](int i) { return ColumnScale(stage, block, i / 2 % 2); });
#pragma unroll
    for (int chunk = 0; chunk < kUsed; ++chunk)
      sums.block[block][chunk] = sums.block[block][chunk] * scales;
  }
}

}  // namespace jax_moe::gpu::hopper

#endif  // JAX_MOE_CUDA_HOPPER_STEPS_CUH_
