// The layer: sort the slots, two grouped GEMMs, and the weighted sum.

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "common/arena.h"
#include "cuda/backend.h"
#include "cuda/elements.cuh"
#include "cuda/gemm.h"
#include "cuda/launch.cuh"
#include "cuda/sort.h"
#include "cuda/tiles.cuh"

namespace jax_moe::gpu {
namespace {

// A row for each slot, padded to whole packs.
struct SlotRows {
  SlotRows(const MoeShape& shape, int width, Arena& arena)
      : stride(RoundUp(int64_t{width}, kPackBytes / SizeOf(shape.dtype))),
        data(arena.Take<std::byte>(shape.tokens * shape.top_k * stride *
                                   SizeOf(shape.dtype))) {}

  int64_t stride;
  void* data;
};

struct Scratch {
  Scratch(const MoeShape& shape, void* base)
      : arena(base),
        sorted(shape.tokens * shape.top_k, shape.experts, arena),
        activations(shape, shape.intermediate, arena),
        outputs(shape, shape.top_k > 1 ? shape.output : 0, arena) {}

  Arena arena;
  SortedSlots sorted;
  SlotRows activations;
  SlotRows outputs;  // With one slot a token, rows go straight to y.
};

struct Combination {
  Groups groups;
  SlotRows outputs;
  const float* weights;  // Null for ones.
  int columns;
  void* y;
};

constexpr int kCombineThreads = 128;

// A thread sums one pack of a token's slots, in slot order.
template <typename T>
__global__ void CombineKernel(const __grid_constant__ Combination c) {
  constexpr int kSize = Pack<T>::kSize, kBatch = 8;
  const unsigned blocks_per_token = CeilDiv(c.columns, kCombineThreads * kSize);
  const int token = blockIdx.x / blocks_per_token, top_k = c.groups.top_k;
  const int column =
      (blockIdx.x % blocks_per_token * kCombineThreads + threadIdx.x) * kSize;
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
        packs[i] = Pack<T>::Load(static_cast<const T*>(c.outputs.data) +
                                 rows[i] * c.outputs.stride + column);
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

// Sorting pays when slots share experts. Few slots among many experts seldom
// do, and those that do run together and share the weights in L2.
bool WorthSorting(const MoeShape& shape) {
  return shape.tokens > 1 &&
         shape.tokens * shape.top_k > std::clamp(shape.experts / 4, 4, 64);
}

}  // namespace

size_t Backend::MoeScratchBytes(const MoeShape& shape) {
  return Scratch(shape, nullptr).arena.bytes();
}

void Backend::Moe(cudaStream_t stream, const MoeProblem& problem, void* base) {
  const MoeShape& shape = problem.shape;
  const Scratch scratch(shape, base);
  Chain chain(stream);
  const bool sort = WorthSorting(shape);
  Groups groups = {.window = WindowOf(problem),
                   .count = shape.experts,
                   .rows = scratch.sorted.slots,
                   .ids = problem.ids,
                   .top_k = shape.top_k};
  if (sort) {
    SortSlots(chain, groups.window, problem.ids, scratch.sorted);
    groups.window.offset = nullptr;  // Groups are numbered as the experts held.
    groups.sizes = scratch.sorted.sizes;
    groups.row_slot = scratch.sorted.row_slot;
    groups.slot_row = scratch.sorted.slot_row;
  }
  const bool is_float = shape.dtype == DType::kF32;
  RunGemm(
      chain,
      {.dtype = shape.dtype,
       .transposed = problem.transposed,
       .full_precision = problem.full_precision,
       .depth = shape.hidden,
       .groups = groups,
       .rows = {.data = problem.x, .stride = shape.hidden, .gather = true},
       .weights = {shape.gated ? problem.gate : problem.up, problem.up},
       .transform = {.gated = shape.gated,
                     .activated = true,
                     .activation = problem.activation,
                     .bias = {shape.gated ? problem.gate_bias : problem.up_bias,
                              problem.up_bias},
                     .weights =
                         problem.weight_on_input ? problem.weights : nullptr,
                     .weights_by = problem.weights_by},
       .output = {.data = scratch.activations.data,
                  .stride = scratch.activations.stride,
                  .columns = shape.intermediate,
                  .is_float = is_float},
       .await_groups = sort,
       .tile_counter = sort ? scratch.sorted.tile_counters : nullptr});

  // The sum applies a weight a slot in float32; the GEMM applies any other.
  const bool scatter = shape.top_k == 1;
  const float* weights = problem.weight_on_input ? nullptr : problem.weights;
  const bool weigh_in_sum = !scatter && problem.weights_by == WeightsBy::kSlot;
  RunGemm(chain,
          {.dtype = shape.dtype,
           .transposed = problem.transposed,
           .full_precision = problem.full_precision,
           .depth = shape.intermediate,
           .groups = groups,
           .rows = {.data = scratch.activations.data,
                    .stride = scratch.activations.stride},
           .weights = {problem.down},
           .transform = {.bias = {problem.down_bias},
                         .weights = weigh_in_sum ? nullptr : weights,
                         .weights_by = problem.weights_by},
           .output = {.data = scatter ? problem.y : scratch.outputs.data,
                      .stride = scatter ? shape.output : scratch.outputs.stride,
                      .columns = shape.output,
                      .is_float = is_float,
                      .scatter = scatter,
                      .clear_rest = scatter},
           .tile_counter = sort ? scratch.sorted.tile_counters + 1 : nullptr});
  if (scatter) return;

  const Combination combination = {groups, scratch.outputs,
                                   weigh_in_sum ? weights : nullptr,
                                   shape.output, problem.y};
  WithElement(shape.dtype, [&]<typename T>(T) {
    const int blocks = CheckedCount(
        shape.tokens * CeilDiv(shape.output, kCombineThreads * Pack<T>::kSize));
    chain.Launch<CombineKernel<T>>({blocks, kCombineThreads}, combination);
  });
}

}  // namespace jax_moe::gpu
