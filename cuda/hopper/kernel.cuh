// The grouped GEMM on Hopper: persistent blocks whose warps each keep one role.

#ifndef JAX_MOE_CUDA_HOPPER_KERNEL_CUH_
#define JAX_MOE_CUDA_HOPPER_KERNEL_CUH_

#include <cstddef>

#include "cuda/clear.cuh"
#include "cuda/hopper/consumer.cuh"
#include "cuda/hopper/producers.cuh"
#include "cuda/launch.cuh"
#include "cutlass/arch/reg_reconfig.h"

namespace jax_moe::gpu::hopper {

template <typename T, bool kTransposed, typename Size>
__global__ void __launch_bounds__((1 + Size::kConsumers) * kGroupThreads,
                                  Size::kBlocksPerSm)
    GemmKernel(const __grid_constant__ Plan plan) {
  constexpr int kProducerRegisters = 40, kConsumerRegisters = 232;
  static_assert((kProducerRegisters + 2 * kConsumerRegisters) * kGroupThreads <=
                64 << 10);
  extern __shared__ __align__(kSwizzleBytes) std::byte shared[];
  const Gemm& gemm = plan.gemm;
  Pipeline<Size> pipe(plan, shared);
  const int warp =
      FromLane(0, threadIdx.x / kWarpSize);  // Known to be uniform.

  if (warp == 0 &&
      !gemm.await_groups) {  // The first thing that the scheduler will read.
    const Groups& groups = gemm.groups;
    const int32_t* first =
        groups.sizes ? groups.sizes + min(8 * Lane(), groups.count - 1)
                     : groups.ids + min(Lane(), groups.rows - 1);
    asm volatile("prefetch.global.L1 [%0];" ::"l"(first));
  }
  if (warp >= 5 && warp < 8 && cute::elect_one_sync())
    pipe.InitBarriers(warp - 5);
  if (threadIdx.x == kGroupThreads) {
    cute::prefetch_tma_descriptor(&plan.weight_maps[0]);
    if (gemm.transform.gated)
      cute::prefetch_tma_descriptor(&plan.weight_maps[1]);
    if (!gemm.rows.gather) cute::prefetch_tma_descriptor(&plan.row_map);
    if (plan.store_by_tma) cute::prefetch_tma_descriptor(&plan.output_map);
    if (pipe.TakesSequel()) cute::prefetch_tma_descriptor(&plan.sequel_map);
  }
  __syncthreads();
  // No sums are sent to a block until its barriers are ready.
  if (pipe.IsSplit()) cute::cluster_arrive_relaxed();
  if (warp == 4 && plan.opening_bytes && cute::elect_one_sync())
    PrefetchWeights(gemm, plan.opening_bytes);
  if (gemm.await_groups) AwaitPredecessor();
  AdmitSuccessor();

  if (warp < 4) {
    if constexpr (Size::kConsumers == 2)
      cutlass::arch::warpgroup_reg_dealloc<kProducerRegisters>();
    if (warp == 0) {
      Schedule(pipe);
    } else if (gemm.rows.gather) {
      AwaitPredecessor();
      GatherRows<kTransposed>(pipe, threadIdx.x - kWarpSize);
    } else if (warp == 1) {
      if (cute::elect_one_sync()) LoadWeights<kTransposed>(pipe);
    } else if (warp == 2) {
      AwaitPredecessor();
      if (cute::elect_one_sync()) LoadAdjacentRows(pipe);
    }
    __syncwarp();
    if (pipe.IsSplit()) cute::cluster_wait();
  } else {
    if constexpr (Size::kConsumers == 2)
      cutlass::arch::warpgroup_reg_alloc<kConsumerRegisters>();
    if (gemm.output.clear_rest)
      ClearRest(gemm.groups, gemm.output, (warp - 4) * gridDim.x + blockIdx.x,
                gridDim.x * pipe.kConsumerWarps);
    if (pipe.IsSplit()) cute::cluster_wait();
    Consumer<T, kTransposed, Size>(pipe, warp / 4 - 1).Run();
  }
}

template <typename T, typename Size>
void Launch(Chain& chain, const Grid& grid, const Plan& plan) {
  if (plan.gemm.transposed)
    return chain.Launch<GemmKernel<T, true, Size>>(grid, plan);
  chain.Launch<GemmKernel<T, false, Size>>(grid, plan);
}

}  // namespace jax_moe::gpu::hopper

#endif  // JAX_MOE_CUDA_HOPPER_KERNEL_CUH_
