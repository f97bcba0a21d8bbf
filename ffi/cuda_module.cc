#include <string_view>
#include <vector>

#include "cuda/backend.h"
#include "cuda/device.h"
#include "cuda/lines.h"
#include "cuda/offload.h"
#include "ffi/module.h"
#include "nanobind/nanobind.h"
#include "nanobind/stl/optional.h"
#include "nanobind/stl/string.h"
#include "nanobind/stl/string_view.h"
#include "nanobind/stl/vector.h"

namespace jax_moe::gpu {
namespace {

std::vector<std::string_view> Kernels() {
  if (!HasDevice()) return {};
  return AvailableKernels(CurrentDevice());
}

nanobind::dict Info() {
  nanobind::dict info;
  if (Kernels().empty()) {
    info["kernel"] = "none";
    info["reason"] = "no driver, or no card of compute capability 8.0 or later";
    return info;
  }
  const Device& device = CurrentDevice();
  const KernelChoice choice = ChooseKernel(device);
  info["kernel"] = choice.kernel;
  info["reason"] = choice.reason;
  info["device"] = device.name;
  return info;
}

// Cards before Hopper have PCIe 4, and later ones PCIe 5.
double LinkBytes() {
  return HasDevice() && CurrentDevice().capability < 90 ? 24e9 : 48e9;
}

}  // namespace

NB_MODULE(_cuda, module) {
  ffi::Module<Backend, cudaStream_t>::Define<Offload>(module);
  module.def("connect_worker", [](const nanobind::capsule& open_mailbox) {
    ConnectWorker(reinterpret_cast<OpenMailbox>(open_mailbox.data()));
  });
  module.def("link_bytes", &LinkBytes);
  module.def("kernels", &Kernels);
  module.def("info", &Info);
  module.def("select", &SelectKernel, nanobind::arg("name").none());
}

}  // namespace jax_moe::gpu
