// The staged kernel's tall tiles on wgmma: lists of products, which would need
// TMA maps for each, and operands that TMA cannot address.

#include "cuda/hopper/wgmma.cuh"
#include "cuda/mma/staged.cuh"
#include "cutlass/arch/barrier.h"

namespace jax_moe::gpu::mma {
namespace {

template <typename T, bool kTransposed>
struct OnWgmma {
  __device__ __forceinline__ static void Publish() {
    cutlass::arch::fence_view_async_shared();
  }

  template <int kChunks, typename Load>
  __device__ __forceinline__ static void Step(const Gemm&,
                                              const std::byte* stage, int,
                                              Sums<kChunks>& sums,
                                              Load load_ahead) {
    hopper::MultiplyStep<T, kTransposed, kChunks>(
        hopper::Lines(stage), hopper::Lines(stage + 2 * kBlockBytes), true,
        sums);
    load_ahead();
    hopper::AwaitSums<kChunks>(sums);
  }
};

}  // namespace

template <typename T>
void LaunchStagedOnWgmma(Chain& chain, const Grid& grid, const Plan& plan) {
  if (plan.gemm.transposed)
    return chain.Launch<StagedKernel<T, Tall, OnWgmma<T, true>>>(grid, plan);
  chain.Launch<StagedKernel<T, Tall, OnWgmma<T, false>>>(grid, plan);
}

template void LaunchStagedOnWgmma<__nv_bfloat16>(Chain&, const Grid&,
                                                 const Plan&);
template void LaunchStagedOnWgmma<__half>(Chain&, const Grid&, const Plan&);

}  // namespace jax_moe::gpu::mma
