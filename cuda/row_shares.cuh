// How rows are dealt out for a reduction. A team of threads, from one to a
// block, takes a segment of a row; a long row has several segments.

#ifndef JAX_MOE_CUDA_ROW_SHARES_CUH_
#define JAX_MOE_CUDA_ROW_SHARES_CUH_

#include <algorithm>
#include <bit>
#include <cstdint>

#include "cuda/elements.cuh"
#include "cuda/launch.cuh"

namespace jax_moe::gpu::rows {

constexpr int kMaxTeam = 512, kMinThreads = 128;
constexpr int kHeldPacks = 8;  // In a thread's registers: 32 of its 64.
constexpr int kLinePacks = 8;  // In a cache line.

struct Split {
  int64_t rows;
  int64_t length;
  int team;
  int team_bits;
  int segments;
  int64_t segment_packs;  // Fits an int.
};

// A thread's part of a row: whole packs from its segment and, in the first
// segment, of the few values before the row's first pack and after its last.
template <typename T, int kHeld = kHeldPacks>
class Share {
 public:
  static constexpr int kSize = Pack<T>::kSize;

  __device__ __forceinline__ explicit Share(const Split& split)
      : Share(
            split,
            (int64_t{blockIdx.x / split.segments} * blockDim.x + threadIdx.x) >>
                split.team_bits,
            blockIdx.x % split.segments) {}

  __device__ __forceinline__ Share(const Split& split, int64_t row, int segment)
      : team(split.team),
        member(threadIdx.x & (team - 1)),
        segment(segment),
        row(row) {
    const int64_t length = row < split.rows ? split.length : 0;
    begin_ = row * split.length;
    head_ = min(-begin_ & (kSize - 1), length);
    const int64_t whole = uint64_t(length - head_) / kSize,
                  before = segment * split.segment_packs;
    tail_ = head_ + whole * kSize;
    edges_ = segment == 0 ? length - whole * kSize : 0;
    first = begin_ + head_ + (before + member) * kSize;
    packs = min(whole - before, split.segment_packs) - member;
  }

  // Gives `function` the number and the address in `array` of each of the kHeld
  // packs from `from` on. Unrolled, for it to index registers.
  template <typename Element, typename Function>
  __device__ __forceinline__ void ForPacks(Element* array, int from,
                                           Function function) const {
    array += first + int64_t{from} * kSize;
    asm("" : "+l"(array));  // Or the sum is redone for each pack.
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      if (from + i * team < packs)
        function(i, InGlobal(array) + unsigned(i * team * kSize));
    }
  }

  template <typename Function>
  __device__ __forceinline__ void ForEdges(Function function) const {
#pragma unroll 1
    for (int i = member; i < edges_; i += team)
      function(begin_ + (i < head_ ? i : tail_ + i - head_));
  }

  const int team;
  const int member;
  const int segment;
  const int64_t row;
  int64_t first;
  int packs;  // From `first` to the segment's end.

 private:
  int64_t begin_;
  int64_t tail_;
  int head_;
  int edges_;
};

// `merge(part, lanes)` merges each aligned run of lanes.
template <typename Part, typename Merge>
__device__ __forceinline__ Part MergeTeam(Part part, int team, Merge merge) {
  __shared__ Part parts[kMaxTeam / kWarpSize];
  part = merge(part, min(team, kWarpSize));
  if (team <= kWarpSize) return part;
  const int warp = threadIdx.x / kWarpSize, warps = team / kWarpSize;
  if (Lane() == 0) parts[warp] = part;
  __syncthreads();
  return merge(parts[(warp & -warps) + (Lane() & (warps - 1))], warps);
}

template <typename T>
int64_t PacksOf(int64_t length) {
  return CeilDiv(length, Pack<T>::kSize);
}

// The smallest team from `least_team` up that holds a segment, unless that
// leaves the card idle.
inline Split SplitOf(const Device& device, int64_t rows, int64_t length,
                     int64_t packs, int64_t segments, int64_t least_team) {
  const int64_t segment_packs = CeilDiv(packs, segments);
  const int64_t to_fill_card = std::min(
      segment_packs, CeilDiv(int64_t{device.sms} * kMaxTeam, rows * segments));
  const int64_t team =
      std::max({CeilDiv(segment_packs, kHeldPacks), least_team, to_fill_card});
  const unsigned size = std::bit_ceil<unsigned>(
      std::clamp<int64_t>(team, segments > 1 ? kMinThreads : 1, kMaxTeam));
  return {rows,
          length,
          static_cast<int>(size),
          std::countr_zero(size),
          CheckedCount(segments),
          CheckedCount(segment_packs)};
}

inline Grid GridOf(const Split& split) {
  const int threads = std::max(split.team, kMinThreads);
  return {
      CheckedCount(CeilDiv(split.rows * split.team, threads) * split.segments),
      threads};
}

}  // namespace jax_moe::gpu::rows

#endif  // JAX_MOE_CUDA_ROW_SHARES_CUH_
