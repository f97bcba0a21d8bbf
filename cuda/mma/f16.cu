#include "cuda/mma/kernel.cuh"

namespace jax_moe::gpu::mma {

template void Launch<__half, Tall>(Chain&, const Grid&, const Plan&);
template void Launch<__half, Short>(Chain&, const Grid&, const Plan&);
template void Launch<__half, Deep>(Chain&, const Grid&, const Plan&);

}  // namespace jax_moe::gpu::mma
