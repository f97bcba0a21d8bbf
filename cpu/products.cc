// ragged_dot and grouped_gemm: products with no more than a store after them.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <numeric>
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

int64_t ResultBytes(const ProductOptions& options, const Product& product) {
  return int64_t{product.rows} * product.out * SizeOf(options.out_dtype);
}

// Product i has matrix `matrices[i]` of a stack of `stack_size`, and
// `weights_of(i)` finds it.
template <typename WeightsOf>
void MultiplyAll(const ProductOptions& options,
                 const std::vector<Product>& products,
                 const std::vector<int>& matrices, int stack_size,
                 WeightsOf weights_of) {
  int64_t result_bytes = 0;
  for (const Product& product : products) {
    result_bytes += ResultBytes(options, product);
  }
  std::vector<Gemm> gemms;
  gemms.reserve(products.size());
  for (const auto& [lhs, rhs, result, rows, in, out] : products) {
    gemms.push_back(
        {.m = rows,
         .n = out,
         .k = in,
         .rows = {lhs, options.dtype, in},
         .weights = weights_of(gemms.size()),
         .epilogue = {.out = {result, options.out_dtype, out},
                      .bypass_cache = result_bytes > kMaxCachedBytes},
         .node =
             Topology::Get().NodeOfExpert(matrices[gemms.size()], stack_size)});
  }
  MultiplyGroup(*ChosenKernels().kernels, gemms);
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
  std::vector<Product> products;
  std::vector<int> matrices;
  int first_held = 0, last_held = 0;
  for (int group = 0, row = 0; group < problem.groups; ++group) {
    const int rows =
        std::clamp(problem.group_sizes[group], 0, problem.rows - row);
    if (const int matrix = held.Find(group); matrix >= 0 && rows > 0) {
      if (products.empty()) first_held = row;
      last_held = row + rows;
      matrices.push_back(matrix);
      products.push_back({lhs.At(row, 0), problem.rhs.data, result.At(row, 0),
                          rows, problem.in, problem.out});
    }
    row += rows;
  }
  ZeroRows(result, 0, first_held);
  ZeroRows(result, last_held, problem.rows);
  MultiplyAll(options, products, matrices, problem.matrices, [&](size_t i) {
    return MatrixOf(problem.rhs, problem.rhs_encoding, options.dtype,
                    options.transposed, matrices[i]);
  });
}

void Backend::GroupedGemm(const GroupedGemmProblem& problem,
                          void* /*scratch*/) {
  std::vector<Region> results;
  for (const Product& product : problem.products) {
    results.push_back({product.result, ResultBytes(problem.options, product)});
  }
  FaultIn(results);
  std::vector<int> matrices(problem.products.size());
  std::iota(matrices.begin(), matrices.end(), 0);
  MultiplyAll(problem.options, problem.products, matrices, matrices.size(),
              [&](size_t i) -> Weights {
                const Product& product = problem.products[i];
                const bool transposed = problem.options.transposed;
                return {{product.rhs},
                        transposed ? product.in : product.out,
                        transposed};
              });
}

}  // namespace jax_moe::cpu
