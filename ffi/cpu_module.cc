#include <cstddef>
#include <cstdint>

#include "cpu/backend.h"
#include "cpu/dispatch.h"
#include "cpu/offload.h"
#include "cpu/placement.h"
#include "cpu/stats.h"
#include "cpu/thread_count.h"
#include "cpu/thread_pool.h"
#include "cpu/topology.h"
#include "cpu/worker.h"
#include "ffi/module.h"
#include "nanobind/nanobind.h"
#include "nanobind/stl/optional.h"
#include "nanobind/stl/pair.h"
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
  info["NUMA nodes"] = cpu::Topology::Get().size();
  return info;
}

nb::tuple Describe(const cpu::Tally& tally) {
  return nb::make_tuple(tally.count.load(), tally.nanoseconds.load() * 1e-9);
}

nb::dict Stats() {
  nb::dict stages, stats;
  for (size_t i = 0; i < cpu::kStageNames.size(); ++i) {
    stages[cpu::kStageNames[i]] = Describe(cpu::stats.stages[i]);
  }
  stats["sleeps"] = cpu::stats.sleeps.load();
  stats["wakeups"] = Describe(cpu::stats.wakeups);
  stats["stages"] = stages;
  stats["local_tasks"] = cpu::stats.local_tasks.load();
  stats["remote_tasks"] = cpu::stats.remote_tasks.load();
  return stats;
}

size_t OffloadScratchBytes(int64_t tokens, int top_k, int experts, int output,
                           int chunks, int chunk_size, int64_t expert_bytes) {
  MoeShape shape = {};
  shape.tokens = tokens;
  shape.top_k = top_k;
  shape.experts = experts;
  shape.output = output;
  return OffloadScratch::Bytes(shape, {chunks, chunk_size}, expert_bytes);
}

void RunEmptyStages(int stages) {
  for (int stage = 0; stage < stages; ++stage) {
    cpu::ParallelFor(cpu::Stage::kRows, cpu::ThreadCount(),
                     [](int64_t, cpu::Workspace&) {});
  }
}

}  // namespace

NB_MODULE(_cpu, module) {
  Module<cpu::Backend>::Define<cpu::Offload>(module);
  module.attr("open_mailbox") =
      nb::capsule(reinterpret_cast<void*>(OpenMailbox{cpu::NewMailbox}));
  module.def("offload_scratch_bytes", OffloadScratchBytes, nb::arg("tokens"),
             nb::arg("top_k"), nb::arg("experts"), nb::arg("output"),
             nb::arg("chunks"), nb::arg("chunk_size"), nb::arg("expert_bytes"));
  module.def(
      "_inject_fault",
      [](int32_t fault) { cpu::InjectFault(static_cast<cpu::Fault>(fault)); },
      "For tests: the offload worker works (0), fails (1) or is silent (2).");
  module.def("kernels", cpu::KernelNames,
             "The kernels that can run on this machine, best first.");
  module.def(
      "select", cpu::SelectKernels, nb::arg("name").none(),
      "For tests: use this kernel from now on, or None for the default.");
  module.def("info", Info,
             "The kernel in use, the reason, and the pool's size.");
  module.def("stats", Stats, "The pool's counters and the time in each stage.");
  module.def(
      "nodes", [] { return cpu::Topology::Get().nodes(); },
      "The number and the usable CPUs of each NUMA node.");
  module.def("place_experts", cpu::PlaceExperts,
             nb::call_guard<nb::gil_scoped_release>(),
             "Moves a stack's pages, and gives the bytes on each of nodes().");
  module.def("_run_empty_stages", RunEmptyStages,
             "For benchmarks: stages with an empty task for each thread.");
  module.def("_inject_nodes", cpu::Topology::Inject,
             "For tests: what nodes() gives from now on.");
  module.def("_read_nodes", cpu::ReadNodes, nb::arg("cpus"), nb::arg("root"),
             "For tests: the nodes that the files under `root` describe.");
  module.def("_cgroup_quota", cpu::CgroupQuota, nb::arg("root"),
             "For tests: the CPU quota that the files under `root` describe.");
}

}  // namespace jax_moe::ffi
