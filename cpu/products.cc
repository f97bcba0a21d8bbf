// ragged_dot and grouped_gemm: products with no more than a store after them.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <vector>

#include "common/problem.h"
#include "cpu/backend.h"
#include "cpu/dispatch.h"
#include "cpu/gemm.h"
#include "cpu/grouped_gemm.h"
#include "cpu/pages.h"
#include "cpu/thread_pool.h"
#include "cpu/topology.h"

namespace jax_moe::cpu {
namespace {

int64_t ResultBytes(const Gemm& gemm) {
  return gemm.m * gemm.n * SizeOf(gemm.epilogue.out.dtype);
}

// The product has matrix `matrix` of `matrices`.
Gemm GemmOf(const ProductOptions& options, const Product& product,
            const Weights& weights, int matrix, int matrices) {
  return {.m = product.rows,
          .n = product.out,
          .k = product.in,
          .rows = {product.lhs, options.dtype, product.in},
          .weights = weights,
          .epilogue = {.out = {product.result, options.out_dtype, product.out}},
          .node = Topology::Get().NodeOfExpert(matrix, matrices)};
}

void MultiplyAll(std::vector<Gemm>& gemms) {
  int64_t rows = 0, result_bytes = 0;
  for (const Gemm& gemm : gemms) {
    rows += gemm.m;
    result_bytes += ResultBytes(gemm);
  }
  for (Gemm& gemm : gemms) {
    gemm.epilogue.bypass_cache = result_bytes > kMaxCachedBytes;
  }
  MultiplyGroup(*ChosenKernels().kernels, gemms);
  RestAfter(rows);
}

void ZeroRows(const Rows<void>& rows, int64_t first, int64_t last) {
  if (first == last) return;
  const int64_t row_bytes = rows.stride * SizeOf(rows.dtype);
  ParallelForRows(Stage::kRows, last - first, row_bytes,
                  [&](int64_t from, int64_t to, Workspace&) {
                    memset(rows.At(first + from, 0), 0,
                           (to - from) * row_bytes);
                  });
}

}  // namespace

void Backend::RaggedDot(const RaggedDotProblem& problem, void* /*scratch*/) {
  const ProductOptions& options = problem.options;
  const HeldExperts held({problem.group_offset, nullptr, 1, problem.matrices});
  const Rows<const void> lhs = {problem.lhs, options.dtype, problem.in};
  const Rows<void> result = {problem.result, options.out_dtype, problem.out};
  FaultIn({{problem.result,
            result.Offset(problem.rows, 0) * SizeOf(options.out_dtype)}});

  // The held groups are consecutive, and so are their rows.
  std::vector<Gemm> gemms;
  gemms.reserve(std::min({problem.groups, problem.matrices, problem.rows}));
  int first_held = 0, last_held = 0;
  for (int group = 0, row = 0; group < problem.groups; ++group) {
    const int rows =
        std::clamp(problem.group_sizes[group], 0, problem.rows - row);
    if (const int matrix = held.Find(group); matrix >= 0 && rows > 0) {
      if (gemms.empty()) first_held = row;
      last_held = row + rows;
      const Weights weights =
          MatrixOf(problem.rhs, problem.rhs_encoding, options.dtype,
                   options.transposed, matrix);
      gemms.push_back(GemmOf(options,
                             {lhs.At(row, 0), weights.data[0],
                              result.At(row, 0), rows, problem.in, problem.out},
                             weights, matrix, problem.matrices));
    }
    row += rows;
  }
  ZeroRows(result, 0, first_held);
  ZeroRows(result, last_held, problem.rows);
  MultiplyAll(gemms);
}

void Backend::GroupedGemm(const GroupedGemmProblem& problem,
                          void* /*scratch*/) {
  const bool transposed = problem.options.transposed;
  std::vector<Gemm> gemms;
  std::vector<Region> results;
  gemms.reserve(problem.products.size());
  for (const Product& product : problem.products) {
    const Weights weights = {
        {product.rhs}, transposed ? product.in : product.out, transposed};
    gemms.push_back(GemmOf(problem.options, product, weights, gemms.size(),
                           problem.products.size()));
    results.push_back({product.result, ResultBytes(gemms.back())});
  }
  FaultIn(results);
  MultiplyAll(gemms);
}

}  // namespace jax_moe::cpu
