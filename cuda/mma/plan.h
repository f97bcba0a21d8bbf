// What the host decides about one launch of the kernels that need no TMA.

#ifndef JAX_MOE_CUDA_MMA_PLAN_H_
#define JAX_MOE_CUDA_MMA_PLAN_H_

#include "common/problem.h"
#include "cuda/epilogue.cuh"
#include "cuda/gemm.h"
#include "cuda/tiles.cuh"

namespace jax_moe::gpu::mma {

// A stage is two weight blocks, then a line for each row, then any more.
template <int kRows, int kStageCount, int kMoreBytes = 0>
struct StagedSize {
  static constexpr int kMaxRows = kRows;
  static constexpr int kStages = kStageCount;
  static constexpr int kChunks = kRows / kChunkRows;
  static constexpr int kStageBytes =
      2 * kBlockBytes + kRows * kLineBytes + kMoreBytes;
  static_assert(kStages * kStageBytes <= 96 << 10,
                "the smallest cards give a block 99 KB");
};

using Tall = StagedSize<128, 3>;
using Short = StagedSize<32, 4>;

// The weights in a line of codes, and the scales that a stage has for them.
JAX_MOE_INLINE constexpr int LineDepth(Code code) {
  return 8 * kLineBytes / BitsOf(code);
}
JAX_MOE_INLINE constexpr int LineScales(Code code) {
  return BitsOf(code) == 4 ? 8 : 1;
}

// Blocks of codes. They meet up to four lines of each row, and the scales
// follow.
using Coded = StagedSize<kChunkRows, 3, (3 + 1) * kChunkRows * kLineBytes>;

inline constexpr int kThinWarps = 8;
inline constexpr int kThinBlocksPerSm = 2;

// A thin warp loads this many steps together, in 64 registers at most.
constexpr int ThinBatchSteps(int width) {
  return width <= 2 ? 4 : width == 4 ? 2 : 1;
}

inline constexpr int kMaxShallowDepth = 32;
inline constexpr int kMaxShallowRows = 32;
inline constexpr int kShallowColumns = 4 * kBlockColumns;  // In a pass.
inline constexpr int kShallowBlocksPerSm = 4;

struct ListedProduct {
  Product product;
  int first_tile;
};

// As many as fit, with the rest of the plan, in 4 KB of kernel parameters.
inline constexpr int kInlineProducts = 64;

struct Plan {
  Gemm gemm;
  Tiling tiling;
  int max_tiles;
  int slices;  // In a thin tile, the warps that share a column's depth.
  // When there are products, each brings its own operands and sizes, and `gemm`
  // has only the options.
  int products;
  const ListedProduct* list;  // Null for `inline_list`.
  ListedProduct inline_list[kInlineProducts];
};

// Whether a side is so narrow that tiles fed from registers beat those fed by
// TMA.
bool IsSkinny(const Device& device, const Gemm& gemm);

// Whether `second` is best taken by the tiles that make its rows.
bool IsShallowSequel(const Device& device, const Gemm& second);

void Run(Chain& chain, const Gemm& gemm);

// Plain products that share only their options. `scratch` has room for each.
void RunProducts(Chain& chain, const GroupedGemmProblem& problem,
                 ListedProduct* scratch);

// Compiled apart, one element type a file.
template <typename T, typename Size>
void LaunchStaged(Chain& chain, const Grid& grid, const Plan& plan);

// Tall tiles on wgmma, for Hopper.
template <typename T>
void LaunchStagedOnWgmma(Chain& chain, const Grid& grid, const Plan& plan);

template <typename T>
void LaunchShallow(Chain& chain, const Grid& grid, const Plan& plan);

// A lane holds `width` columns of weights.
template <typename T>
void LaunchThin(Chain& chain, const Grid& grid, const Plan& plan, int width);

}  // namespace jax_moe::gpu::mma

#endif  // JAX_MOE_CUDA_MMA_PLAN_H_
