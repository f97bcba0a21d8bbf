#ifndef JAX_MOE_CUDA_OFFLOAD_H_
#define JAX_MOE_CUDA_OFFLOAD_H_

#include <cuda_runtime_api.h>

#include "common/offload.h"

namespace jax_moe::gpu {

// Enqueues an offloaded layer, and may be captured in a graph. If the worker
// fails or is silent, the stream ends with a device-side assertion.
void Offload(cudaStream_t stream, const OffloadProblem& problem, void* scratch,
             void* moe_scratch);

}  // namespace jax_moe::gpu

#endif  // JAX_MOE_CUDA_OFFLOAD_H_
