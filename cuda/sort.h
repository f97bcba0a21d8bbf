#ifndef JAX_MOE_CUDA_SORT_H_
#define JAX_MOE_CUDA_SORT_H_

#include <cstdint>

#include "common/arena.h"
#include "common/problem.h"

namespace jax_moe::gpu {

class Chain;

// The held slots in order of expert. Their order within an expert varies from
// run to run, and changes no result: a row's sums do not depend on its place.
struct SortedSlots {
  static constexpr int kTileCounters = 2;

  SortedSlots(int slots, int experts, Arena& arena);

  int slots;
  int experts;
  int blocks;
  int slots_per_block;
  int32_t* block_sizes;    // [blocks / 4, experts, 4], in room for [slots].
  int32_t* sizes;          // [experts]
  int32_t* row_slot;       // [slots]
  int32_t* slot_row;       // [slots]
  int32_t* tile_counters;  // Zeroed, one for each GEMM that follows.
};

void SortSlots(Chain& chain, const ExpertWindow& window, const int32_t* ids,
               const SortedSlots& sorted);

}  // namespace jax_moe::gpu

#endif  // JAX_MOE_CUDA_SORT_H_
