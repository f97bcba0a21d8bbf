// The expert layer. A slot is one of a token's top_k choices, and each slot of
// a held expert becomes a row, sorted by expert.
//
// Two limits keep the scratch small. Tokens are taken in batches that give each
// expert as many rows as one task can use, and the down projection is done in
// waves of columns, each summed into y before the next overwrites it.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <vector>

#include "common/arena.h"
#include "common/problem.h"
#include "cpu/backend.h"
#include "cpu/dispatch.h"
#include "cpu/gemm.h"
#include "cpu/grouped_gemm.h"
#include "cpu/pages.h"
#include "cpu/stats.h"
#include "cpu/thread_pool.h"
#include "cpu/topology.h"

namespace jax_moe::cpu {
namespace {

constexpr int kBatchRowsPerExpert = 512;
constexpr int kMinBatchRows = 4096;
constexpr int kWaveBytes = 32 << 20;
constexpr int kMinWaveColumns = 1024;  // Each wave packs the rows again.

struct Scratch {
  Scratch(const MoeShape& shape, Arena& arena) {
    const int64_t slots = shape.tokens * shape.top_k;
    const int64_t batch =
        std::max(kMinBatchRows, kBatchRowsPerExpert * shape.experts);
    batch_rows = std::min(slots, batch);
    // A batch ends with the token that fills it.
    const int64_t rows = std::min(slots, batch + shape.top_k);
    const int64_t size = SizeOf(shape.dtype), output = shape.output;
    const int64_t widest = std::max<int64_t>(
        kWaveBytes / std::max<int64_t>(batch_rows * size, 1), kMinWaveColumns);
    const int64_t waves = std::max<int64_t>(CeilDiv(output, widest), 1);
    wave_columns = RoundUp(CeilDiv(output, waves), kPanelColumns);
    activation_stride = RoundUp(int64_t{shape.intermediate}, kPanelColumns);

    row_tokens = arena.Take<int32_t>(rows);
    row_weights = arena.Take<float>(rows);
    token_rows = arena.Take<int32_t>(rows);
    token_ends = arena.Take<int32_t>(shape.tokens);
    activations = arena.Take<std::byte>(rows * activation_stride * size);
    results = arena.Take<std::byte>(
        shape.top_k == 1 ? 0 : rows * wave_columns * size);
  }

  int64_t batch_rows;
  int64_t wave_columns;
  int64_t activation_stride;
  int32_t* row_tokens;
  float* row_weights;
  int32_t* token_rows;  // The rows of one token after another's.
  int32_t* token_ends;  // Where each token's end in `token_rows`.
  void* activations;    // [row][activation_stride]
  void* results;        // [row][wave_columns], already weighted.
};

class Layer {
 public:
  Layer(const MoeProblem& problem, const Scratch& scratch)
      : problem_(problem),
        shape_(problem.shape),
        scratch_(scratch),
        held_(problem),
        kernels_(*ChosenKernels().kernels) {}

  void Run() {
    const int64_t batch_rows = EvenBatchRows();
    for (int64_t first = 0, last; first < shape_.tokens; first = last) {
      last = Sort(first, batch_rows);
      if (first == 0) FaultInBuffers();
      // With one slot a token, results go straight to y.
      const int64_t wave = direct() ? shape_.output : scratch_.wave_columns;
      for (int64_t column = 0; column < shape_.output; column += wave) {
        const int columns = std::min(wave, shape_.output - column);
        Multiply(column, columns);
        Combine(first, last, column, columns);
      }
    }
  }

 private:
  struct Group {
    int expert;
    int first_row;
    int rows;
  };

  bool direct() const { return shape_.top_k == 1; }

  void FaultInBuffers() const {
    const int64_t size = SizeOf(shape_.dtype);
    FaultIn({{scratch_.activations, rows_ * scratch_.activation_stride * size},
             {scratch_.results,
              direct() ? 0 : rows_ * scratch_.wave_columns * size},
             {problem_.y, shape_.tokens * shape_.output * size}});
  }

  // A short last batch would read all the weights for a few rows.
  int64_t EvenBatchRows() const {
    const int64_t slots = shape_.tokens * shape_.top_k;
    if (slots <= scratch_.batch_rows) return slots + 1;
    const int64_t rows =
        1 + std::count_if(problem_.ids, problem_.ids + slots,
                          [&](int32_t id) { return held_.Find(id) >= 0; });
    return CeilDiv(rows, CeilDiv(rows, scratch_.batch_rows + 1));
  }

  // A stable counting sort of the batch that starts at token `first`. Returns
  // the batch's end.
  int64_t Sort(int64_t first, int64_t batch_rows) {
    const Clock::time_point start = Clock::now();
    const int top_k = shape_.top_k;
    std::vector<int> next_row(shape_.experts);
    int64_t last = first;
    for (rows_ = 0; last < shape_.tokens && rows_ < batch_rows; ++last) {
      for (int64_t slot = last * top_k; slot < (last + 1) * top_k; ++slot) {
        const int expert = held_.Find(problem_.ids[slot]);
        if (expert >= 0) ++next_row[expert], ++rows_;
      }
    }

    groups_.clear();
    for (int expert = 0, row = 0; expert < shape_.experts; ++expert) {
      const int rows = next_row[expert];
      if (rows > 0) groups_.push_back({expert, row, rows});
      next_row[expert] = row;
      row += rows;
    }
    // The busiest experts go first, so that short tasks fill the end.
    std::ranges::stable_sort(groups_, std::ranges::greater(), &Group::rows);

    int32_t placed = 0;
    for (int64_t token = first; token < last; ++token) {
      for (int64_t slot = token * top_k; slot < (token + 1) * top_k; ++slot) {
        const int expert = held_.Find(problem_.ids[slot]);
        if (expert < 0) continue;
        const int row = scratch_.token_rows[placed++] = next_row[expert]++;
        scratch_.row_tokens[row] = token;
        scratch_.row_weights[row] =
            WeightOf(problem_.weights, problem_.weights_by, slot, expert);
      }
      scratch_.token_ends[token] = placed;
    }
    stats[Stage::kSort].AddSince(start);
    return last;
  }

  // The first wave shares its stage with the gate and up projections.
  void Multiply(int column, int columns) const {
    std::vector<Gemm> gemms;
    gemms.reserve(2 * groups_.size());
    if (column == 0) {
      for (const Group& group : groups_) gemms.push_back(GateAndUp(group));
    }
    for (size_t i = 0; i < groups_.size(); ++i) {
      gemms.push_back(Down(groups_[i], column, columns));
      if (column == 0) gemms.back().after = i;
    }
    if (problem_.quantize_activations) {
      for (Gemm& gemm : gemms) gemm.round_rows = kernels_.rounds_rows(gemm);
    }
    MultiplyGroup(kernels_, gemms);
  }

  Gemm GateAndUp(const Group& group) const {
    const Weights up = MatrixOf(problem_.up, problem_.up_encoding, group, 0);
    Weights weights = up;
    if (shape_.gated) {
      weights = MatrixOf(problem_.gate, problem_.gate_encoding, group, 0);
      weights.data[1] = up.data[0];
      weights.encodings[1] = up.encodings[0];
    }
    const int n = shape_.intermediate;
    const Bias up_bias = BiasOf(problem_.up_bias, group, n, 0);
    return {
        .m = group.rows,
        .n = n,
        .k = shape_.hidden,
        .rows = {problem_.x, shape_.dtype, shape_.hidden,
                 scratch_.row_tokens + group.first_row},
        .weights = weights,
        .epilogue = {.out = RowsOf<void>(scratch_.activations,
                                         scratch_.activation_stride, group),
                     .scale_before =
                         problem_.weight_on_input ? WeightsOf(group) : nullptr,
                     .bias = {shape_.gated
                                  ? BiasOf(problem_.gate_bias, group, n, 0)
                                  : up_bias,
                              up_bias},
                     .activation = &problem_.activation,
                     .bypass_cache = Overflows(n)},
        .node = NodeOf(group)};
  }

  Gemm Down(const Group& group, int column, int columns) const {
    const Rows<void> y = {problem_.y, shape_.dtype, shape_.output,
                          scratch_.row_tokens + group.first_row};
    return {
        .m = group.rows,
        .n = columns,
        .k = shape_.intermediate,
        .rows = RowsOf<const void>(scratch_.activations,
                                   scratch_.activation_stride, group),
        .weights =
            MatrixOf(problem_.down, problem_.down_encoding, group, column),
        .epilogue = {.out = direct()
                                ? y
                                : RowsOf<void>(scratch_.results,
                                               scratch_.wave_columns, group),
                     .bias = {BiasOf(problem_.down_bias, group, shape_.output,
                                     column)},
                     .scale_after =
                         problem_.weight_on_input ? nullptr : WeightsOf(group),
                     .bypass_cache = Overflows(columns)},
        .node = NodeOf(group)};
  }

  // Adds up each token's rows in the order of its slots.
  void Combine(int64_t first, int64_t last, int column, int columns) const {
    if (direct() && rows_ == last - first) return;
    const int64_t token_bytes =
        int64_t{columns} * (shape_.top_k + 1) * SizeOf(shape_.dtype);
    const Rows<void> y = {problem_.y, shape_.dtype, shape_.output};
    const auto combine = [&](int64_t from, int64_t to, Workspace&) {
      for (int64_t token = first + from; token < first + to; ++token) {
        const int start = token == first ? 0 : scratch_.token_ends[token - 1];
        const int count = scratch_.token_ends[token] - start;
        if (direct() && count > 0) continue;
        const int coming = direct() || token + 1 == first + to
                               ? 0
                               : scratch_.token_ends[token + 1] - start - count;
        kernels_.add_rows({scratch_.results, shape_.dtype,
                           scratch_.wave_columns, scratch_.token_rows + start},
                          count, coming, columns, y.At(token, column));
      }
    };
    ParallelForRows(Stage::kCombine, last - first, token_bytes, combine);
  }

  // Whether this many columns of every row outgrow the cores' own caches.
  bool Overflows(int columns) const {
    return rows_ * columns * SizeOf(shape_.dtype) > kMaxCachedBytes;
  }

  int NodeOf(const Group& group) const {
    return topology_.NodeOfExpert(group.expert, shape_.experts);
  }

  Weights MatrixOf(const Matrices& stack, const Encoding& encoding,
                   const Group& group, int column) const {
    return cpu::MatrixOf(stack, encoding, shape_.dtype, problem_.transposed,
                         held_.Matrix(group.expert), column);
  }

  Bias BiasOf(Bias bias, const Group& group, int64_t width, int column) const {
    if (!bias.data) return {};
    return {Advance(bias.data, bias.dtype,
                    held_.Matrix(group.expert) * width + column),
            bias.dtype};
  }

  template <typename Void>
  Rows<Void> RowsOf(Void* data, int64_t stride, const Group& group) const {
    return {Advance(data, shape_.dtype, group.first_row * stride), shape_.dtype,
            stride};
  }

  const float* WeightsOf(const Group& group) const {
    return scratch_.row_weights + group.first_row;
  }

  const MoeProblem& problem_;
  const MoeShape& shape_;
  const Scratch& scratch_;
  const HeldExperts held_;
  const Kernels& kernels_;
  const Topology& topology_ = Topology::Get();
  std::vector<Group> groups_;  // Of the current batch.
  int64_t rows_ = 0;           // In the current batch.
};

}  // namespace

size_t Backend::MoeScratchBytes(const MoeShape& shape) {
  Arena arena;
  const Scratch scratch(shape, arena);
  return arena.bytes();
}

void Backend::Moe(const MoeProblem& problem, void* scratch_memory) {
  Arena arena(scratch_memory);
  const Scratch scratch(problem.shape, arena);
  Layer(problem, scratch).Run();
  RestAfter(problem.shape.tokens);
}

}  // namespace jax_moe::cpu
