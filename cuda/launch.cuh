// Kernel launches, chained by programmatic dependent launch where the card has
// it: a kernel may start while its predecessor still runs.

#ifndef JAX_MOE_CUDA_LAUNCH_CUH_
#define JAX_MOE_CUDA_LAUNCH_CUH_

#include <cuda_runtime.h>

#include <atomic>
#include <cstdint>
#include <stdexcept>
#include <utility>

#include "cuda/device.h"

namespace jax_moe::gpu {

inline constexpr int kWarpSize = 32;
inline constexpr unsigned kAllLanes = 0xffffffff;

__device__ __forceinline__ int Lane() { return threadIdx.x % kWarpSize; }

// Returns once the previous kernel has ended and its writes are visible. Every
// chained kernel calls it, so that kernels also end in order.
__device__ __forceinline__ void AwaitPredecessor() {
#if __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
#endif
}

// Lets the next kernel start. From then on it may read whatever this kernel
// could read at this point.
__device__ __forceinline__ void AdmitSuccessor() {
#if __CUDA_ARCH__ >= 900
  cudaTriggerProgrammaticLaunchCompletion();
#endif
}

// Tiles and blocks are numbered in 32 bits.
inline int CheckedCount(int64_t count) {
  if (!std::in_range<int>(count))
    throw std::invalid_argument("the problem needs more than 2^31 tiles");
  return count;
}

struct Grid {
  int64_t blocks;
  int threads;
  int shared_bytes = 0;
  int cluster = 1;
};

// The kernels of one call. The first is an ordinary launch, as it follows code
// that is not ours.
class Chain {
 public:
  explicit Chain(cudaStream_t stream)
      : stream_(stream), device_(CurrentDevice()) {}

  const Device& device() const { return device_; }

  // Code compiled for an older card has no dependency wait and no clusters,
  // even when a newer card runs it.
  template <auto kKernel>
  bool IsForHopper() {
    return Prepare<kKernel>() >= 90;
  }

  template <auto kKernel, typename... Arguments>
  void Launch(const Grid& grid, const Arguments&... arguments) {
    cudaLaunchAttribute attributes[2];
    cudaLaunchConfig_t config = {
        .gridDim = dim3(grid.blocks),
        .blockDim = dim3(grid.threads),
        .dynamicSmemBytes = static_cast<size_t>(grid.shared_bytes),
        .stream = stream_,
        .attrs = attributes};
    if (IsForHopper<kKernel>() && started_) {
      attributes[config.numAttrs++] = {
          .id = cudaLaunchAttributeProgrammaticStreamSerialization,
          .val = {.programmaticStreamSerializationAllowed = 1}};
    }
    if (grid.cluster > 1) {
      attributes[config.numAttrs++] = {
          .id = cudaLaunchAttributeClusterDimension,
          .val = {.clusterDim = {static_cast<unsigned>(grid.cluster), 1, 1}}};
    }
    Check(cudaLaunchKernelEx(&config, kKernel, arguments...),
          "launching a kernel");
    started_ = true;
  }

 private:
  // Lifts the kernel's shared-memory limit, once a device. Returns the
  // architecture its source was compiled for.
  template <auto kKernel>
  int Prepare() {
    constexpr int kCachedDevices = 64;
    static std::atomic<int> cache[kCachedDevices];
    const bool cacheable = device_.ordinal < kCachedDevices;
    if (cacheable && cache[device_.ordinal]) return cache[device_.ordinal];
    cudaFuncAttributes kernel;
    Check(cudaFuncGetAttributes(&kernel, kKernel), "loading a kernel");
    Check(cudaFuncSetAttribute(kKernel,
                               cudaFuncAttributeMaxDynamicSharedMemorySize,
                               device_.shared_bytes - kernel.sharedSizeBytes),
          "raising a kernel's shared memory");
    if (cacheable) cache[device_.ordinal] = kernel.ptxVersion;
    return kernel.ptxVersion;
  }

  cudaStream_t stream_;
  const Device& device_;
  bool started_ = false;
};

}  // namespace jax_moe::gpu

#endif  // JAX_MOE_CUDA_LAUNCH_CUH_
