// What the host decides about one launch of the mma.sync kernel.

#ifndef JAX_MOE_CUDA_MMA_PLAN_H_
#define JAX_MOE_CUDA_MMA_PLAN_H_

#include "common/problem.h"
#include "cuda/epilogue.cuh"
#include "cuda/gemm.h"
#include "cuda/tiles.cuh"

namespace jax_moe::gpu::mma {

// A stage is two weight blocks, then a line for each row and slice of the
// depth. With one slice the four warps take 16 columns of a block each. With
// four they take the same 16 columns at different depths, which makes more and
// shorter tiles.
template <int kRows, int kDepthSlices, int kStageCount>
struct TileSize {
  static constexpr int kMaxRows = kRows;
  static constexpr int kSlices = kDepthSlices;
  static constexpr int kStages = kStageCount;
  static constexpr int kChunks = kRows / kChunkRows;
  static constexpr int kColumns = kBlockColumns / kSlices;  // In one block.
  static constexpr int kStageBytes =
      2 * kBlockBytes + kSlices * kRows * kLineBytes;
  static_assert(kStages * kStageBytes <= 96 << 10,
                "the smallest cards give a block 99 KB");
};

using Tall = TileSize<128, 1, 3>;
using Short = TileSize<32, 1, 4>;
using Deep = TileSize<16, 4, 4>;

// As many as fit, with the rest of the plan, in 4 KB of kernel parameters.
inline constexpr int kInlineProducts = 64;

struct Plan {
  Gemm gemm;
  Tiling tiling;
  // When there are products, each brings its own operands and sizes, and `gemm`
  // has only the options.
  int products;
  int product_tiles;
  const ListedProduct* list;  // Null for `inline_list`.
  ListedProduct inline_list[kInlineProducts];
};

void Run(Chain& chain, const Gemm& gemm);

// Compiled apart, one element type a file.
template <typename T, typename Size>
void Launch(Chain& chain, const Grid& grid, const Plan& plan);

}  // namespace jax_moe::gpu::mma

#endif  // JAX_MOE_CUDA_MMA_PLAN_H_
