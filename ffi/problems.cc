#include "ffi/problems.h"

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <span>
#include <string>

#include "common/encoding.h"
#include "common/problem.h"
#include "ffi/call.h"
#include "ffi/operands.h"

namespace jax_moe::ffi {
namespace {

struct Stack {
  Matrices matrices;
  Encoding encoding;
};

// The shape of a stack of matrices, after one or two leading axes.
class StackShape {
 public:
  StackShape(std::initializer_list<int64_t> leading)
      : rank_(leading.size() + 2) {
    std::ranges::copy(leading, sizes_);
  }

  std::span<const int64_t> Of(int64_t rows, int64_t columns) {
    sizes_[rank_ - 2] = rows;
    sizes_[rank_ - 1] = columns;
    return {sizes_, rank_};
  }

 private:
  size_t rank_;
  int64_t sizes_[4];
};

Stack ParseQuantized(const Call& call, const Operand& codes,
                     const Operand& scales, StackShape shape, int64_t in,
                     int64_t out) {
  const std::string name = codes.name();
  const Code code = call.EnumAttribute((name + "_format").c_str(), Code::kE2M1);
  const int block_out = call.Attribute<int32_t>((name + "_block_out").c_str());
  const int block_in = call.Attribute<int32_t>((name + "_block_in").c_str());
  const bool channels = block_out == 1 && block_in >= in;
  const bool groups =
      block_out == 1 && (block_in == 32 || block_in == 64 || block_in == 128);
  const bool squares = block_out == 128 && block_in == 128;
  Require(
      BitsOf(code) == 4 ? groups : channels || (code == Code::kE4M3 && squares),
      codes.name(), "has blocks of an unsupported size");

  const int64_t bytes = BytesOf(code, in);
  const int64_t rows = CeilDiv(out, block_out), blocks = CeilDiv(in, block_in);
  const bool exponents = code == Code::kE2M1;
  const xla::ffi::DataType type = code == Code::kInt8   ? xla::ffi::S8
                                  : code == Code::kE4M3 ? xla::ffi::F8E4M3FN
                                                        : xla::ffi::U8;
  return {{codes.Bytes(type, shape.Of(out, bytes)), out * bytes, bytes},
          {.scales = exponents
                         ? scales.Bytes(xla::ffi::U8, shape.Of(rows, blocks))
                         : scales.Data(scales.dtype(), shape.Of(rows, blocks)),
           .code = code,
           .scale_type = exponents ? ScaleType::kE8M0
                                   : static_cast<ScaleType>(scales.dtype()),
           .out_shift = std::countr_zero<unsigned>(block_out),
           .in_shift = block_in >= in ? kWholeRowShift
                                      : std::countr_zero<unsigned>(block_in),
           .matrix_stride = rows * blocks,
           .row_stride = blocks,
           .first_row = 0}};
}

// Matrices are quantized if they come with scales.
Stack ParseStack(const Call& call, const Operand& matrices,
                 const std::optional<Operand>& scales, DType dtype,
                 bool transposed, StackShape shape, int64_t in, int64_t out) {
  if (scales) return ParseQuantized(call, matrices, *scales, shape, in, out);
  const int64_t rows = transposed ? out : in, columns = transposed ? in : out;
  return {
      {matrices.Data(dtype, shape.Of(rows, columns)), rows * columns, columns},
      {}};
}

// The matrices of a fused stack that start at `out`.
Stack SecondHalf(Stack stack, const MoeProblem& problem, int64_t out) {
  const bool quantized = stack.encoding.quantized();
  const int64_t offset =
      quantized || problem.transposed ? out * stack.matrices.row_stride : out;
  stack.matrices.data = static_cast<const std::byte*>(stack.matrices.data) +
                        offset * (quantized ? 1 : SizeOf(problem.shape.dtype));
  stack.encoding.first_row = out;
  return stack;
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
  const std::optional<Operand> gate_bias = call.OptionalInput("gate_bias");
  const std::optional<Operand> up_bias = call.OptionalInput("up_bias");
  const std::optional<Operand> down_bias = call.OptionalInput("down_bias");
  const int32_t* const expert_offset = call.OptionalScalar("expert_offset");
  const int32_t* const layer = call.OptionalScalar("layer");
  const std::optional<Operand> down_scales = call.OptionalInput("down_scales");
  const std::optional<Operand> gate_scales = call.OptionalInput("gate_scales");
  const std::optional<Operand> up_scales = call.OptionalInput("up_scales");
  const std::optional<Operand> gate_up_scales =
      call.OptionalInput("gate_up_scales");
  const Operand y = call.Output("y");
  Require(gate_up ? !gate && !up : up.has_value(), "experts",
          "needs either gate_up or up");

  MoeProblem problem = {};
  problem.transposed = call.Attribute<bool>("transposed");
  problem.weight_on_input = call.Attribute<bool>("weight_on_input");
  problem.full_precision = call.Attribute<bool>("full_precision");
  problem.quantize_activations = call.OptionalFlag("quantize_activations");
  problem.activation = {
      .kind = call.EnumAttribute("activation", ActivationKind::kIdentity),
      .alpha = call.Attribute<float>("alpha"),
      .limit = call.Attribute<float>("limit"),
      .up_offset = call.Attribute<float>("up_offset")};
  problem.layers = down.dim32(0);
  problem.expert_offset = expert_offset;
  problem.layer = layer;
  // A quantized `down` may have a nibble of padding, so `up` gives this size.
  const bool out_first =
      problem.transposed || (gate_up ? gate_up_scales : up_scales);
  const int width = gate_up ? gate_up->dim32(out_first ? 2 : 3) / 2
                            : up->dim32(out_first ? 2 : 3);
  problem.shape = {.dtype = x.dtype(),
                   .tokens = x.dim(0),
                   .top_k = ids.dim32(1),
                   .experts = down.dim32(1),
                   .hidden = x.dim32(1),
                   .intermediate = width,
                   .output = y.dim32(1),
                   .gated = gate || gate_up};
  const auto& [dtype, tokens, top_k, experts, hidden, intermediate, output,
               gated] = problem.shape;
  Require(x.size() > 0 && ids.size() > 0 && down.size() > 0 && width > 0,
          "every array", "must be non-empty");
  Require(experts <= kMaxExperts, "down", "has too many experts");
  Narrow(ids.size(), "ids");
  Narrow(int64_t{problem.layers} * experts, "down");

  const auto parse = [&](const Operand& matrices,
                         const std::optional<Operand>& scales, int64_t in,
                         int64_t out) {
    return ParseStack(call, matrices, scales, problem.shape.dtype,
                      problem.transposed,
                      {problem.layers, problem.shape.experts}, in, out);
  };
  const Stack first = gate_up ? parse(*gate_up, gate_up_scales, hidden,
                                      int64_t{2} * intermediate)
                      : gate  ? parse(*gate, gate_scales, hidden, intermediate)
                              : Stack{};
  const Stack second = gate_up ? SecondHalf(first, problem, intermediate)
                               : parse(*up, up_scales, hidden, intermediate);
  const Stack last = parse(down, down_scales, intermediate, output);
  Require(
      !gated || (first.encoding.quantized() == second.encoding.quantized() &&
                 first.encoding.code == second.encoding.code),
      "gate and up", "differ in format");
  problem.gate = first.matrices;
  problem.gate_encoding = first.encoding;
  problem.up = second.matrices;
  problem.up_encoding = second.encoding;
  problem.down = last.matrices;
  problem.down_encoding = last.encoding;
  problem.gate_bias = ParseBias(gate_bias, problem, intermediate);
  problem.up_bias = ParseBias(up_bias, problem, intermediate);
  problem.down_bias = ParseBias(down_bias, problem, output);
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
  const int32_t* const group_offset = call.OptionalScalar("group_offset");
  const Stack stack =
      ParseStack(call, rhs, call.OptionalInput("rhs_scales"), options.dtype,
                 options.transposed, {matrices}, in, out);
  return {.options = options,
          .rows = rows,
          .in = in,
          .out = out,
          .groups = groups,
          .matrices = matrices,
          .lhs = lhs.Data(options.dtype, {rows, in}),
          .rhs = stack.matrices,
          .group_sizes = sizes.Ints({groups}),
          .group_offset = group_offset,
          .result = result.Data(options.out_dtype, {rows, out}),
          .rhs_encoding = stack.encoding};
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
