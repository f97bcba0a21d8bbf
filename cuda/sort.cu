// A counting sort. Each block places a run of slots, for which it needs every
// expert's count before the run and from there on. It counts all the slots
// itself unless they are many: then a first kernel counts each block's.

#include <algorithm>
#include <cstdint>

#include "cuda/launch.cuh"
#include "cuda/sort.h"
#include "cuda/warp.cuh"

namespace jax_moe::gpu {
namespace {

constexpr int kMaxThreads = 1024;
constexpr int kQuad = 4;  // Blocks whose sizes of an expert are one load.

// A thread's share of some slots, kBatch at a time. The first ids are on their
// way once it is made.
template <int kBatch>
class Share {
 public:
  __device__ __forceinline__ Share(const int32_t* ids, unsigned begin,
                                   unsigned end)
      : ids_(ids), first_(begin + threadIdx.x), end_(end) {
    Fetch();
  }

  // Gives `function` each slot and its expert, or -1. With a batch of several
  // it may also get slots past the end, which have no expert.
  template <typename Function>
  __device__ __forceinline__ void ForEach(const HeldExperts& held,
                                          Function function) {
#pragma unroll 1
    while (first_ < end_) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        function(Slot(i), Slot(i) < end_ ? held.Find(fetched_[i]) : -1);
      first_ = Slot(kBatch);
      if (first_ < end_) Fetch();
    }
  }

 private:
  __device__ __forceinline__ unsigned Slot(int i) const {
    return first_ + i * blockDim.x;
  }

  __device__ __forceinline__ void Fetch() {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) fetched_[i] = ids_[min(Slot(i), end_ - 1)];
  }

  const int32_t* ids_;
  unsigned first_, end_;
  int32_t fetched_[kBatch];
};

__device__ __forceinline__ unsigned FirstSlot(const SortedSlots& sorted) {
  return blockIdx.x * sorted.slots_per_block;
}

template <int kBatch>
__device__ __forceinline__ Share<kBatch> OwnIds(const SortedSlots& sorted,
                                                const int32_t* ids) {
  return {ids, FirstSlot(sorted),
          min(FirstSlot(sorted) + sorted.slots_per_block, sorted.slots)};
}

// One for each expert. That of expert -1 is never read, and saves a branch.
__device__ __forceinline__ int* Counters() {
  extern __shared__ int words[];
  return words + 1;
}

__device__ __forceinline__ void Zero(int* counts, int size) {
#pragma unroll 1
  for (int i = threadIdx.x; i < size; i += blockDim.x) counts[i] = 0;
  __syncthreads();
}

__global__ void __launch_bounds__(kMaxThreads, 1)
    CountKernel(SortedSlots sorted, ExpertWindow window, const int32_t* ids) {
  int* counts = Counters();
  AdmitSuccessor();
  Share own = OwnIds<4>(sorted, ids);
  const HeldExperts held(window);
  Zero(counts, sorted.experts);
  own.ForEach(held,
              [&](unsigned, int expert) { atomicAdd(&counts[expert], 1); });
  __syncthreads();
#pragma unroll 1
  for (int expert = threadIdx.x; expert < sorted.experts; expert += blockDim.x)
    sorted.block_sizes[(blockIdx.x / kQuad * sorted.experts + expert) * kQuad +
                       blockIdx.x % kQuad] = counts[expert];
}

// An expert's slots: all of them, and those before this block's.
struct Count {
  int all, before;
};

__device__ __forceinline__ Count AddBlockSizes(const SortedSlots& sorted,
                                               unsigned expert) {
  constexpr int kBatch = 8;
  const auto quad = [&](unsigned index) {
    return reinterpret_cast<const int4*>(
        sorted.block_sizes)[index * sorted.experts + expert];
  };
  const unsigned quads = gridDim.x / kQuad, own = blockIdx.x / kQuad;
  const int4 near = quad(own);
  Count count = {};
#pragma unroll 1
  for (unsigned first = 0; first < quads; first += kBatch) {
    int4 sizes[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) sizes[i] = quad(min(first + i, quads - 1));
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int sum = sizes[i].x + sizes[i].y + sizes[i].z + sizes[i].w;
      count.all += first + i < quads ? sum : 0;
      count.before += first + i < own ? sum : 0;
    }
  }
  const int place = blockIdx.x % kQuad;
  count.before +=
      (place > 0) * near.x + (place > 1) * near.y + (place > 2) * near.z;
  return count;
}

// Counts the slots kBatch at a time, or if that is 0 follows CountKernel.
template <int kBatch>
__global__ void __launch_bounds__(kMaxThreads, 1)
    PlaceKernel(SortedSlots sorted, ExpertWindow window, const int32_t* ids) {
  constexpr bool kCounted = kBatch == 0;
  __shared__ int warp_sums[kWarpSize];
  // While a block counts, this has each expert's slots from its run on, and is
  // followed by those before the run.
  int* next_row = Counters();
  const unsigned experts = sorted.experts;
  AdmitSuccessor();
  Share own = OwnIds<1>(sorted, ids);
  const HeldExperts held(window);
  if constexpr (kCounted) {
    AwaitPredecessor();
  } else {
    Share<kBatch> all(ids, 0, sorted.slots);
    Zero(next_row, blockIdx.x ? 2 * experts : experts);
    all.ForEach(held, [&](unsigned slot, int expert) {
      const bool before = expert >= 0 && slot < FirstSlot(sorted);
      atomicAdd(&next_row[expert + (before ? sorted.experts : 0)], 1);
    });
    __syncthreads();
  }
  if (blockIdx.x == 0 && threadIdx.x < SortedSlots::kTileCounters)
    sorted.tile_counters[threadIdx.x] = 0;

  const int warp = threadIdx.x / kWarpSize;
#pragma unroll 1
  for (unsigned first = 0, rows = 0; first < experts; first += blockDim.x) {
    const unsigned expert = first + threadIdx.x;
    Count count = {};
    if (kCounted && expert < experts) {
      count = AddBlockSizes(sorted, expert);
    } else if (expert < experts) {
      count.before = blockIdx.x ? next_row[experts + expert] : 0;
      count.all = count.before + next_row[expert];
    }
    const int end = ScanLanes(count.all, Sum());
    if (Lane() == kWarpSize - 1) warp_sums[warp] = end;
    __syncthreads();
    const int sum = Lane() * kWarpSize < blockDim.x ? warp_sums[Lane()] : 0;
    const int earlier = __reduce_add_sync(kAllLanes, Lane() < warp ? sum : 0);
    if (expert < experts) {
      next_row[expert] = rows + earlier + end - count.all + count.before;
      if (blockIdx.x == 0) sorted.sizes[expert] = count.all;
    }
    rows += __reduce_add_sync(kAllLanes, sum);
    __syncthreads();
  }
  own.ForEach(held, [&](unsigned slot, int expert) {
    const int row = expert >= 0 ? atomicAdd(&next_row[expert], 1) : -1;
    sorted.slot_row[slot] = row;
    if (row >= 0) sorted.row_slot[row] = slot;
  });
}

// Two arrays of counters for so many experts fit any card's shared memory.
constexpr int kMaxSharedExperts = 4096;

bool CountsFirst(int slots, int experts) {
  constexpr int kMostToRecount = 16 << 10;
  return slots > std::max(kMostToRecount, kQuad * experts);
}

// A block's scattered stores take a cycle each, so runs are short. But each
// block reads all the slots or all the blocks' sizes, so blocks are few.
int BlocksFor(int slots, int experts) {
  if (CountsFirst(slots, experts))
    return std::min(slots / std::max(experts, kMaxThreads), 64) / kQuad * kQuad;
  return experts > kMaxSharedExperts ? 1 : std::clamp(slots / 256, 1, 16);
}

}  // namespace

SortedSlots::SortedSlots(int slots, int experts, Arena& arena)
    : slots(slots),
      experts(experts),
      blocks(BlocksFor(slots, experts)),
      slots_per_block(CeilDiv(int64_t{slots}, blocks)),
      block_sizes(arena.Take<int32_t>(slots)),
      sizes(arena.Take<int32_t>(experts)),
      row_slot(arena.Take<int32_t>(slots)),
      slot_row(arena.Take<int32_t>(slots)),
      tile_counters(arena.Take<int32_t>(kTileCounters)) {}

void SortSlots(Chain& chain, const ExpertWindow& window, const int32_t* ids,
               const SortedSlots& sorted) {
  const int threads = RoundUp(
      std::min(std::max(sorted.slots_per_block, sorted.experts), kMaxThreads),
      kWarpSize);
  const auto grid = [&](int arrays) -> Grid {
    return {sorted.blocks, threads,
            (1 + arrays * sorted.experts) * int{sizeof(int)}};
  };
  if (CountsFirst(sorted.slots, sorted.experts)) {
    chain.Launch<CountKernel>(grid(1), sorted, window, ids);
    return chain.Launch<PlaceKernel<0>>(grid(1), sorted, window, ids);
  }
  const int arrays = sorted.blocks > 1 ? 2 : 1;
  if (sorted.slots <= 2 * threads)
    return chain.Launch<PlaceKernel<2>>(grid(arrays), sorted, window, ids);
  chain.Launch<PlaceKernel<8>>(grid(arrays), sorted, window, ids);
}

}  // namespace jax_moe::gpu
