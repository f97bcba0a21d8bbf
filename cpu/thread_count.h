#ifndef JAX_MOE_CPU_THREAD_COUNT_H_
#define JAX_MOE_CPU_THREAD_COUNT_H_

#include <optional>
#include <string>

namespace jax_moe::cpu {

// The pool's size, caller included: JAX_MOE_NUM_THREADS, or else the cores that
// affinity and cgroup quota allow. Throws std::invalid_argument on a bad value.
int ThreadCount();

// The tightest CPU quota on this process's cgroup and its ancestors, in cores.
// /proc and /sys are looked for under `root`.
std::optional<double> CgroupQuota(const std::string& root = "");

}  // namespace jax_moe::cpu

#endif  // JAX_MOE_CPU_THREAD_COUNT_H_
