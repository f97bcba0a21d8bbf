// The custom call of an offloaded layer:
//
// (`ParseMoe`'s operands for all the experts; if some are hot, those for the
//  hot ones and hot_index [L,E])
//     -> (y, partial sums as y, scratch, moe's scratch)
// `ParseMoe`'s attributes, with `present` running on through the second set;
// bool has_hot; int32 chunks, chunk_size; float read_cost, row_cost, patience.

#ifndef JAX_MOE_FFI_OFFLOAD_H_
#define JAX_MOE_FFI_OFFLOAD_H_

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "common/offload.h"
#include "common/problem.h"
#include "ffi/call.h"
#include "ffi/operands.h"
#include "ffi/problems.h"

namespace jax_moe::ffi {

inline OffloadProblem ParseOffload(Call& call) {
  OffloadProblem problem = {.all = ParseMoe(call),
                            .hot = {},
                            .hot_index = nullptr,
                            .chunks = {call.Attribute<int32_t>("chunks"),
                                       call.Attribute<int32_t>("chunk_size")},
                            .cost = {call.Attribute<float>("read_cost"),
                                     call.Attribute<float>("row_cost")},
                            .patience = call.Attribute<float>("patience")};
  const MoeShape& shape = problem.all.shape;
  Require(problem.all.weights_by == WeightsBy::kSlot, "weights",
          "has the wrong shape");
  const auto [count, size] = problem.chunks;
  Require(count >= 0 && count <= shape.experts && size >= 1 &&
              size <= shape.experts,
          "chunks", "is out of range");
  if (!call.Attribute<bool>("has_hot")) {
    problem.hot.y =
        call.Output("partial").Data(shape.dtype, {shape.tokens, shape.output});
    return problem;
  }
  problem.hot = ParseMoe(call);
  const MoeShape& hot = problem.hot.shape;
  Require(hot.dtype == shape.dtype && hot.tokens == shape.tokens &&
              hot.top_k == shape.top_k && hot.output == shape.output,
          "the hot experts", "differ from the others");
  problem.hot_index =
      call.Input("hot_index").Ints({problem.all.layers, shape.experts});
  return problem;
}

// For `Module::Register`. `kOffload` is the backend's function.
template <typename Backend, auto kOffload, typename... Stream>
struct RunOffload {
  static constexpr char kName[] = "jax_moe_offloaded_moe";

  static void Run(Stream... stream, Call& call) {
    const OffloadProblem problem = ParseOffload(call);
    Arena measure;
    const Staging staging(problem, measure);
    int64_t expert_bytes = 0;
    for (int i = 0; i < staging.count; ++i) {
      expert_bytes += staging.arrays[i].bytes;
    }
    void* scratch = call.Output("scratch").Scratch(
        OffloadScratch::Bytes(problem.all.shape, problem.chunks, expert_bytes));
    const size_t moe_bytes = std::max(
        problem.hot_index ? Backend::MoeScratchBytes(problem.hot.shape) : 0,
        problem.chunks.count ? Backend::MoeScratchBytes(staging.problem.shape)
                             : 0);
    kOffload(stream..., problem, scratch,
             call.Output("moe's scratch").Scratch(moe_bytes));
  }
};

}  // namespace jax_moe::ffi

#endif  // JAX_MOE_FFI_OFFLOAD_H_
