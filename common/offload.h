// A layer whose experts are in host memory. Each expert of a call runs in one
// of three places: on the device if it is hot, on the device after a copy if it
// is streamed, and otherwise on the CPU's worker.

#ifndef JAX_MOE_COMMON_OFFLOAD_H_
#define JAX_MOE_COMMON_OFFLOAD_H_

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>

#include "common/arena.h"
#include "common/mailbox.h"
#include "common/portability.h"
#include "common/problem.h"

namespace jax_moe {

// The CPU's time to read an expert and to multiply a row by it, where the
// expert's copy takes 1.
struct CpuCost {
  // Reading and arithmetic mostly overlap.
  JAX_MOE_INLINE float Of(int rows) const {
    return sqrtf(read * read + (rows * row) * (rows * row));
  }

  float read;
  float row;
};

// Streamed experts are copied and computed `size` at a time.
struct Chunks {
  JAX_MOE_INLINE int experts() const { return count * size; }

  int count;  // 0 if nothing is streamed.
  int size;
};

struct OffloadProblem {
  MoeProblem all;  // Its matrices, scales and biases are in host memory.
  MoeProblem hot;  // May have no experts. Its y holds partial sums.
  const int32_t* hot_index;  // [layers, experts]: in `hot`, or -1; or null.
  Chunks chunks;
  CpuCost cost;
  float patience;  // The seconds after which the worker counts as dead.
};

// Where a slot is computed: an id for each place, of which two or all are -1.
struct Destination {
  int32_t hot = -1;
  int32_t streamed = -1;
  int32_t cold = -1;
};

class Placement {
 public:
  JAX_MOE_INLINE explicit Placement(const OffloadProblem& problem)
      : held_(problem.all),
        hot_index_(problem.hot_index),
        hot_count_(problem.hot.shape.experts) {}

  // `ranks` has each expert's `StreamRank`, or is null if none is streamed.
  JAX_MOE_INLINE Destination Find(int32_t id, const int32_t* ranks) const {
    const int expert = held_.Find(id);
    if (expert < 0) return {};
    const int hot = hot_index_ ? hot_index_[held_.Matrix(expert)] : -1;
    if (hot >= 0 && hot < hot_count_) return {.hot = hot};
    if (ranks && ranks[expert] >= 0) return {.streamed = ranks[expert]};
    return {.cold = expert};
  }

 private:
  HeldExperts held_;
  const int32_t* hot_index_;
  int hot_count_;
};

// An expert's place in the stream, or -1, given each cold expert's `rows`. A
// copy takes as long for any number of rows, so the busiest are streamed, and
// the CPU keeps as many of the others as it can finish in that time.
JAX_MOE_INLINE int StreamRank(const OffloadProblem& problem,
                              const int32_t* rows, int expert) {
  const int own = rows[expert];
  if (own == 0) return -1;
  int busier = 0;
  float cpu = 0;  // Never less for a busier expert, so ranks have no gaps.
  for (int other = 0; other < problem.all.shape.experts; ++other) {
    if (rows[other] > own || (rows[other] == own && other < expert)) {
      ++busier;
    } else if (rows[other] > 0) {
      cpu += problem.cost.Of(rows[other]);
    }
  }
  return cpu > busier + 1 && busier < problem.chunks.experts() ? busier : -1;
}

// Room on the device for a chunk of experts, and the problem that reads it.
struct Staging {
  static constexpr int kMaxArrays = 9;

  struct Array {
    const std::byte* source;
    std::byte* target;
    int64_t bytes;  // An expert's.
  };

  Staging(const OffloadProblem& offload, Arena& arena) : problem(offload.all) {
    const MoeShape& shape = problem.shape;
    problem.shape.experts = offload.chunks.size;
    problem.layers = 1;
    problem.layer = nullptr;
    problem.y = offload.hot.y;
    const auto add_stack = [&](Matrices& stack, Encoding& encoding) {
      const int size = encoding.quantized() ? 1 : SizeOf(shape.dtype);
      Add(stack.data, stack.matrix_stride * size, arena);
      Add(encoding.scales, encoding.matrix_stride * SizeOf(encoding.scale_type),
          arena);
    };
    const auto add_bias = [&](Bias& bias, int64_t width) {
      Add(bias.data, width * SizeOf(bias.dtype), arena);
    };
    add_stack(problem.gate, problem.gate_encoding);
    add_stack(problem.up, problem.up_encoding);
    add_stack(problem.down, problem.down_encoding);
    add_bias(problem.gate_bias, shape.intermediate);
    add_bias(problem.up_bias, shape.intermediate);
    add_bias(problem.down_bias, shape.output);
  }

  MoeProblem problem;
  Array arrays[kMaxArrays];
  int count = 0;

 private:
  // Points `data` at its copy. The halves of a fused stack share one.
  void Add(const void*& data, int64_t bytes, Arena& arena) {
    if (!data) return;
    const auto* source = static_cast<const std::byte*>(data);
    Array* array = std::find_if(arrays, arrays + count, [&](const Array& own) {
      return own.bytes == bytes && source >= own.source &&
             source < own.source + bytes;
    });
    if (array == arrays + count) {
      arrays[count++] = {
          source, arena.Take<std::byte>(problem.shape.experts * bytes), bytes};
    }
    data = array->target + (source - array->source);
  }
};

// The device's arrays for one call. Two of `Staging` follow them.
struct OffloadScratch {
  OffloadScratch(const MoeShape& shape, Chunks chunks, Arena& arena) {
    const int64_t slots = shape.tokens * shape.top_k;
    hot_ids = arena.Take<int32_t>(slots);
    if (chunks.count == 0) return;
    streamed_ids = arena.Take<int32_t>(slots);
    ranks = arena.Take<int32_t>(shape.experts);
    matrices = arena.Take<int32_t>(chunks.experts());
    offsets = arena.Take<int32_t>(chunks.count);
    sums = arena.Take<float>(shape.tokens * shape.output);
  }

  static size_t Bytes(const MoeShape& shape, Chunks chunks,
                      int64_t expert_bytes) {
    Arena arena;
    const OffloadScratch scratch(shape, chunks, arena);
    const size_t staging =
        chunks.size * expert_bytes + Staging::kMaxArrays * Arena::kAlignment;
    return arena.bytes() + (chunks.count > 0 ? 2 * staging : 0);
  }

  // Comes before every `Rank`, for each rank that the chunks have.
  JAX_MOE_INLINE void ClearRank(Chunks chunks, int rank) const {
    matrices[rank] = -1;
    if (rank % chunks.size == 0) offsets[rank / chunks.size] = rank;
  }

  JAX_MOE_INLINE void Rank(const OffloadProblem& problem, const int32_t* rows,
                           int expert) const {
    const int rank = ranks[expert] = StreamRank(problem, rows, expert);
    if (rank >= 0) matrices[rank] = HeldExperts(problem.all).Matrix(expert);
  }

  // Writes a slot's id for each place. Returns whether the worker has it.
  JAX_MOE_INLINE bool Send(const MoeProblem& all, const Placement& placement,
                           int64_t slot, const Letter& letter) const {
    const float weight = all.weights[slot];
    const Destination to = placement.Find(all.ids[slot], ranks);
    hot_ids[slot] = to.hot;
    if (streamed_ids) streamed_ids[slot] = to.streamed;
    letter.ids[slot] = to.cold;
    letter.weights[slot] = weight;
    return to.cold >= 0;
  }

  MoeProblem Hot(const OffloadProblem& offload) const {
    MoeProblem problem = offload.hot;
    problem.ids = hot_ids;
    problem.expert_offset = nullptr;
    return problem;
  }

  MoeProblem Streamed(const Staging& staging, int chunk) const {
    MoeProblem problem = staging.problem;
    problem.ids = streamed_ids;
    problem.expert_offset = offsets + chunk;
    return problem;
  }

  int32_t* hot_ids;                 // [tokens, top_k]
  int32_t* streamed_ids = nullptr;  // [tokens, top_k]
  int32_t* ranks = nullptr;         // [experts]
  int32_t* matrices = nullptr;      // The host's for each rank, or -1.
  int32_t* offsets = nullptr;       // Each chunk's first rank.
  float* sums = nullptr;            // [tokens, output]
};

}  // namespace jax_moe

#endif  // JAX_MOE_COMMON_OFFLOAD_H_
