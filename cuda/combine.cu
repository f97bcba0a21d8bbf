#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>

#include "cuda/combine.h"
#include "cuda/elements.cuh"
#include "cuda/launch.cuh"
#include "cuda/tiles.cuh"
#include "cuda/warp.cuh"

namespace jax_moe::gpu {
namespace {

constexpr int kThreads = 128;
constexpr int kLinePacks = kLineBytes / kPackBytes;

template <typename T>
__device__ __forceinline__ Pack<T> LoadOrZeros(const Pack<T>* source,
                                               bool load) {
  Pack<T> pack;
  reinterpret_cast<uint4&>(pack) = {};
  if (load) pack = Pack<T>::Load(source);
  pack.KeepPacked();
  return pack;
}

// Drops a line from L2 unwritten. Writing scratch back to memory would slow the
// reading of the next layer's weights.
__device__ __forceinline__ void Discard(const void* line) {
  asm volatile("discard.global.L2 [%0], 128;" ::"l"(line) : "memory");
}

// A thread sums one pack of a token's slots, in slot order.
template <typename T, int kBatch>
__global__ void __launch_bounds__(kThreads, 7)
    RowsKernel(const __grid_constant__ Combination c,
               cutlass::FastDivmod blocks_per_token, bool discard) {
  constexpr int kSize = Pack<T>::kSize;
  const int token = blocks_per_token.div(blockIdx.x), top_k = c.groups.top_k;
  const int column =
      ((blockIdx.x - token * blocks_per_token) * kThreads + threadIdx.x) *
      kSize;
  const Pack<T>* rows = static_cast<const Pack<T>*>(c.rows) + column / kSize;
  const unsigned stride = c.stride / kSize;
  const HeldExperts held(c.groups.window);
  float sums[kSize] = {};
#pragma unroll 1
  for (int first = 0; first < top_k; first += kBatch) {
    // Each lane looks up one slot for its warp.
    const int rank = first + threadIdx.x % kBatch,
              slot = token * top_k + min(rank, top_k - 1);
    float weight = c.weights ? c.weights[slot] : 1;
    int row = RowOfSlot(c.groups, held, slot);
    if (row < 0 || rank >= top_k) row = -1, weight = 0;
    int sources[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) sources[i] = FromLane(i, row);
    AwaitPredecessor();
    Pack<T> packs[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      packs[i] = LoadOrZeros(rows + uint64_t{unsigned(sources[i])} * stride,
                             sources[i] >= 0 && column < c.columns);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const float factor = FromLane(i, weight);
#pragma unroll
      for (int j = 0; j < kSize; ++j)
        sums[j] = fmaf(factor, packs[i].values[j], sums[j]);
    }
    __syncwarp();
    const int place = threadIdx.x % kLinePacks;
    if (discard && place < kBatch && row >= 0 && column < c.columns)
      Discard(rows - place + uint64_t{unsigned(row)} * stride);
  }
  Pack<T>::Round(sums).Store(
      static_cast<T*>(c.y) + int64_t{token} * c.columns + column,
      c.columns - column);
}

constexpr int kQuad = Pack<float>::kSize, kPartLanes = kWarpSize / 2;
constexpr int kPartsBlockColumns = kThreads / kPartLanes * kQuad;

// Tokens are few and parts many, so kPartLanes lanes share a quad of columns,
// and 2^split_bits of them share a slot.
template <typename T, bool kBiased>
__global__ void __launch_bounds__(kThreads, 6)
    PartsKernel(const __grid_constant__ MoeProblem problem,
                const Pack<float>* parts, cutlass::FastDivmod tokens,
                int split_bits) {
  constexpr int kBatch = 8;
  const MoeShape& shape = problem.shape;
  const int block = tokens.div(blockIdx.x), token = blockIdx.x - block * tokens;
  const int lane = threadIdx.x % kPartLanes,
            column =
                block * kPartsBlockColumns + threadIdx.x / kPartLanes * kQuad;
  const unsigned splits = 1 << split_bits, split = lane & (splits - 1),
                 per_slot =
                     CeilDiv<unsigned>(shape.intermediate, kBlockColumns),
                 stride = PartStride(shape.output) / kQuad;
  const HeldExperts held(problem);
  float sums[kQuad] = {};
#pragma unroll 1
  for (int first = 0; first < shape.top_k; first += kPartLanes >> split_bits) {
    const int rank = first + (lane >> split_bits),
              slot = token * shape.top_k + min(rank, shape.top_k - 1);
    const int expert = held.Find(problem.ids[slot]);
    const bool counts =
        expert >= 0 && rank < shape.top_k && column < shape.output;
    float weight = counts, result[kQuad] = {};
    if (counts && !problem.weight_on_input)
      weight = WeightOf(problem.weights, problem.weights_by, slot, expert);
    if (kBiased && counts && split == 0) {
      const Bias& bias = problem.down_bias;
#pragma unroll
      for (int j = 0; j < kQuad; ++j) {
        result[j] = LoadFloat(bias.data, bias.dtype,
                              int64_t{held.Matrix(expert)} * shape.output +
                                  min(column + j, shape.output - 1));
      }
    }
    const Pack<float>* next =
        parts + uint64_t{slot * per_slot + split} * stride + column / kQuad;
    int left = counts ? (per_slot - split + splits - 1) >> split_bits : 0;
#pragma unroll 1
    do {
      const Pack<float>* sources[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i, next += uint64_t{stride} * splits) {
        asm volatile("" : "+l"(next));  // Or it is computed after the wait.
        sources[i] = InGlobal(next);
      }
      AwaitPredecessor();
      Pack<float> quads[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        quads[i] = LoadOrZeros(sources[i], i < left);
#pragma unroll
      for (int i = 0; i < kBatch * kQuad; ++i)
        result[i % kQuad] += quads[i / kQuad].values[i % kQuad];
    } while ((left -= kBatch) > 0);
#pragma unroll
    for (int j = 0; j < kQuad; ++j) sums[j] = fmaf(weight, result[j], sums[j]);
  }
  float mine = 0;
#pragma unroll
  for (int j = 0; j < kQuad; ++j) {
    const float sum = ReduceLanes(sums[j], Sum(), kPartLanes);
    mine = lane == j ? sum : mine;
  }
  if (lane < kQuad && column + lane < shape.output)
    static_cast<T*>(problem.y)[int64_t{token} * shape.output + column + lane] =
        mine;
}

// Scratch beyond this size has mostly left L2 already, and discarding takes
// time.
bool WorthDiscarding(const MoeShape& shape, const Combination& c) {
  constexpr int64_t kCachedBytes = 32 << 20;
  const int64_t row_bytes = c.stride * SizeOf(shape.dtype);
  return (reinterpret_cast<uintptr_t>(c.rows) | row_bytes) % kLineBytes == 0 &&
         shape.tokens * shape.top_k * row_bytes <= kCachedBytes;
}

}  // namespace

void CombineRows(Chain& chain, const MoeShape& shape,
                 const Combination& combination) {
  WithElement(shape.dtype, [&]<typename T>(T) {
    const bool discard = WorthDiscarding(shape, combination);
    const cutlass::FastDivmod each =
        CeilDiv(shape.output, kThreads * Pack<T>::kSize);
    const Grid grid = {CheckedCount(shape.tokens * each), kThreads};
    if (shape.top_k <= 2)
      return chain.Launch<RowsKernel<T, 2>>(grid, combination, each, discard);
    chain.Launch<RowsKernel<T, 8>>(grid, combination, each, discard);
  });
}

void CombineParts(Chain& chain, const MoeProblem& problem, const float* parts) {
  const MoeShape& shape = problem.shape;
  const Grid grid = {
      CheckedCount(shape.tokens * CeilDiv(shape.output, kPartsBlockColumns)),
      kThreads};
  const Pack<float>* quads = reinterpret_cast<const Pack<float>*>(parts);
  const cutlass::FastDivmod tokens = shape.tokens;
  const int bits =
      std::bit_width<unsigned>(std::max(kPartLanes / shape.top_k, 1)) - 1;
  WithElement(shape.dtype, [&]<typename T>(T) {
    if (problem.down_bias.data)
      return chain.Launch<PartsKernel<T, true>>(grid, problem, quads, tokens,
                                                bits);
    chain.Launch<PartsKernel<T, false>>(grid, problem, quads, tokens, bits);
  });
}

}  // namespace jax_moe::gpu
