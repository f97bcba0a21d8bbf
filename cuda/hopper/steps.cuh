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
#include "cuda/mma/multiply.cuh"

namespace jax_moe::gpu::hopper {

// A consumer's part of a stage.
struct Stage {
  const std::byte* weights;
  const std::byte* rows;
  int row_lines_bytes;  // From one line of each row to the next.
  const std::byte* scales;
  const float* row_scales;
  bool first, last;  // Of a pass.
};

// The first of a thread's two columns in a block. The other is 8 further.
__device__ __forceinline__ unsigned ThreadColumn() {
  return threadIdx.x % kGroupThreads / kWarpSize * kWarpColumns + Lane() / 4;
}

template <typename T, bool kTransposed, typename Config, int kUsed, int kChunks>
  requires(Config::kOperands == Operands::kPlain)
__device__ __forceinline__ void Step(const Stage& stage, Sums<kChunks>& sums) {
  MultiplyStep<T, kTransposed, kUsed>(Lines(stage.weights), Lines(stage.rows),
                                      !stage.first, sums);
  cute::warpgroup_wait<1>();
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
      : weights_(stage.weights), decode_(kSingly ? 0 : Lane() % 4) {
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
      const PairOf<T> pair =
          __hmul2(decode_((&words_[batch % 2][column].x)[octet]),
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
  static constexpr bool kLoadAhead = Config::kConsumers == kNarrow || kSingly;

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
  const Decoder<T, Config::kCode> decode_;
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

// For up to eight rows, on mma.sync.
template <typename T, typename Config, int kChunks>
__device__ __forceinline__ void StepByWarps(const Stage& stage,
                                            Sums<kChunks>& sums) {
  using Weights = StageDecoder<T, Config>;
  Weights weights(stage);
#pragma unroll
  for (int batch = 0; batch < Weights::kBatches; ++batch) {
    mma::Fragment rows;
    mma::LoadFragment<cute::SM75_U32x4_LDSM_N>(
        stage.rows + batch / 2 * stage.row_lines_bytes +
            Swizzled(Lane() % 8, batch % 2 * 4 + Lane() / 8),
        rows);
    typename Weights::Batch fragments;
    weights.Decode(batch, fragments);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const mma::Fragment& w = fragments[i / 2][i % 2];
      float* d = sums.block[i % 2][0].at;
      mma::Instruction<T>::fma(d[0], d[1], d[2], d[3], w[0], w[1], w[2], w[3],
                               rows[i / 2 * 2], rows[i / 2 * 2 + 1], d[0], d[1],
                               d[2], d[3]);
    }
  }
}

// One batch is decoded while the one before it is multiplied.
template <typename T, bool kTransposed, typename Config, int kUsed, int kChunks>
  requires(Config::kOperands == Operands::kDecoded)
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
    const float* column = reinterpret_cast<const float*>(stage.scales) +
                          block * kBlockColumns + ThreadColumn();
    const float scales[] = {column[0], column[8]};
    cute::warpgroup_wait<0>();
#pragma unroll
    for (int i = 0; i < kSums; ++i) {
      cute::warpgroup_fence_operand(partial[i]);
      float& sum = sums.block[block][i / Chunk::kSize].at[i % Chunk::kSize];
      sum = fmaf(kIntegers ? float(int32_t(partial[i])) : float(partial[i]),
                 scales[i / 2 % 2], sum);
    }
  }
  if (stage.last)
    ApplyFactors<FragmentLayout>(stage.row_scales, kUsed * kChunkRows, sums);
}

}  // namespace jax_moe::gpu::hopper

#endif  // JAX_MOE_CUDA_HOPPER_STEPS_CUH_
