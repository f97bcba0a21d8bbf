// What the host decides about one launch of the wgmma kernel.

#ifndef JAX_MOE_CUDA_HOPPER_PLAN_H_
#define JAX_MOE_CUDA_HOPPER_PLAN_H_

#include <cuda.h>

#include "cuda/gemm.h"
#include "cuda/tiles.cuh"

namespace jax_moe::gpu::hopper {

// Each consumer is four warps that multiply two weight blocks by a tile's rows.
// For many rows a group: 192 sums a thread is what its 232 registers hold.
struct Wide {
  static constexpr int kConsumers = 2;
  static constexpr int kMaxRows = 192;
  static constexpr int kBlocksPerSm = 1;
};

// For few. Half an SM, so the next kernel fetches weights in the other half.
struct Narrow {
  static constexpr int kConsumers = 1;
  static constexpr int kMaxRows = 64;
  static constexpr int kBlocksPerSm = 2;
};

inline constexpr int kStepDepth = 64;  // One line of 16-bit values.
inline constexpr int kMaxStages = 8;
inline constexpr int kTileSlots = 4;
inline constexpr int kPrefetchUnit = 4096;  // Bytes.

// Two rows' sums for both of a consumer's blocks.
inline constexpr int kRowPairBytes = 2 * 2 * kBlockColumns * sizeof(float);

// Shared memory holds the stages, a staging block for each consumer, the
// cluster's sums, the tile slots' rows and the barriers, in that order. A stage
// is the weight blocks, then the rows.
struct Layout {
  int stages;
  int weight_blocks;  // In a stage.
  int stage_bytes;
  int staging_offset;
  int sums_offset;
  int rows_offset;
  int slot_bytes;  // The tokens, then the factors if there are any.
  int control_offset;
};

struct Plan {
  CUtensorMap weight_maps[2];
  CUtensorMap row_map;     // Unless the rows are gathered.
  CUtensorMap output_map;  // If `store_by_tma`.
  CUtensorMap sequel_map;  // If the sequel is taken.
  Gemm gemm;
  Tiling tiling;
  Layout layout;
  int row_box;     // Rows in one TMA load.
  int splits;      // Blocks, one cluster, that share a tile's depth.
  int claim_step;  // In a tile's last pass, where the next is claimed; or -1.
  // Of weights, which each block fetches to L2 while the slots are sorted.
  int opening_bytes;
  bool store_by_tma;
  bool read_once;  // No other tile is likely to want these weights.
  // The consumers take passes in turn, so that one multiplies while the other
  // stores. Otherwise they share each pass, and its rows.
  bool take_turns;
};

// Whether TMA can address a stack of 16-bit values.
bool CanMap(const Matrices& matrices);

bool Supports(const Gemm& gemm);

void Run(Chain& chain, const Gemm& gemm);

// Compiled apart, one element type a file.
template <typename T, typename Size>
void Launch(Chain& chain, const Grid& grid, const Plan& plan);

}  // namespace jax_moe::gpu::hopper

#endif  // JAX_MOE_CUDA_HOPPER_PLAN_H_
