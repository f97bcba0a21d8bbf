// The current card, and which tensor-core kernel it gets.

#ifndef JAX_MOE_CUDA_DEVICE_H_
#define JAX_MOE_CUDA_DEVICE_H_

#include <cuda_runtime_api.h>

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace jax_moe::gpu {

// Throws unless `status` is success.
void Check(cudaError_t status, const char* action);

struct Device {
  int ordinal;
  int capability;  // 90 for 9.0.
  int sms;
  int shared_bytes;  // The most that one block may have.
  std::string name;
};

bool HasDevice();
const Device& CurrentDevice();

inline constexpr std::string_view kWgmma = "wgmma", kMma = "mma";

// Those that can run on `device`, best first.
std::vector<std::string_view> AvailableKernels(const Device& device);

struct KernelChoice {
  std::string_view kernel;
  const char* reason;
};

KernelChoice ChooseKernel(const Device& device);

// Overrides the choice, for tests.
void SelectKernel(const std::optional<std::string>& name);

}  // namespace jax_moe::gpu

#endif  // JAX_MOE_CUDA_DEVICE_H_
