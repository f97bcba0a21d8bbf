// softmax and row sums, on rows of any length and alignment.

#include <cooperative_groups.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <stdexcept>

#include "common/arena.h"
#include "cuda/backend.h"
#include "cuda/elements.cuh"
#include "cuda/launch.cuh"
#include "cuda/row_shares.cuh"
#include "cuda/short_rows.h"
#include "cuda/softmax_norm.cuh"

namespace jax_moe::gpu {
namespace rows {
namespace {

// Those of short rows, which leave registers for twice the threads.
constexpr int kFewPacks = 2;
constexpr int kMinSegment = 4096;  // Values, where a row has several.
constexpr int kMaxCluster = 8;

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
    share.ForPacks(x, from,
                   [&](int i, const T* at) { packs[i] = Pack<T>::Load(at); });
    float run = 0;
    share.ForPacks(x, from, [&](int i, const T*) {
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
__device__ __forceinline__ SoftmaxNorm NormOfSegment(
    const Share<T, kHeld>& share, Pack<T> (&packs)[kHeld], const T* x) {
  const SoftmaxNorm norm = NormOf([&](auto function) {
    share.ForPacks(x, 0, [&](int i, const T*) {
      packs[i].KeepPacked();
#pragma unroll
      for (float value : packs[i].values) function(value);
    });
    share.ForEdges([&](int64_t at) { function(x[at]); });
  });
  return MergeTeam(norm, share.team, [](SoftmaxNorm part, int lanes) {
    return MergeLanes(part, lanes);
  });
}

template <typename T, int kHeld>
__device__ __forceinline__ void WriteSegment(const Share<T, kHeld>& share,
                                             Pack<T> (&packs)[kHeld],
                                             SoftmaxNorm norm, const T* x,
                                             T* y) {
  const float scale = 1 / norm.sum;
  share.ForPacks(y, 0, [&](int i, T* at) {
    float values[Pack<T>::kSize];
    packs[i].KeepPacked();
#pragma unroll
    for (int j = 0; j < Pack<T>::kSize; ++j)
      values[j] = ExpBelow(norm.max, packs[i].values[j]) * scale;
    Pack<T>::Round(values).Store(at);
  });
  share.ForEdges(
      [&](int64_t at) { y[at] = ExpBelow(norm.max, x[at]) * scale; });
}

// With several segments, one launch writes their norms and a second reads them.
enum class Pass { kOnly, kWriteNorms, kReadNorms };

template <typename T, int kHeld>
__global__ void __launch_bounds__(kMaxTeam, kHeld == kFewPacks ? 4 : 2)
    SoftmaxKernel(Split split, Pass pass, const T* x, SoftmaxNorm* norms,
                  T* y) {
  // Stated, so that the other cases take no registers.
  if (kHeld == kFewPacks) split.segments = 1, pass = Pass::kOnly;
  AdmitSuccessor();
  const Share<T, kHeld> share(split);
  Pack<T> packs[kHeld];
  share.ForPacks(x, 0,
                 [&](int i, const T* at) { packs[i] = Pack<T>::Load(at); });
  SoftmaxNorm norm;
  if (pass == Pass::kReadNorms) {
    AwaitPredecessor();
    norm = MergeSegments(split.segments, [&](int i) {
      return norms[share.row * split.segments + i];
    });
  } else {
    norm = NormOfSegment(share, packs, x);
  }
  if (pass != Pass::kWriteNorms) return WriteSegment(share, packs, norm, x, y);
  if (threadIdx.x == 0) norms[blockIdx.x] = norm;
}

// A row's segments meet in their cluster's shared memory, so that x is read
// once.
template <typename T>
__global__ void __launch_bounds__(kMaxTeam, 2)
    ClusterKernel(Split split, const T* x, T* y) {
#if __CUDA_ARCH__ >= 900
  using Cluster = cooperative_groups::cluster_group;
  __shared__ SoftmaxNorm mine;
  const Share<T> share(split, __clusterIdx().x, Cluster::block_rank());
  Pack<T> packs[kHeldPacks];
  share.ForPacks(x, 0,
                 [&](int i, const T* at) { packs[i] = Pack<T>::Load(at); });
  const SoftmaxNorm own = NormOfSegment(share, packs, x);
  if (threadIdx.x == 0) mine = own;
  // Releasing is slow, so only the warp that must does.
  if (threadIdx.x < kWarpSize) {
    __syncwarp();
    asm volatile("barrier.cluster.arrive.release.aligned;" ::: "memory");
  } else {
    asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
  }
  Cluster::barrier_wait();
  const SoftmaxNorm norm = MergeSegments(split.segments, [&](int i) {
    return *Cluster::map_shared_rank(&mine, i);
  });
  WriteSegment(share, packs, norm, x, y);
  // Shared memory outlives its readers.
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
  Cluster::barrier_wait();
#endif
}

template <typename T>
void SumRows(Chain& chain, const RowProblem& problem, float* partial) {
  const auto& [reduction, dtype, rows, length, x, y] = problem;
  const int64_t packs = PacksOf<T>(length);
  // A second launch costs about as long as a block takes over two batches.
  // Several waves of rows keep the card busy as they are.
  const int64_t batches = CeilDiv(packs, kHeldPacks * kMaxTeam);
  const int sms = chain.device().sms;
  const int64_t most =
      std::max(batches, std::min<int64_t>(length / kMinSegment, 16));
  const int64_t segments =
      batches > 2 && rows < 4 * sms
          ? std::min(most, CeilDiv(int64_t{16} * sms, rows)) &
                -Pack<float>::kSize
          : 1;
  const Split split = SplitOf(chain.device(), rows, length, packs, segments,
                              std::min<int64_t>(packs / 4, kLinePacks));
  float* sums = static_cast<float*>(y);
  chain.Launch<SumKernel<T>>(
      GridOf(split), split, reduction == Reduction::kSumOfSquares,
      static_cast<const T*>(x), segments > 1 ? partial : sums);
  if (segments == 1) return;
  const RowProblem second = {Reduction::kSum, DType::kF32, rows,
                             segments,        partial,     y};
  if (HasShortRows(second)) return ReduceShortRows(chain, second);
  const Split rest = SplitOf(chain.device(), rows, segments,
                             PacksOf<float>(segments), 1, kLinePacks);
  chain.Launch<SumKernel<float>>(GridOf(rest), rest, false, partial, sums);
}

template <typename T>
void SoftmaxInClusters(Chain& chain, const RowProblem& problem) {
  const int64_t packs = PacksOf<T>(problem.length);
  // Four blocks an SM hide each other's barriers better than two.
  const int64_t segments =
      std::min<int64_t>(CeilDiv(packs, kHeldPacks * kMaxTeam / 2), kMaxCluster);
  const Split split =
      SplitOf(chain.device(), problem.rows, problem.length, packs, segments, 1);
  Grid grid = GridOf(split);
  grid.cluster = split.segments;
  chain.Launch<ClusterKernel<T>>(grid, split, static_cast<const T*>(problem.x),
                                 static_cast<T*>(problem.y));
}

template <typename T>
void Softmax(Chain& chain, const RowProblem& problem, SoftmaxNorm* norms) {
  const int64_t packs = PacksOf<T>(problem.length);
  int64_t segments = CeilDiv(packs, kHeldPacks * kMaxTeam);
  const int sms = chain.device().sms;
  // Rows that stay in L2 are sooner read twice, by many blocks.
  constexpr int64_t kCachedPacks = (16 << 20) / kPackBytes;
  if (problem.rows * packs <= kCachedPacks) {
    if (problem.length >= 8 * kMinSegment && 2 * problem.rows <= sms) {
      segments = std::max(
          segments, std::min({problem.length / kMinSegment, int64_t{kWarpSize},
                              CeilDiv(int64_t{8} * sms, problem.rows)}));
    }
  } else if (segments > 1 && segments <= kMaxCluster &&
             chain.IsForHopper<ClusterKernel<T>>()) {
    return SoftmaxInClusters<T>(chain, problem);
  }
  // Stores are several times slower when a team covers less than half a line.
  const bool is_short = packs > kFewPacks && packs <= 4 * kLinePacks;
  const Split split = SplitOf(
      chain.device(), problem.rows, problem.length, packs, segments,
      is_short ? std::max<int64_t>(CeilDiv(packs, kFewPacks), kLinePacks / 2)
               : 1);
  const auto launch = [&](Pass pass) {
    const Grid grid = GridOf(split);
    const T* x = static_cast<const T*>(problem.x);
    T* y = static_cast<T*>(problem.y);
    if (segments == 1 && split.team > 1 && packs <= kFewPacks * split.team)
      return chain.Launch<SoftmaxKernel<T, kFewPacks>>(grid, split, pass, x,
                                                       norms, y);
    chain.Launch<SoftmaxKernel<T, kHeldPacks>>(grid, split, pass, x, norms, y);
  };
  if (segments == 1) return launch(Pass::kOnly);
  launch(Pass::kWriteNorms);
  launch(Pass::kReadNorms);
}

}  // namespace
}  // namespace rows

size_t Backend::ReduceRowsScratchBytes(int64_t rows, int64_t length) {
  return Arena::BytesFor<SoftmaxNorm>(rows * (length / rows::kMinSegment));
}

void Backend::ReduceRows(cudaStream_t stream, const RowProblem& problem,
                         void* scratch) {
  if (!IsPackAligned(problem.x) || !IsPackAligned(problem.y))
    throw std::invalid_argument("x and y must be aligned to 16 bytes");
  Chain chain(stream);
  if (HasShortRows(problem)) return ReduceShortRows(chain, problem);
  WithElement(problem.dtype, [&]<typename T>(T) {
    if (problem.reduction == Reduction::kSoftmax)
      return rows::Softmax<T>(chain, problem,
                              Arena(scratch).Take<SoftmaxNorm>(0));
    rows::SumRows<T>(chain, problem, Arena(scratch).Take<float>(0));
  });
}

}  // namespace jax_moe::gpu
