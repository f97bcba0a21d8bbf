#include "cuda/mma/staged.cuh"
#include "cuda/mma/thin.cuh"

namespace jax_moe::gpu::mma {

template void LaunchStaged<float, Tall>(Chain&, const Grid&, const Plan&);
template void LaunchStaged<float, Short>(Chain&, const Grid&, const Plan&);
template void LaunchThin<float>(Chain&, const Grid&, const Plan&, int);

}  // namespace jax_moe::gpu::mma
