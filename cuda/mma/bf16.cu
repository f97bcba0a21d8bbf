#include "cuda/mma/shallow.cuh"
#include "cuda/mma/staged.cuh"
#include "cuda/mma/thin.cuh"

namespace jax_moe::gpu::mma {

template void LaunchStaged<__nv_bfloat16, Tall>(Chain&, const Grid&,
                                                const Plan&);
template void LaunchStaged<__nv_bfloat16, Short>(Chain&, const Grid&,
                                                 const Plan&);
template void LaunchThin<__nv_bfloat16>(Chain&, const Grid&, const Plan&, int);
template void LaunchShallow<__nv_bfloat16>(Chain&, const Grid&, const Plan&);

}  // namespace jax_moe::gpu::mma
