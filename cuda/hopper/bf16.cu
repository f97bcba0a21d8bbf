#include "cuda/hopper/kernel.cuh"

namespace jax_moe::gpu::hopper {

template void Launch<__nv_bfloat16, Config<kWide>>(Chain&, const Grid&,
                                                   const Plan&);
template void Launch<__nv_bfloat16, Config<kNarrow>>(Chain&, const Grid&,
                                                     const Plan&);

}  // namespace jax_moe::gpu::hopper
