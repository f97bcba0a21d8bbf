// ragged_dot and grouped_gemm: the grouped GEMM with nothing around it.

#include <cstddef>
#include <cstdint>

#include "common/arena.h"
#include "cuda/backend.h"
#include "cuda/gemm.h"
#include "cuda/launch.cuh"
#include "cuda/mma/plan.h"

namespace jax_moe::gpu {
namespace {

__global__ void ZeroCounter(int32_t* counter) {
  AdmitSuccessor();
  *counter = 0;
}

}  // namespace

size_t Backend::RaggedDotScratchBytes(int) {
  return Arena::BytesFor<int32_t>(1);
}

void Backend::RaggedDot(cudaStream_t stream, const RaggedDotProblem& problem,
                        void* scratch) {
  const ProductOptions& options = problem.options;
  Gemm gemm = {.dtype = options.dtype,
               .transposed = options.transposed,
               .full_precision = options.full_precision,
               .depth = problem.in,
               .groups = {.window = {.offset = problem.group_offset,
                                     .layers = 1,
                                     .experts = problem.matrices},
                          .count = problem.groups,
                          .rows = problem.rows,
                          .sizes = problem.group_sizes,
                          .top_k = 1},
               .rows = {.data = problem.lhs, .stride = problem.in},
               .weights = {problem.rhs},
               .encodings = {problem.rhs_encoding},
               .output = {.data = problem.result,
                          .stride = problem.out,
                          .columns = problem.out,
                          .is_float = options.out_dtype == DType::kF32,
                          .clear_rest = true}};
  Chain chain(stream);
  // Tall tiles differ in cost, and claiming them is worth a launch.
  if (RowsPerGroup(gemm.groups) >= 64 &&
      int64_t{problem.rows} * problem.out >= 1 << 22) {
    gemm.tile_counter = Arena(scratch).Take<int32_t>(1);
    gemm.await_groups = true;
    chain.Launch<ZeroCounter>({1, 1}, gemm.tile_counter);
  }
  RunGemm(chain, gemm);
}

size_t Backend::GroupedGemmScratchBytes(size_t products) {
  return Arena::BytesFor<mma::ListedProduct>(products);
}

void Backend::GroupedGemm(cudaStream_t stream,
                          const GroupedGemmProblem& problem, void* scratch) {
  Chain chain(stream);
  mma::RunProducts(
      chain, problem,
      Arena(scratch).Take<mma::ListedProduct>(problem.products.size()));
}

}  // namespace jax_moe::gpu
