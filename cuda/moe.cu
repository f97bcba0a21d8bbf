// The layer: sort the slots, two grouped GEMMs, and the weighted sum.

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "common/arena.h"
#include "cuda/backend.h"
#include "cuda/combine.h"
#include "cuda/elements.cuh"
#include "cuda/gemm.h"
#include "cuda/launch.cuh"
#include "cuda/row_codes.h"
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

// Tiles of the first GEMM, were each slot a group of its own.
int64_t UnsortedTiles(const MoeShape& shape) {
  return shape.tokens * shape.top_k *
         CeilDiv(shape.intermediate, kBlockColumns);
}

constexpr int kTilesAtOnce = 264;  // On an H100.

// Sorting pays when slots share experts. If they run at once they share some of
// the weights in L2 anyway.
bool WorthSorting(const MoeShape& shape) {
  constexpr double kReadWhileSorting = 24 << 20;
  const double slots = shape.tokens * shape.top_k;
  const double repeats =
      std::min(slots, slots * (slots - shape.top_k) / (2 * shape.experts));
  const double expert_bytes =
      ((1.0 + shape.gated) * shape.hidden + shape.output) * shape.intermediate *
      SizeOf(shape.dtype);
  return shape.tokens > 1 && (UnsortedTiles(shape) > kTilesAtOnce ||
                              repeats * expert_bytes > kReadWhileSorting);
}

// With so few slots, a second GEMM would take longer to start than to read its
// weights.
bool WorthParts(const MoeShape& shape) {
  return !WorthSorting(shape) && shape.gated && SizeOf(shape.dtype) == 2 &&
         UnsortedTiles(shape) <= kTilesAtOnce;
}

struct Scratch {
  Scratch(const MoeShape& shape, void* base)
      : arena(base),
        sorted(shape.tokens * shape.top_k, shape.experts, arena),
        activations(shape, shape.intermediate, arena),
        outputs(shape, shape.top_k > 1 ? shape.output : 0, arena),
        parts(arena.Take<float>(WorthParts(shape) ? UnsortedTiles(shape) *
                                                        PartStride(shape.output)
                                                  : 0)) {}

  Arena arena;
  SortedSlots sorted;
  SlotRows activations;
  SlotRows outputs;  // With one slot a token, rows go straight to y.
  float* parts;
};

// Gives codes to the GEMMs that gain by them.
void UseCodes(Chain& chain, const MoeProblem& problem, Gemm& first,
              Gemm& second) {
  const MoeShape& shape = problem.shape;
  const Code code = problem.up_encoding.code;
  if (shape.output != shape.hidden || !IsPackAligned(problem.y) ||
      !CanEncodeRows(shape.hidden) ||
      !PrefersEncodedRows(chain.device(), first))
    return;
  // A token is gathered for each of its slots and each tile of columns, so it
  // is rounded beforehand. Until the first GEMM has ended, y is free.
  EncodeRows(chain, {shape.dtype, code, problem.x, problem.y, shape.tokens,
                     shape.hidden});
  first.rows.data = problem.y, first.rows.encoded = true;
  if (problem.down_encoding.code != code ||
      !PrefersEncodedRows(chain.device(), second))
    return;
  // The codes take half of the activations' room, and their scales follow.
  Output& codes = first.output;
  codes.stride /= 2;
  codes.scales =
      reinterpret_cast<float*>(static_cast<std::byte*>(codes.data) +
                               int64_t{first.groups.rows} * shape.intermediate);
  second.rows = {.data = codes.data,
                 .stride = codes.stride,
                 .encoded = true,
                 .scales = codes.scales};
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
  Gemm first = {
      .dtype = shape.dtype,
      .transposed = problem.transposed,
      .full_precision = problem.full_precision,
      .depth = shape.hidden,
      .groups = groups,
      .rows = {.data = problem.x, .stride = shape.hidden, .gather = true},
      .weights = {shape.gated ? problem.gate : problem.up, problem.up},
      .encodings = {shape.gated ? problem.gate_encoding : problem.up_encoding,
                    problem.up_encoding},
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
      .tile_counter = sort ? scratch.sorted.tile_counters : nullptr};
  if (WorthParts(shape) && !first.quantized() &&
      !problem.down_encoding.quantized() &&
      CanLeaveParts(chain.device(), first, problem.down)) {
    first.sequel = {.weights = problem.down,
                    .transposed = problem.transposed,
                    .output = {.data = scratch.parts,
                               .stride = PartStride(shape.output),
                               .columns = shape.output,
                               .is_float = true}};
    RunGemm(chain, first);
    return CombineParts(chain, problem, scratch.parts);
  }

  // The sum applies a weight a slot in float32; the GEMM applies any other.
  const bool scatter = shape.top_k == 1;
  const float* weights = problem.weight_on_input ? nullptr : problem.weights;
  const bool weigh_in_sum = !scatter && problem.weights_by == WeightsBy::kSlot;
  Gemm second = {
      .dtype = shape.dtype,
      .transposed = problem.transposed,
      .full_precision = problem.full_precision,
      .depth = shape.intermediate,
      .groups = groups,
      .rows = {.data = scratch.activations.data,
               .stride = scratch.activations.stride},
      .weights = {problem.down},
      .encodings = {problem.down_encoding},
      .transform = {.bias = {problem.down_bias},
                    .weights = weigh_in_sum ? nullptr : weights,
                    .weights_by = problem.weights_by},
      .output = {.data = scatter ? problem.y : scratch.outputs.data,
                 .stride = scatter ? shape.output : scratch.outputs.stride,
                 .columns = shape.output,
                 .is_float = is_float,
                 .scatter = scatter,
                 .clear_rest = scatter},
      .tile_counter = sort ? scratch.sorted.tile_counters + 1 : nullptr};
  if (problem.quantize_activations && sort)
    UseCodes(chain, problem, first, second);
  RunGemms(chain, first, second);
  if (scatter) return;

  CombineRows(chain, shape,
              {groups, scratch.outputs.data, scratch.outputs.stride,
               weigh_in_sum ? weights : nullptr, shape.output, problem.y});
}

}  // namespace jax_moe::gpu
