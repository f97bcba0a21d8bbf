// Chooses the instruction set at run time.

#ifndef JAX_MOE_CPU_DISPATCH_H_
#define JAX_MOE_CPU_DISPATCH_H_

#include <optional>
#include <string>
#include <vector>

#include "cpu/kernels.h"

namespace jax_moe::cpu {

struct KernelChoice {
  std::string name;
  std::string reason;
  const Kernels* kernels;
};

// The kernels that can run on this machine, best first.
std::vector<std::string> KernelNames();

// Throws std::invalid_argument if JAX_MOE_CPU_ISA is unknown or cannot run.
const KernelChoice& ChosenKernels();

// For tests: uses one of KernelNames() from now on, or the default again.
void SelectKernels(const std::optional<std::string>& name);

}  // namespace jax_moe::cpu

#endif  // JAX_MOE_CPU_DISPATCH_H_
