// Translates custom calls into problems, throwing std::invalid_argument on a
// malformed one. A question mark below marks an optional operand.
//
// Matrices NAME that come with NAME_scales are quantized, as in
// common/encoding.h, and bring the int32 attributes NAME_format, NAME_block_out
// and NAME_block_in.

#ifndef JAX_MOE_FFI_PROBLEMS_H_
#define JAX_MOE_FFI_PROBLEMS_H_

#include "common/problem.h"
#include "ffi/call.h"

namespace jax_moe::ffi {

// (logits [T,E], bias [E]?) -> (ids [T,k], weights [T,k])
// int32 present, score, num_groups, top_groups, group_score; bool renormalize;
// float scale.
RouteProblem ParseRoute(Call& call);

// (x [T,H], ids [T,k], weights [T,k], down [L,E,I,N], gate [L,E,H,I]?,
//  up [L,E,H,I]?, gate_up [L,E,H,2I]?, gate_bias [L,E,I]?, up_bias [L,E,I]?,
//  down_bias [L,E,N]?, expert_offset []?, layer []?, down_scales?,
//  gate_scales?, up_scales?, gate_up_scales?) -> (y [T,N], scratch)
// int32 present, activation; float alpha, limit, up_offset; bool transposed,
// weight_on_input, full_precision, quantize_activations?. `transposed` swaps
// the matrices' axes. The weights may also be [E], one an expert, or [], one
// for all.
MoeProblem ParseMoe(Call& call);

// (lhs [M,K], rhs [G,K,N], group_sizes [S], group_offset []?, rhs_scales?)
//     -> (result [M,N], scratch)
// int32 present; bool transposed, full_precision.
RaggedDotProblem ParseRaggedDot(Call& call);

// (lhs_0 [M,K], rhs_0 [K,N], lhs_1, ...) -> (result_0 [M,N], ..., scratch)
// bool transposed, full_precision.
GroupedGemmProblem ParseGroupedGemm(Call& call);

// (x [R,C]) -> (y [R,C] or float32 [R], scratch)
// int32 reduction.
RowProblem ParseReduceRows(Call& call);

}  // namespace jax_moe::ffi

#endif  // JAX_MOE_FFI_PROBLEMS_H_
