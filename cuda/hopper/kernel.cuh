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

// A thread's in each role. The consumers take what the others give up.
template <typename Config>
struct RegistersOf {
  static constexpr bool kUneven = Config::kConsumers == 2 || Config::kScaled;
  static constexpr int kGroups = Config::kThreads / kGroupThreads;
  static constexpr int kAtLaunch =
      (64 << 10) / (Config::kThreads * Config::kBlocksPerSm) / 8 * 8;
  static constexpr int kProducer =
      Config::kOperands == Operands::kDecoded ? 48 : 40;
  static constexpr int kScales = Config::kScaled ? kProducer : 0;
  static constexpr int kConsumer =
      (kGroups * kAtLaunch - kProducer - kScales) / Config::kConsumers / 8 * 8;
};

template <typename T, bool kTransposed, typename Config>
__global__ void __launch_bounds__(Config::kThreads, Config::kBlocksPerSm)
    GemmKernel(const __grid_constant__ Plan plan) {
  using Registers = RegistersOf<Config>;
  extern __shared__ __align__(kSwizzleBytes) std::byte shared[];
  const Gemm& gemm = plan.gemm;
  Pipeline<Config> pipe(plan, shared);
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
    if constexpr (Registers::kUneven)
      cutlass::arch::warpgroup_reg_dealloc<Registers::kProducer>();
    if (warp == 0) {
      Schedule(pipe);
      __syncwarp();
    }
    if (pipe.IsSplit()) cute::cluster_wait();
    if (warp > 0 && gemm.rows.gather) {
      AwaitPredecessor();
      GatherRows<kTransposed>(pipe, threadIdx.x - kWarpSize);
    } else if (warp == 1) {
      if (cute::elect_one_sync()) LoadWeights<kTransposed>(pipe);
    } else if (warp == 2) {
      AwaitPredecessor();
      if (cute::elect_one_sync()) LoadAdjacentRows(pipe);
    }
  } else if (Config::kScaled && warp >= 4 + pipe.kConsumerWarps) {
    if constexpr (Config::kScaled) {
      cutlass::arch::warpgroup_reg_dealloc<Registers::kScales>();
      if (pipe.IsSplit()) cute::cluster_wait();
      LoadScales<T>(pipe);
    }
  } else {
    if constexpr (Registers::kUneven)
      cutlass::arch::warpgroup_reg_alloc<Registers::kConsumer>();
    if (gemm.output.clear_rest)
      ClearRest(gemm.groups, gemm.output, (warp - 4) * gridDim.x + blockIdx.x,
                gridDim.x * pipe.kConsumerWarps);
    if (pipe.IsSplit()) cute::cluster_wait();
    Consumer<T, kTransposed, Config>(pipe, warp / 4 - 1).Run();
  }
}

template <typename T, typename Config>
void Launch(Chain& chain, const Grid& grid, const Plan& plan) {
  if constexpr (!Config::kScaled) {
    if (!plan.gemm.transposed)
      return chain.Launch<GemmKernel<T, false, Config>>(grid, plan);
  }
  chain.Launch<GemmKernel<T, true, Config>>(grid, plan);
}

}  // namespace jax_moe::gpu::hopper

#endif  // JAX_MOE_CUDA_HOPPER_KERNEL_CUH_
