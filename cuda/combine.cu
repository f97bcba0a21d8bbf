#include <cstdint>

#include "cuda/combine.h"
#include "cuda/elements.cuh"
#include "cuda/launch.cuh"
#include "cuda/tiles.cuh"
#include "cuda/warp.cuh"

namespace jax_moe::gpu {
namespace {

constexpr int kThreads = 128;

// A thread sums one pack of a token's slots, in slot order.
template <typename T>
__global__ void RowsKernel(const __grid_constant__ Combination c) {
  constexpr int kSize = Pack<T>::kSize, kBatch = 8;
  const unsigned blocks_per_token = CeilDiv(c.columns, kThreads * kSize);
  const int token = blockIdx.x / blocks_per_token, top_k = c.groups.top_k;
  const int column =
      (blockIdx.x % blocks_per_token * kThreads + threadIdx.x) * kSize;
  if (column >= c.columns) return;
  const HeldExperts held(c.groups.window);
  float sums[kSize] = {};
  for (int first = 0; first < top_k; first += kBatch) {
    int rows[kBatch];
    float weights[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int slot = token * top_k + first + i;
      rows[i] = first + i < top_k ? RowOfSlot(c.groups, held, slot) : -1;
      weights[i] = c.weights && first + i < top_k ? c.weights[slot] : 1;
    }
    AwaitPredecessor();
    Pack<T> packs[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (rows[i] >= 0)
        packs[i] = Pack<T>::Load(static_cast<const T*>(c.rows) +
                                 rows[i] * c.stride + column);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (rows[i] < 0) continue;
#pragma unroll
      for (int j = 0; j < kSize; ++j)
        sums[j] = fmaf(weights[i], packs[i].values[j], sums[j]);
    }
  }
  Pack<T>::Round(sums).Store(
      static_cast<T*>(c.y) + int64_t{token} * c.columns + column,
      c.columns - column);
}

constexpr int kQuad = Pack<float>::kSize, kPartLanes = kWarpSize / 2;
constexpr int kPartsBlockColumns = kThreads / kPartLanes * kQuad;

// Tokens are few and parts many, so kPartLanes lanes share a quad of columns.
template <typename T>
__global__ void PartsKernel(const __grid_constant__ MoeProblem problem,
                            const float* parts) {
  constexpr int kBatch = 8;
  const MoeShape& shape = problem.shape;
  const int token = blockIdx.x % unsigned(shape.tokens),
            first_column =
                (blockIdx.x / unsigned(shape.tokens) * kThreads + threadIdx.x) /
                kPartLanes * kQuad;
  const unsigned per_slot = CeilDiv(shape.intermediate, kBlockColumns),
                 end = (token + 1) * shape.top_k * per_slot;
  const HeldExperts held(problem);
  const Bias& bias = problem.down_bias;
  float sums[kQuad] = {};
  for (unsigned first = token * shape.top_k * per_slot; first < end;
       first += kBatch * kPartLanes) {
    const unsigned mine = first + threadIdx.x % kPartLanes;
    int experts[kBatch];
    float weights[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const unsigned part = mine + i * kPartLanes, slot = part / per_slot;
      experts[i] = part < end && first_column < shape.output
                       ? held.Find(problem.ids[slot])
                       : -1;
      if (experts[i] < 0) continue;
      weights[i] =
          problem.weight_on_input
              ? 1
              : WeightOf(problem.weights, problem.weights_by, slot, experts[i]);
      if (!bias.data || part != slot * per_slot) continue;
#pragma unroll
      for (int j = 0; j < kQuad; ++j) {
        const int64_t index = int64_t{held.Matrix(experts[i])} * shape.output +
                              min(first_column + j, shape.output - 1);
        sums[j] =
            fmaf(weights[i], LoadFloat(bias.data, bias.dtype, index), sums[j]);
      }
    }
    AwaitPredecessor();
    Pack<float> quads[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (experts[i] >= 0)
        quads[i] = Pack<float>::Load(
            parts + (mine + i * kPartLanes) * PartStride(shape.output) +
            first_column);
    }
#pragma unroll
    for (int i = 0; i < kBatch * kQuad; ++i) {
      if (experts[i / kQuad] >= 0)
        sums[i % kQuad] =
            fmaf(weights[i / kQuad], quads[i / kQuad].values[i % kQuad],
                 sums[i % kQuad]);
    }
  }
#pragma unroll
  for (int j = 0; j < kQuad; ++j) {
    const float sum = ReduceLanes(sums[j], Sum(), kPartLanes);
    if (threadIdx.x % kPartLanes == j && first_column + j < shape.output)
      static_cast<T*>(
          problem.y)[int64_t{token} * shape.output + first_column + j] = sum;
  }
}

}  // namespace

void CombineRows(Chain& chain, const MoeShape& shape,
                 const Combination& combination) {
  WithElement(shape.dtype, [&]<typename T>(T) {
    const int blocks = CheckedCount(
        shape.tokens * CeilDiv(shape.output, kThreads * Pack<T>::kSize));
    chain.Launch<RowsKernel<T>>({blocks, kThreads}, combination);
  });
}

void CombineParts(Chain& chain, const MoeProblem& problem, const float* parts) {
  const int blocks = CheckedCount(
      problem.shape.tokens * CeilDiv(problem.shape.output, kPartsBlockColumns));
  WithElement(problem.shape.dtype, [&]<typename T>(T) {
    chain.Launch<PartsKernel<T>>({blocks, kThreads}, problem, parts);
  });
}

}  // namespace jax_moe::gpu
