// What the host decides about one launch of the wgmma kernel.

#ifndef JAX_MOE_CUDA_HOPPER_PLAN_H_
#define JAX_MOE_CUDA_HOPPER_PLAN_H_

#include <cuda.h>

#include <bit>

#include "cuda/gemm.h"
#include "cuda/hopper/config.h"
#include "cuda/tiles.cuh"

namespace jax_moe::gpu::hopper {

inline constexpr int kMaxStages = 8;
inline constexpr int kTileSlots = 4;
inline constexpr int kPrefetchUnit = 4096;  // Bytes.

// Two rows' sums for both of a consumer's blocks.
inline constexpr int kRowPairBytes = 2 * 2 * kBlockColumns * sizeof(float);

// Shared memory holds the stages, a staging block for each consumer, the
// cluster's sums, the tile slots' rows and the barriers, in that order. A stage
// is the weight blocks, the rows a line at a time, the weights' scales and the
// rows'.
struct Layout {
  int stages;
  int weight_blocks;  // In a stage.
  int stage_bytes;
  int scales_offset;  // In a stage.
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
  // Gathered rows are listed by the packs before them, and others by token.
  unsigned token_step;
  int pack_shift = std::countr_zero<unsigned>(kPackBytes);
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

// Whether TMA can address a stack whose strides are in units of so many bytes.
bool CanMap(const Matrices& matrices, int unit_bytes);

bool Supports(const Gemm& gemm);

// Only where the tensor cores set the pace, and not the memory.
bool GainsByEncodedRows(const Device& device, const Gemm& gemm);

void Run(Chain& chain, const Gemm& gemm);

// Compiled apart, one element type or code a file.
template <typename T, typename Config>
void Launch(Chain& chain, const Grid& grid, const Plan& plan);

}  // namespace jax_moe::gpu::hopper

#endif  // JAX_MOE_CUDA_HOPPER_PLAN_H_
