// A counting sort. Each block takes a run of slots; several blocks need a first
// kernel that counts each one's experts.

#include <algorithm>
#include <cstdint>
#include <cub/block/block_scan.cuh>

#include "cuda/launch.cuh"
#include "cuda/sort.h"

namespace jax_moe::gpu {
namespace {

constexpr int kThreads = 1024;
constexpr int kBatch = 4;  // Loads in flight in each thread.

template <typename Function>
__device__ __forceinline__ void ForSlots(const SortedSlots& sorted,
                                         const ExpertWindow& window,
                                         const int32_t* ids,
                                         Function function) {
  const HeldExperts held(window);
  const unsigned begin = blockIdx.x * sorted.slots_per_block;
  const unsigned end = min(begin + sorted.slots_per_block, sorted.slots);
  for (unsigned first = begin + threadIdx.x; first < end;
       first += kBatch * kThreads) {
    int32_t id[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      id[i] = ids[min(first + i * kThreads, end - 1)];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i * kThreads < end)
        function(first + i * kThreads, held.Find(id[i]));
    }
  }
}

__device__ __forceinline__ void Zero(int* counts, int experts) {
  for (int expert = threadIdx.x; expert < experts; expert += kThreads)
    counts[expert] = 0;
  __syncthreads();
}

__device__ __forceinline__ void CountSlots(const SortedSlots& sorted,
                                           const ExpertWindow& window,
                                           const int32_t* ids, int* counts) {
  ForSlots(sorted, window, ids, [&](int, int expert) {
    if (expert >= 0) atomicAdd(&counts[expert], 1);
  });
  __syncthreads();
}

__device__ __forceinline__ void AddBlockSizes(const SortedSlots& sorted,
                                              int blocks, int* counts) {
#pragma unroll 8
  for (unsigned i = threadIdx.x; i < blocks * sorted.experts; i += kThreads) {
    atomicAdd(&counts[i % sorted.experts], sorted.block_sizes[i]);
  }
  __syncthreads();
}

__global__ void __launch_bounds__(kThreads)
    CountKernel(SortedSlots sorted, ExpertWindow window, const int32_t* ids) {
  extern __shared__ int counts[];
  AdmitSuccessor();
  Zero(counts, sorted.experts);
  CountSlots(sorted, window, ids, counts);
  for (int expert = threadIdx.x; expert < sorted.experts; expert += kThreads) {
    sorted.block_sizes[blockIdx.x * sorted.experts + expert] = counts[expert];
  }
}

__global__ void __launch_bounds__(kThreads)
    PlaceKernel(SortedSlots sorted, ExpertWindow window, const int32_t* ids) {
  using Scan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage scan;
  extern __shared__ int next_row[];  // First each expert's size.
  AdmitSuccessor();
  Zero(next_row, sorted.experts);
  if (sorted.blocks == 1) {
    CountSlots(sorted, window, ids, next_row);
  } else {
    AwaitPredecessor();
    AddBlockSizes(sorted, sorted.blocks, next_row);
  }
  if (blockIdx.x == 0 && threadIdx.x < SortedSlots::kTileCounters)
    sorted.tile_counters[threadIdx.x] = 0;
  for (int first = 0, before = 0; first < sorted.experts; first += kThreads) {
    const int expert = first + threadIdx.x;
    const int size = expert < sorted.experts ? next_row[expert] : 0;
    int start, total;
    Scan(scan).ExclusiveSum(size, start, total);
    if (expert < sorted.experts) {
      next_row[expert] = before + start;
      if (blockIdx.x == 0) sorted.sizes[expert] = size;
    }
    before += total;
    __syncthreads();
  }
  if (blockIdx.x > 0) AddBlockSizes(sorted, blockIdx.x, next_row);
  ForSlots(sorted, window, ids, [&](int slot, int expert) {
    const int row = expert >= 0 ? atomicAdd(&next_row[expert], 1) : -1;
    sorted.slot_row[slot] = row;
    if (row >= 0) sorted.row_slot[row] = slot;
  });
}

}  // namespace

SortedSlots::SortedSlots(int slots, int experts, Arena& arena)
    : slots(slots), experts(experts) {
  // Every block reads all the blocks' sizes, so blocks are few; and the sizes
  // take no more room than the slots.
  constexpr int kMaxBlocks = 64;
  slots_per_block =
      std::max<int64_t>({slots <= kBatch * kThreads ? slots : kThreads, experts,
                         CeilDiv(int64_t{slots}, kMaxBlocks)});
  blocks = CeilDiv(int64_t{slots}, slots_per_block);
  block_sizes = arena.Take<int32_t>(blocks > 1 ? blocks * experts : 0);
  sizes = arena.Take<int32_t>(experts);
  row_slot = arena.Take<int32_t>(slots);
  slot_row = arena.Take<int32_t>(slots);
  tile_counters = arena.Take<int32_t>(kTileCounters);
}

void SortSlots(Chain& chain, const ExpertWindow& window, const int32_t* ids,
               const SortedSlots& sorted) {
  const Grid grid = {sorted.blocks, kThreads,
                     sorted.experts * int{sizeof(int)}};
  if (sorted.blocks > 1) chain.Launch<CountKernel>(grid, sorted, window, ids);
  chain.Launch<PlaceKernel>(grid, sorted, window, ids);
}

}  // namespace jax_moe::gpu
