#include <cstddef>

#include "cpu/backend.h"
#include "cpu/dispatch.h"
#include "cpu/stats.h"
#include "cpu/thread_count.h"
#include "ffi/module.h"
#include "nanobind/nanobind.h"
#include "nanobind/stl/optional.h"
#include "nanobind/stl/string.h"
#include "nanobind/stl/vector.h"

namespace jax_moe::ffi {
namespace {

namespace nb = nanobind;

nb::dict Info() {
  const cpu::KernelChoice& choice = cpu::ChosenKernels();
  nb::dict info;
  info["kernel"] = choice.name;
  info["reason"] = choice.reason;
  info["threads"] = cpu::ThreadCount();
  return info;
}

nb::dict Describe(const cpu::Tally& tally) {
  nb::dict description;
  description["count"] = tally.count.load();
  description["seconds"] = tally.nanoseconds.load() * 1e-9;
  return description;
}

nb::dict Stats() {
  nb::dict stages, stats;
  for (size_t i = 0; i < cpu::kStageNames.size(); ++i) {
    stages[cpu::kStageNames[i]] = Describe(cpu::stats.stages[i]);
  }
  stats["sleeps"] = cpu::stats.sleeps.load();
  stats["wakeups"] = Describe(cpu::stats.wakeups);
  stats["stages"] = stages;
  return stats;
}

}  // namespace

NB_MODULE(_cpu, module) {
  Module<cpu::Backend>::Define(module);
  module.def("kernels", cpu::KernelNames,
             "The kernels that can run on this machine, best first.");
  module.def(
      "select", cpu::SelectKernels, nb::arg("name").none(),
      "For tests: use this kernel from now on, or None for the default.");
  module.def("info", Info,
             "The kernel in use, the reason, and the pool's size.");
  module.def("stats", Stats, "The pool's counters and the time in each stage.");
  module.def("_cgroup_quota", cpu::CgroupQuota, nb::arg("root"),
             "For tests: the CPU quota that the files under `root` describe.");
}

}  // namespace jax_moe::ffi
