#include "ffi/problems.h"

#include <cstddef>
#include <cstdint>
#include <optional>

#include "common/problem.h"
#include "ffi/call.h"
#include "ffi/operands.h"

namespace jax_moe::ffi {
namespace {

Matrices ParseMatrices(const Operand& stack, const MoeProblem& problem,
                       int64_t in, int64_t out) {
  const int64_t rows = problem.transposed ? out : in;
  const int64_t columns = problem.transposed ? in : out;
  return {stack.Data(problem.shape.dtype,
                     {problem.layers, problem.shape.experts, rows, columns}),
          rows * columns, columns};
}

Bias ParseBias(const std::optional<Operand>& bias, const MoeProblem& problem,
               int64_t out) {
  if (!bias) return {};
  return {
      bias->Data(bias->dtype(), {problem.layers, problem.shape.experts, out}),
      bias->dtype()};
}

ProductOptions ParseOptions(const Call& call, const Operand& lhs,
                            const Operand& result) {
  Require(result.dtype() == lhs.dtype() || result.dtype() == DType::kF32,
          "result", "has the wrong dtype");
  return {.dtype = lhs.dtype(),
          .out_dtype = result.dtype(),
          .transposed = call.Attribute<bool>("transposed"),
          .full_precision = call.Attribute<bool>("full_precision")};
}

}  // namespace

RouteProblem ParseRoute(Call& call) {
  const Operand logits = call.Input("logits");
  const std::optional<Operand> bias = call.OptionalInput("bias");
  const Operand ids = call.Output("ids"), weights = call.Output("weights");
  const int64_t tokens = logits.dim(0);
  const int experts = logits.dim32(1), top_k = ids.dim32(1);
  const RouteProblem problem = {
      .dtype = logits.dtype(),
      .tokens = tokens,
      .experts = experts,
      .top_k = top_k,
      .score = call.EnumAttribute("score", Score::kSqrtSoftplus),
      .renormalize = call.Attribute<bool>("renormalize"),
      .scale = call.Attribute<float>("scale"),
      .num_groups = call.Attribute<int32_t>("num_groups"),
      .top_groups = call.Attribute<int32_t>("top_groups"),
      .group_score = call.EnumAttribute("group_score", GroupScore::kMax),
      .logits = logits.Data(logits.dtype(), {tokens, experts}),
      .bias = bias ? bias->Floats({experts}) : nullptr,
      .ids = ids.Ints({tokens, top_k}),
      .weights = weights.Floats({tokens, top_k})};
  Require(experts <= kMaxExperts, "logits", "has too many experts");
  Require(problem.num_groups >= 1 && experts % problem.num_groups == 0,
          "num_groups", "does not divide the experts");
  Require(problem.top_groups >= 1 && problem.top_groups <= problem.num_groups,
          "top_groups", "is out of range");
  Require(
      top_k >= 1 && top_k <= experts / problem.num_groups * problem.top_groups,
      "top_k", "is out of range");
  return problem;
}

MoeProblem ParseMoe(Call& call) {
  const Operand x = call.Input("x"), ids = call.Input("ids");
  const Operand weights = call.Input("weights"), down = call.Input("down");
  const std::optional<Operand> gate = call.OptionalInput("gate");
  const std::optional<Operand> up = call.OptionalInput("up");
  const std::optional<Operand> gate_up = call.OptionalInput("gate_up");
  const Operand y = call.Output("y");
  Require(gate_up ? !gate && !up : up.has_value(), "experts",
          "needs either gate_up or up");

  MoeProblem problem = {};
  problem.transposed = call.Attribute<bool>("transposed");
  problem.weight_on_input = call.Attribute<bool>("weight_on_input");
  problem.full_precision = call.Attribute<bool>("full_precision");
  problem.activation = {
      .kind = call.EnumAttribute("activation", ActivationKind::kIdentity),
      .alpha = call.Attribute<float>("alpha"),
      .limit = call.Attribute<float>("limit"),
      .up_offset = call.Attribute<float>("up_offset")};
  problem.layers = down.dim32(0);
  problem.shape = {.dtype = x.dtype(),
                   .tokens = x.dim(0),
                   .top_k = ids.dim32(1),
                   .experts = down.dim32(1),
                   .hidden = x.dim32(1),
                   .intermediate = down.dim32(problem.transposed ? 3 : 2),
                   .output = y.dim32(1),
                   .gated = gate || gate_up};
  const auto& [dtype, tokens, top_k, experts, hidden, intermediate, output,
               gated] = problem.shape;
  Require(x.size() > 0 && ids.size() > 0 && down.size() > 0, "every array",
          "must be non-empty");
  Require(experts <= kMaxExperts, "down", "has too many experts");
  Narrow(ids.size(), "ids");
  Narrow(int64_t{problem.layers} * experts, "down");

  if (gate_up) {
    problem.gate = problem.up =
        ParseMatrices(*gate_up, problem, hidden, int64_t{2} * intermediate);
    const int64_t half =
        problem.transposed ? int64_t{intermediate} * hidden : intermediate;
    problem.up.data =
        static_cast<const std::byte*>(problem.gate.data) + half * SizeOf(dtype);
  } else {
    if (gate)
      problem.gate = ParseMatrices(*gate, problem, hidden, intermediate);
    problem.up = ParseMatrices(*up, problem, hidden, intermediate);
  }
  problem.down = ParseMatrices(down, problem, intermediate, output);
  problem.gate_bias =
      ParseBias(call.OptionalInput("gate_bias"), problem, intermediate);
  problem.up_bias =
      ParseBias(call.OptionalInput("up_bias"), problem, intermediate);
  problem.down_bias =
      ParseBias(call.OptionalInput("down_bias"), problem, output);
  problem.expert_offset = call.OptionalScalar("expert_offset");
  problem.layer = call.OptionalScalar("layer");
  problem.x = x.Data(dtype, {tokens, hidden});
  problem.ids = ids.Ints({tokens, top_k});
  if (weights.rank() == 0) {
    problem.weights_by = WeightsBy::kNothing;
    problem.weights = weights.Floats({});
  } else if (weights.rank() == 1) {
    problem.weights_by = WeightsBy::kExpert;
    problem.weights = weights.Floats({experts});
  } else {
    problem.weights_by = WeightsBy::kSlot;
    problem.weights = weights.Floats({tokens, top_k});
  }
  problem.y = y.Data(dtype, {tokens, output});
  return problem;
}

RaggedDotProblem ParseRaggedDot(Call& call) {
  const Operand lhs = call.Input("lhs"), rhs = call.Input("rhs");
  const Operand sizes = call.Input("group_sizes"),
                result = call.Output("result");
  Require(lhs.size() > 0 && rhs.size() > 0 && sizes.size() > 0, "every array",
          "must be non-empty");
  const ProductOptions options = ParseOptions(call, lhs, result);
  const int rows = lhs.dim32(0), in = lhs.dim32(1), out = result.dim32(1);
  const int groups = sizes.dim32(0), matrices = rhs.dim32(0);
  const int64_t major = options.transposed ? out : in,
                minor = options.transposed ? in : out;
  return {.options = options,
          .rows = rows,
          .in = in,
          .out = out,
          .groups = groups,
          .matrices = matrices,
          .lhs = lhs.Data(options.dtype, {rows, in}),
          .rhs = {rhs.Data(options.dtype, {matrices, major, minor}),
                  major * minor, minor},
          .group_sizes = sizes.Ints({groups}),
          .group_offset = call.OptionalScalar("group_offset"),
          .result = result.Data(options.out_dtype, {rows, out})};
}

GroupedGemmProblem ParseGroupedGemm(Call& call) {
  Require(call.inputs() > 0 && call.inputs() % 2 == 0, "operands",
          "must come in pairs");
  GroupedGemmProblem problem;
  const ProductOptions& options = problem.options;
  problem.products.reserve(call.inputs() / 2);
  for (size_t i = 0; i < call.inputs() / 2; ++i) {
    const Operand lhs = call.Input("lhs"), rhs = call.Input("rhs");
    const Operand result = call.Output("result");
    Require(lhs.size() > 0 && rhs.size() > 0, "every array",
            "must be non-empty");
    if (i == 0) problem.options = ParseOptions(call, lhs, result);
    const int rows = lhs.dim32(0), in = lhs.dim32(1), out = result.dim32(1);
    problem.products.push_back(
        {.lhs = lhs.Data(options.dtype, {rows, in}),
         .rhs = options.transposed ? rhs.Data(options.dtype, {out, in})
                                   : rhs.Data(options.dtype, {in, out}),
         .result = result.Data(options.out_dtype, {rows, out}),
         .rows = rows,
         .in = in,
         .out = out});
  }
  return problem;
}

RowProblem ParseReduceRows(Call& call) {
  const Operand x = call.Input("x"), y = call.Output("y");
  Require(x.size() > 0, "x", "must be non-empty");
  const Reduction reduction =
      call.EnumAttribute("reduction", Reduction::kSumOfSquares);
  const int64_t rows = x.dim(0), length = x.dim(1);
  return {.reduction = reduction,
          .dtype = x.dtype(),
          .rows = rows,
          .length = length,
          .x = x.Data(x.dtype(), {rows, length}),
          .y = reduction == Reduction::kSoftmax
                   ? y.Data(x.dtype(), {rows, length})
                   : y.Floats({rows})};
}

}  // namespace jax_moe::ffi
