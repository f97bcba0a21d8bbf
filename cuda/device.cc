#include "cuda/device.h"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <map>
#include <mutex>
#include <stdexcept>

namespace jax_moe::gpu {
namespace {

std::atomic<const std::string_view*> selected = nullptr;

const std::string_view* FindKernel(const Device& device, std::string_view name,
                                   const char* source) {
  const std::vector<std::string_view> available = AvailableKernels(device);
  if (std::ranges::find(available, name) != available.end())
    return name == kWgmma ? &kWgmma : &kMma;
  std::string message =
      source + (" is '" + std::string(name) + "'; " + device.name + " runs:");
  for (std::string_view kernel : available) message.append(" ").append(kernel);
  throw std::invalid_argument(message);
}

}  // namespace

void Check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Or the next call would report it again.
  throw std::runtime_error(std::string(action) + ": " +
                           cudaGetErrorString(status));
}

bool HasDevice() {
  int count = 0;
  return cudaGetDeviceCount(&count) == cudaSuccess && count > 0;
}

const Device& CurrentDevice() {
  // Never destroyed: XLA's threads may still call while the process exits.
  static auto& mutex = *new std::mutex;
  static auto& devices = *new std::map<int, Device>;
  int ordinal;
  Check(cudaGetDevice(&ordinal), "finding the current device");
  const std::lock_guard lock(mutex);
  if (!devices.contains(ordinal)) {
    cudaDeviceProp card;
    Check(cudaGetDeviceProperties(&card, ordinal),
          "reading the device's properties");
    devices[ordinal] = {
        .ordinal = ordinal,
        .capability = 10 * card.major + card.minor,
        .sms = card.multiProcessorCount,
        .shared_bytes = static_cast<int>(card.sharedMemPerBlockOptin),
        .name = card.name};
  }
  return devices[ordinal];
}

std::vector<std::string_view> AvailableKernels(const Device& device) {
  if (device.capability == 90) return {kWgmma, kMma};
  if (device.capability >= 80) return {kMma};
  return {};
}

KernelChoice ChooseKernel(const Device& device) {
  if (device.capability < 80) {
    throw std::runtime_error(
        device.name + " is too old: compute capability 8.0 or later is needed");
  }
  if (const std::string_view* kernel = selected.load())
    return {*kernel, "selected by the program"};
  static constexpr char kVariable[] = "JAX_MOE_CUDA_KERNEL";
  static const char* const forced = std::getenv(kVariable);
  if (forced && *forced)
    return {*FindKernel(device, forced, kVariable),
            "set by JAX_MOE_CUDA_KERNEL"};
  if (device.capability == 90) return {kWgmma, "the card is a Hopper"};
  return {kMma, "wgmma needs a Hopper card"};
}

void SelectKernel(const std::optional<std::string>& name) {
  selected = name ? FindKernel(CurrentDevice(), *name, "the kernel") : nullptr;
}

}  // namespace jax_moe::gpu
