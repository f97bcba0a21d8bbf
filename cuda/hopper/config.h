// The variants of the wgmma kernel, and the shape of their stages.

#ifndef JAX_MOE_CUDA_HOPPER_CONFIG_H_
#define JAX_MOE_CUDA_HOPPER_CONFIG_H_

#include "common/encoding.h"
#include "cuda/epilogue.cuh"
#include "cuda/tiles.cuh"

namespace jax_moe::gpu::hopper {

// Each consumer is four warps that multiply two weight blocks by a tile's rows.
// Narrow tiles, for few rows, take half an SM, so the next kernel can fetch
// weights in the other half.
enum Consumers { kNarrow = 1, kWide = 2 };

// What the tensor cores are given.
enum class Operands {
  kPlain,    // 16-bit weights and rows.
  kDecoded,  // Codes, which the consumers decode in registers, and 16-bit rows.
  kBytes,    // 8-bit codes for both.
};

template <Consumers kCount, Operands kKind = Operands::kPlain,
          Code kWeightCode = Code::kInt8>
struct Config {
  static constexpr int kConsumers = kCount;
  static constexpr Operands kOperands = kKind;
  static constexpr Code kCode = kWeightCode;
  static constexpr bool kScaled = kKind != Operands::kPlain;
  // Each warp multiplies for itself, on mma.sync.
  static constexpr bool kByWarps = kScaled && kCount == kNarrow;

  // Four warps produce, and four more load the scales.
  static constexpr int kThreads = (1 + kConsumers + kScaled) * kGroupThreads;
  static constexpr int kBlocksPerSm = 2 / kConsumers;
  // A thread has a sum for each row, beside its decoded weights or partial
  // sums.
  static constexpr int kMaxRows =
      (kCount == kWide ? 192 : 64) - (kScaled ? 32 * kConsumers : 0);

  static constexpr int kWeightBits = kScaled ? BitsOf(kCode) : 16;
  static constexpr int kRowBits = kKind == Operands::kBytes ? 8 : 16;
  // Whole lines of codes would need more of wide tiles' rows than there is room
  // for.
  static constexpr int kWeightLineBytes =
      kKind == Operands::kDecoded && kCount == kWide ? kLineBytes / 2
                                                     : kLineBytes;
  static constexpr int kWeightBlockBytes = kBlockColumns * kWeightLineBytes;
  static constexpr int kStepDepth = kWeightLineBytes * 8 / kWeightBits;
  static constexpr int kRowLines = kStepDepth * kRowBits / 8 / kLineBytes;

  // A stage has a scale for each column and each kScaleDepth of the step.
  static constexpr int kScaleDepth = kWeightBits == 4 ? 32 : kStepDepth;
  static constexpr int kColumnScales = kStepDepth / kScaleDepth;
  static constexpr int kScaleBytes = !kScaled                    ? 0
                                     : kKind == Operands::kBytes ? 4
                                                                 : 2;
  static constexpr int kBlockScaleBytes =
      kBlockColumns * kColumnScales * kScaleBytes;
};

}  // namespace jax_moe::gpu::hopper

#endif  // JAX_MOE_CUDA_HOPPER_CONFIG_H_
