#include "cuda/hopper/kernel.cuh"

namespace jax_moe::gpu::hopper {

using Narrow = Config<kNarrow, Operands::kDecoded, Code::kE4M3>;
using Wide = Config<kWide, Operands::kDecoded, Code::kE4M3>;
using Bytes = Config<kWide, Operands::kBytes, Code::kE4M3>;

template void Launch<__nv_bfloat16, Narrow>(Chain&, const Grid&, const Plan&);
template void Launch<__nv_bfloat16, Wide>(Chain&, const Grid&, const Plan&);
template void Launch<__nv_bfloat16, Bytes>(Chain&, const Grid&, const Plan&);
template void Launch<__half, Narrow>(Chain&, const Grid&, const Plan&);
template void Launch<__half, Wide>(Chain&, const Grid&, const Plan&);
template void Launch<__half, Bytes>(Chain&, const Grid&, const Plan&);

}  // namespace jax_moe::gpu::hopper
