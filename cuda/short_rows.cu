// A team of lanes takes kRows rows, and each member kPacks packs of each. With
// so little in a row, finding it must take next to no instructions.

#include <algorithm>
#include <bit>
#include <cstdint>

#include "cuda/elements.cuh"
#include "cuda/launch.cuh"
#include "cuda/short_rows.h"
#include "cuda/softmax_norm.cuh"

namespace jax_moe::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kHeldPacks = 4;
constexpr int kLinePacks = 8;  // In a cache line.

struct Shape {
  unsigned packs;  // In a row.
  unsigned team_bits;
  unsigned teams;      // In a block.
  unsigned last_rows;  // In the last block.
};

template <typename T, int kRows, int kPacks>
class Held {
 public:
  // A place past the end of a row, or past the last row, repeats the last.
  __device__ __forceinline__ Held(const Shape& shape, const T* x)
      : team(1 << shape.team_bits),
        member(threadIdx.x & (team - 1)),
        shape_(shape),
        rows_(blockIdx.x + 1 < gridDim.x ? shape.teams * kRows
                                         : shape.last_rows) {
    const Pack<T>* block =
        BlockOf(reinterpret_cast<const Pack<T>*>(x), shape.packs);
#pragma unroll
    for (int i = 0; i < kRows * kPacks; ++i) {
      const int r = i / kPacks, p = i % kPacks;
      packs[r][p] =
          Pack<T>::Load(block + (min(Row(r), rows_ - 1) * shape.packs +
                                 min(Place(p), shape.packs - 1)));
    }
  }

  // This block's part of an array with `width` elements a row.
  template <typename Element>
  __device__ __forceinline__ Element* BlockOf(Element* array,
                                              unsigned width) const {
    array += uint64_t{blockIdx.x} * (shape_.teams * kRows * width);
    asm("" : "+l"(array));  // Or the sum is redone for each pack.
    return InGlobal(array);
  }

  // Within the block.
  __device__ __forceinline__ unsigned Row(int r) const {
    return (threadIdx.x >> shape_.team_bits) + r * shape_.teams;
  }

  __device__ __forceinline__ unsigned Place(int p) const {
    return p * team + member;
  }

  __device__ __forceinline__ bool HasRow(int r) const { return Row(r) < rows_; }

  __device__ __forceinline__ bool HasPack(int p) const {
    return Place(p) < shape_.packs;
  }

  // Each row's values across the team, side by side so that shuffles overlap.
  template <typename Combine>
  __device__ __forceinline__ void Reduce(float (&values)[kRows],
                                         Combine combine) const {
#pragma unroll 1
    for (int distance = team / 2; distance > 0; distance /= 2) {
#pragma unroll
      for (float& value : values)
        value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
    }
  }

  const unsigned team;
  const unsigned member;
  Pack<T> packs[kRows][kPacks];

 private:
  const Shape shape_;
  const unsigned rows_;
};

template <typename T, int kRows, int kPacks>
__global__ void __launch_bounds__(kThreads, 6)
    SumKernel(Shape shape, bool squared, const T* x, float* y) {
  AwaitPredecessor();
  const Held<T, kRows, kPacks> held(shape, x);
  float sums[kRows] = {};
#pragma unroll
  for (int i = 0; i < kRows * kPacks; ++i) {
    float sum = 0;
#pragma unroll
    for (float value : held.packs[i / kPacks][i % kPacks].values)
      sum = fmaf(value, squared ? value : 1, sum);
    if (held.HasPack(i % kPacks)) sums[i / kPacks] += sum;
  }
  held.Reduce(sums, Sum());
  y = held.BlockOf(y, 1);
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    if (held.member == 0 && held.HasRow(r)) y[held.Row(r)] = sums[r];
  }
}

template <typename T, int kRows, int kPacks>
__global__ void __launch_bounds__(kThreads, 5)
    SoftmaxKernel(Shape shape, const T* x, T* y) {
  constexpr int kSize = Pack<T>::kSize, kHeld = kRows * kPacks;
  const Held<T, kRows, kPacks> held(shape, x);
  float values[kHeld][kSize], peaks[kRows], sums[kRows] = {};
#pragma unroll
  for (int i = 0; i < kHeld * kSize; ++i) {
    const int r = i / kSize / kPacks;
    float& value = values[i / kSize][i % kSize];
    value = held.packs[r][i / kSize % kPacks].values[i % kSize];
    peaks[r] = i % (kPacks * kSize) ? fmaxf(peaks[r], value) : value;
  }
  held.Reduce(peaks, Max());
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    float sum = 0;
#pragma unroll
    for (float& value : values[i])
      sum += value = ExpBelow(peaks[i / kPacks], value);
    if (held.HasPack(i % kPacks)) sums[i / kPacks] += sum;
  }
  held.Reduce(sums, Sum());
  Pack<T>* block = held.BlockOf(reinterpret_cast<Pack<T>*>(y), shape.packs);
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    const int r = i / kPacks, p = i % kPacks;
    const float scale = __fdividef(1, sums[r]);
#pragma unroll
    for (float& value : values[i]) value *= scale;
    if (held.HasRow(r) && held.HasPack(p))
      Pack<T>::Round(values[i]).Store(
          block[held.Row(r) * shape.packs + held.Place(p)].values);
  }
}

template <typename T, int kRows, int kPacks>
void Launch(Chain& chain, const RowProblem& problem, unsigned packs,
            unsigned team) {
  const unsigned teams = kThreads / team;
  const Grid grid = {CheckedCount(CeilDiv(problem.rows, teams * kRows)),
                     kThreads};
  const Shape shape = {
      packs, unsigned(std::countr_zero(team)), teams,
      unsigned(problem.rows - (grid.blocks - 1) * teams * kRows)};
  const T* x = static_cast<const T*>(problem.x);
  if (problem.reduction == Reduction::kSoftmax) {
    return chain.Launch<SoftmaxKernel<T, kRows, kPacks>>(
        grid, shape, x, static_cast<T*>(problem.y));
  }
  chain.Launch<SumKernel<T, kRows, kPacks>>(
      grid, shape, problem.reduction == Reduction::kSumOfSquares, x,
      static_cast<float*>(problem.y));
}

}  // namespace

bool HasShortRows(const RowProblem& problem) {
  const int64_t bytes = problem.length * SizeOf(problem.dtype);
  return bytes % kPackBytes == 0 &&
         bytes <= kWarpSize * kHeldPacks * kPackBytes;
}

void ReduceShortRows(Chain& chain, const RowProblem& problem) {
  const unsigned packs = problem.length * SizeOf(problem.dtype) / kPackBytes;
  // Few rows are spread thin, to finish soonest. Otherwise a team reads whole
  // lines, and is no larger than that needs.
  constexpr int kFewPacksPerSm = 512;
  const bool few = problem.rows * packs <= chain.device().sms * kFewPacksPerSm;
  const unsigned team = std::bit_ceil(std::max<unsigned>(
      std::min<unsigned>(packs, few ? kWarpSize : kLinePacks),
      CeilDiv(packs, kHeldPacks)));
  WithElement(problem.dtype, [&]<typename T>(T) {
    if (packs > 2 * team) return Launch<T, 1, 4>(chain, problem, packs, team);
    if (packs > team) return Launch<T, 2, 2>(chain, problem, packs, team);
    if (few) return Launch<T, 1, 1>(chain, problem, packs, team);
    Launch<T, 4, 1>(chain, problem, packs, team);
  });
}

}  // namespace jax_moe::gpu
