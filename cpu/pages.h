#ifndef JAX_MOE_CPU_PAGES_H_
#define JAX_MOE_CPU_PAGES_H_

#include <cstdint>
#include <vector>

namespace jax_moe::cpu {

struct Region {
  void* data;
  int64_t bytes;
};

// Prepares large buffers that are about to be overwritten; their contents are
// lost. XLA maps them afresh for each execution, and taking the page faults
// 4 KiB at a time, inside the kernels, can cost as much as the arithmetic.
void FaultIn(const std::vector<Region>& regions);

}  // namespace jax_moe::cpu

#endif  // JAX_MOE_CPU_PAGES_H_
