#ifndef JAX_MOE_CPU_PLACEMENT_H_
#define JAX_MOE_CPU_PLACEMENT_H_

#include <cstdint>
#include <vector>

namespace jax_moe::cpu {

// Moves the pages of a stack of layers * experts matrices to the nodes whose
// threads will read them. Addresses and values stay as they are. Returns the
// bytes given to each node, and throws std::system_error if the system refuses.
std::vector<int64_t> PlaceExperts(uintptr_t address, int64_t layers,
                                  int experts, int64_t matrix_bytes);

}  // namespace jax_moe::cpu

#endif  // JAX_MOE_CPU_PLACEMENT_H_
