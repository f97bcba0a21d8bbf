#include "cuda/hopper/kernel.cuh"

namespace jax_moe::gpu::hopper {

template void Launch<__half, Wide>(Chain&, const Grid&, const Plan&);
template void Launch<__half, Narrow>(Chain&, const Grid&, const Plan&);

}  // namespace jax_moe::gpu::hopper
