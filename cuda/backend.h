// The CUDA backend's operations. Each only enqueues kernels on `stream`: none
// allocates, reads device memory or waits, so all can be captured in a graph.
// Failures are thrown.

#ifndef JAX_MOE_CUDA_BACKEND_H_
#define JAX_MOE_CUDA_BACKEND_H_

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>

#include "common/problem.h"

namespace jax_moe::gpu {

struct Backend {
  static void Route(cudaStream_t stream, const RouteProblem& problem);

  static size_t MoeScratchBytes(const MoeShape& shape);
  static void Moe(cudaStream_t stream, const MoeProblem& problem,
                  void* scratch);

  static size_t RaggedDotScratchBytes(int groups);
  static void RaggedDot(cudaStream_t stream, const RaggedDotProblem& problem,
                        void* scratch);

  static size_t GroupedGemmScratchBytes(size_t products);
  static void GroupedGemm(cudaStream_t stream,
                          const GroupedGemmProblem& problem, void* scratch);

  static size_t ReduceRowsScratchBytes(int64_t rows, int64_t length);
  static void ReduceRows(cudaStream_t stream, const RowProblem& problem,
                         void* scratch);
};

}  // namespace jax_moe::gpu

#endif  // JAX_MOE_CUDA_BACKEND_H_
