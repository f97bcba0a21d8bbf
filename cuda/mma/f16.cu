#include "cuda/mma/shallow.cuh"
#include "cuda/mma/staged.cuh"
#include "cuda/mma/thin.cuh"

namespace jax_moe::gpu::mma {

template void LaunchStaged<__half, Tall>(Chain&, const Grid&, const Plan&);
template void LaunchStaged<__half, Short>(Chain&, const Grid&, const Plan&);
template void LaunchThin<__half>(Chain&, const Grid&, const Plan&, int);
template void LaunchShallow<__half>(Chain&, const Grid&, const Plan&);

}  // namespace jax_moe::gpu::mma
