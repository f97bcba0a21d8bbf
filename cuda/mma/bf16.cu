#include "cuda/mma/kernel.cuh"

namespace jax_moe::gpu::mma {

template void Launch<__nv_bfloat16, Tall>(Chain&, const Grid&, const Plan&);
template void Launch<__nv_bfloat16, Short>(Chain&, const Grid&, const Plan&);
template void Launch<__nv_bfloat16, Deep>(Chain&, const Grid&, const Plan&);

}  // namespace jax_moe::gpu::mma
