// softmax and row sums. A team of threads, from one to a block, takes a segment
// of a row; a long row has several segments.

#include <cooperative_groups.h>

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <stdexcept>

#include "common/arena.h"
#include "cuda/backend.h"
#include "cuda/elements.cuh"
#include "cuda/launch.cuh"
#include "cuda/softmax_norm.cuh"

namespace jax_moe::gpu {
namespace {

constexpr int kMaxTeam = 512, kMinThreads = 128;
constexpr int kHeldPacks = 8;  // In a thread's registers: 32 of its 64.
// Those of short rows, which leave registers for twice the threads.
constexpr int kFewPacks = 2;
constexpr int kLinePacks = 8;      // In a cache line.
constexpr int kMinSegment = 4096;  // Values, where a row has several.
constexpr int kMaxCluster = 8;

struct Split {
  int64_t rows;
  int64_t length;
  int team;  // A power of two.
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
      : team(split.team), member(threadIdx.x & (team - 1)) {
    segment = blockIdx.x % split.segments;
    row = (int64_t{blockIdx.x / split.segments} * blockDim.x + threadIdx.x) >>
          (__ffs(team) - 1);
    const int64_t length = row < split.rows ? split.length : 0;
    begin_ = row * split.length;
    head_ = min(-begin_ & (kSize - 1), length);
    const int64_t whole = (length - head_) / kSize,
                  before = segment * split.segment_packs;
    tail_ = head_ + whole * kSize;
    edges_ = segment == 0 ? length - whole * kSize : 0;
    first = begin_ + head_ + (before + member) * kSize;
    packs = min(whole - before, split.segment_packs) - member;
  }

  // Gives `function` the number and the index of each of the kHeld packs
  // from `from` on. Unrolled, for it to index registers.
  template <typename Function>
  __device__ __forceinline__ void ForPacks(int from, Function function) const {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      if (from + i * team < packs)
        function(i, first + int64_t{from + i * team} * kSize);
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
  int segment;
  int64_t row;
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

// Writes [rows, segments] sums.
template <typename T>
__global__ void __launch_bounds__(kMaxTeam, 2)
    SumKernel(Split split, bool squared, const T* x, float* sums) {
  AdmitSuccessor();
  const Share<T> share(split);
  AwaitPredecessor();
  float sum = 0;
  const auto add = [&](float& total, float value) {
    total = fmaf(value, squared ? value : 1, total);
  };
  for (int from = 0; from < share.packs; from += kHeldPacks * share.team) {
    Pack<T> packs[kHeldPacks];
    share.ForPacks(
        from, [&](int i, int64_t at) { packs[i] = Pack<T>::Load(x + at); });
    float run = 0;
    share.ForPacks(from, [&](int i, int64_t) {
      packs[i].KeepPacked();
#pragma unroll
      for (float value : packs[i].values) add(run, value);
    });
    sum += run;
  }
  share.ForEdges([&](int64_t at) { add(sum, x[at]); });
  sum = MergeTeam(sum, share.team, [](float part, int lanes) {
    return ReduceLanes(part, Sum(), lanes);
  });
  if (share.row < split.rows && share.member == 0)
    sums[share.row * split.segments + share.segment] = sum;
}

// A row's segments meet in their cluster's shared memory, so that x is read
// once. Without a cluster, one launch writes their norms and a second reads.
enum class Pass { kOnly, kWriteNorms, kReadNorms };

template <typename Norms>
__device__ __forceinline__ SoftmaxNorm MergeSegments(int segments,
                                                     Norms norm_at) {
  SoftmaxNorm total = {-INFINITY, 0};
  for (int i = Lane(); i < segments; i += kWarpSize) {
    const SoftmaxNorm part = norm_at(i);
    const float max = fmaxf(total.max, part.max);
    total = {max, total.sum * ExpBelow(max, total.max) +
                      part.sum * ExpBelow(max, part.max)};
  }
  return MergeLanes(total);
}

template <typename T, int kHeld>
__global__ void __launch_bounds__(kMaxTeam, kHeld == kFewPacks ? 4 : 2)
    SoftmaxKernel(Split split, Pass pass, const T* x, SoftmaxNorm* norms,
                  T* y) {
  // Stated, so that the other cases take no registers.
  if (kHeld == kFewPacks) split.segments = 1, pass = Pass::kOnly;
  AdmitSuccessor();
  const Share<T, kHeld> share(split);
  Pack<T> packs[kHeld];
  share.ForPacks(0,
                 [&](int i, int64_t at) { packs[i] = Pack<T>::Load(x + at); });
  SoftmaxNorm norm;
  if (pass == Pass::kReadNorms) {
    AwaitPredecessor();
    norm = MergeSegments(split.segments, [&](int i) {
      return norms[share.row * split.segments + i];
    });
  } else {
    norm = NormOf([&](auto function) {
      share.ForPacks(0, [&](int i, int64_t) {
        packs[i].KeepPacked();
#pragma unroll
        for (float value : packs[i].values) function(value);
      });
      share.ForEdges([&](int64_t at) { function(x[at]); });
    });
    norm = MergeTeam(norm, share.team, [](SoftmaxNorm part, int lanes) {
      return MergeLanes(part, lanes);
    });
  }
  if (pass == Pass::kWriteNorms) {
    if (threadIdx.x == 0) norms[blockIdx.x] = norm;
    return;
  }
#if __CUDA_ARCH__ >= 900
  using Cluster = cooperative_groups::cluster_group;
  const bool clustered = pass == Pass::kOnly && split.segments > 1;
  if (clustered) {
    __shared__ SoftmaxNorm mine;
    if (threadIdx.x == 0) mine = norm;
    Cluster::sync();
    norm = MergeSegments(split.segments, [&](int i) {
      return *Cluster::map_shared_rank(&mine, i);
    });
    Cluster::barrier_arrive();
  }
#endif
  const float scale = 1 / norm.sum;
  share.ForPacks(0, [&](int i, int64_t at) {
    float values[Pack<T>::kSize];
    packs[i].KeepPacked();
#pragma unroll
    for (int j = 0; j < Pack<T>::kSize; ++j)
      values[j] = ExpBelow(norm.max, packs[i].values[j]) * scale;
    Pack<T>::Round(values).Store(y + at);
  });
  share.ForEdges(
      [&](int64_t at) { y[at] = ExpBelow(norm.max, x[at]) * scale; });
#if __CUDA_ARCH__ >= 900
  if (clustered)
    Cluster::barrier_wait();  // Shared memory outlives its readers.
#endif
}

template <typename T>
int64_t PacksOf(int64_t length) {
  return CeilDiv(length, Pack<T>::kSize);
}

// The smallest team from `least_team` up that holds a segment, unless that
// leaves the card idle.
Split SplitOf(const Device& device, int64_t rows, int64_t length, int64_t packs,
              int64_t segments, int64_t least_team) {
  const int64_t segment_packs = CeilDiv(packs, segments);
  const int64_t to_fill_card = std::min(
      segment_packs, CeilDiv(int64_t{device.sms} * kMaxTeam, rows * segments));
  const int64_t team =
      std::max({CeilDiv(segment_packs, kHeldPacks), least_team, to_fill_card});
  return {rows, length,
          static_cast<int>(std::bit_ceil<uint64_t>(std::clamp<int64_t>(
              team, segments > 1 ? kMinThreads : 1, kMaxTeam))),
          CheckedCount(segments), CheckedCount(segment_packs)};
}

Grid GridOf(const Split& split) {
  const int threads = std::max(split.team, kMinThreads);
  return {
      CheckedCount(CeilDiv(split.rows * split.team, threads) * split.segments),
      threads};
}

template <typename T>
void SumRows(Chain& chain, const RowProblem& problem, float* partial) {
  const auto& [reduction, dtype, rows, length, x, y] = problem;
  const int64_t packs = PacksOf<T>(length);
  // A second launch costs about as long as a block takes over two batches.
  const int64_t batches = CeilDiv(packs, kHeldPacks * kMaxTeam);
  const int64_t segments =
      batches > 2
          ? std::min(batches, CeilDiv(int64_t{16} * chain.device().sms, rows))
          : 1;
  const Split split = SplitOf(chain.device(), rows, length, packs, segments,
                              std::min<int64_t>(packs / 4, kLinePacks));
  float* sums = static_cast<float*>(y);
  chain.Launch<SumKernel<T>>(
      GridOf(split), split, reduction == Reduction::kSumOfSquares,
      static_cast<const T*>(x), segments > 1 ? partial : sums);
  if (segments == 1) return;
  const Split rest = SplitOf(chain.device(), rows, segments,
                             PacksOf<float>(segments), 1, kLinePacks);
  chain.Launch<SumKernel<float>>(GridOf(rest), rest, false, partial, sums);
}

template <typename T>
void Softmax(Chain& chain, const RowProblem& problem, SoftmaxNorm* norms) {
  const int64_t packs = PacksOf<T>(problem.length);
  int64_t segments = CeilDiv(packs, kHeldPacks * kMaxTeam);
  const bool clustered = segments <= kMaxCluster &&
                         chain.IsForHopper<SoftmaxKernel<T, kHeldPacks>>();
  while (clustered && 2 * segments <= kMaxCluster &&
         2 * segments * problem.rows <= chain.device().sms &&
         problem.length >= 4 * segments * kMinSegment)
    segments *= 2;
  // Stores are several times slower when a team covers less than half a line.
  const bool is_short = packs > kFewPacks && packs <= 4 * kLinePacks;
  const Split split = SplitOf(
      chain.device(), problem.rows, problem.length, packs, segments,
      is_short ? std::max<int64_t>(CeilDiv(packs, kFewPacks), kLinePacks / 2)
               : 1);
  Grid grid = GridOf(split);
  const auto launch = [&](Pass pass) {
    const T* x = static_cast<const T*>(problem.x);
    T* y = static_cast<T*>(problem.y);
    if (segments == 1 && split.team > 1 && packs <= kFewPacks * split.team)
      return chain.Launch<SoftmaxKernel<T, kFewPacks>>(grid, split, pass, x,
                                                       norms, y);
    chain.Launch<SoftmaxKernel<T, kHeldPacks>>(grid, split, pass, x, norms, y);
  };
  if (segments == 1 || clustered) {
    grid.cluster = segments;
    return launch(Pass::kOnly);
  }
  launch(Pass::kWriteNorms);
  launch(Pass::kReadNorms);
}

}  // namespace

size_t Backend::ReduceRowsScratchBytes(int64_t rows, int64_t length) {
  return Arena::BytesFor<SoftmaxNorm>(rows * (length / kMinSegment));
}

void Backend::ReduceRows(cudaStream_t stream, const RowProblem& problem,
                         void* scratch) {
  if (!IsPackAligned(problem.x) || !IsPackAligned(problem.y))
    throw std::invalid_argument("x and y must be aligned to 16 bytes");
  Chain chain(stream);
  WithElement(problem.dtype, [&]<typename T>(T) {
    if (problem.reduction == Reduction::kSoftmax)
      return Softmax<T>(chain, problem, Arena(scratch).Take<SoftmaxNorm>(0));
    SumRows<T>(chain, problem, Arena(scratch).Take<float>(0));
  });
}

}  // namespace jax_moe::gpu
