#include "cuda/mma/kernel.cuh"

namespace jax_moe::gpu::mma {

template void Launch<float, Tall>(Chain&, const Grid&, const Plan&);
template void Launch<float, Short>(Chain&, const Grid&, const Plan&);
template void Launch<float, Deep>(Chain&, const Grid&, const Plan&);

}  // namespace jax_moe::gpu::mma
