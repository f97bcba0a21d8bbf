// One weight block times a tile's rows, on wgmma.

#ifndef JAX_MOE_CUDA_HOPPER_WGMMA_CUH_
#define JAX_MOE_CUDA_HOPPER_WGMMA_CUH_

#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED

#include <cstddef>
#include <cstdint>
#include <type_traits>
#include <utility>

#include "cuda/async_copy.cuh"
#include "cuda/epilogue.cuh"
#include "cute/layout.hpp"
// Needs the header above.
#include "cute/arch/mma_sm90.hpp"

namespace jax_moe::gpu::hopper {

// Swizzled lines in shared memory, in runs of eight, as wgmma addresses them.
class Lines {
 public:
  __device__ __forceinline__ explicit Lines(const std::byte* start)
      : start_(SharedAddress(start) >> 4) {}

  __device__ __forceinline__ uint64_t Descriptor(int offset_bytes) const {
    cute::GmmaDescriptor descriptor;
    descriptor.bitfield.layout_type_ =
        static_cast<uint8_t>(cute::SM90::GMMA::LayoutType::B128);
    descriptor.bitfield.stride_byte_offset_ = kSwizzleBytes >> 4;
    // A cluster's other blocks have higher addresses; the field takes 14 bits.
    descriptor.reg32_[0] = (start_ & 0x3fff) + (offset_bytes >> 4);
    return descriptor;
  }

 private:
  uint32_t start_;
};

template <typename T>
using Element = std::conditional_t<std::is_same_v<T, __half>, cute::half_t,
                                   cute::bfloat16_t>;

template <int kChunks, int kDepth>
using Shape =
    cute::Shape<cute::_64, cute::Int<kChunks * kChunkRows>, cute::Int<kDepth>>;

// With the weights in registers.
template <typename T, int kChunks>
using RegisterInstruction =
    decltype(cute::SM90::GMMA::rs_op_selector<Element<T>, Element<T>, float,
                                              Shape<kChunks, 16>>());

template <Code kCode, int kChunks,
          typename Byte = std::conditional_t<kCode == Code::kInt8, int8_t,
                                             cute::float_e4m3_t>>
using ByteInstruction =
    decltype(cute::SM90::GMMA::ss_op_selector<
             Byte, Byte,
             std::conditional_t<kCode == Code::kInt8, int32_t, float>,
             Shape<kChunks, 32>>());

// `operands` are the weights, then the rows.
template <typename Instruction, typename Sum, typename... Operand>
__device__ __forceinline__ void Issue(Sum* sums, bool accumulate,
                                      const Operand&... operands) {
  [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
    Instruction::fma(operands..., sums[kIndex]...,
                     accumulate ? cute::SM90::GMMA::ScaleOut::One
                                : cute::SM90::GMMA::ScaleOut::Zero);
  }(std::make_index_sequence<
      std::extent_v<typename Instruction::CRegisters>>());
}

// Starts one step's products for both blocks and the first kUsed chunks. A line
// of a transposed block is one column's depth; otherwise one depth's columns.
template <typename T, bool kTransposed, int kUsed, int kChunks>
__device__ __forceinline__ void MultiplyStep(Lines weights, Lines rows,
                                             bool accumulate,
                                             Sums<kChunks>& sums) {
  using cute::SM90::GMMA::Major;
  using Instruction = decltype(cute::SM90::GMMA::ss_op_selector<
                               Element<T>, Element<T>, float, Shape<kUsed, 16>,
                               kTransposed ? Major::K : Major::MN, Major::K>());
  static_assert(std::extent_v<typename Instruction::CRegisters> ==
                kUsed * Chunk::kSize);
  constexpr int kDepth = 16, kDepthBytes = kDepth * sizeof(T);
  cute::warpgroup_arrive();
#pragma unroll
  for (int k = 0; k < kLineBytes / kDepthBytes; ++k) {
#pragma unroll
    for (int block = 0; block < 2; ++block) {
      Issue<Instruction>(
          sums.block[block][0].at, accumulate || k > 0,
          weights.Descriptor(
              block * kBlockBytes +
              k * (kTransposed ? kDepthBytes : kDepth * kLineBytes)),
          rows.Descriptor(k * kDepthBytes));
    }
  }
  cute::warpgroup_commit_batch();
}

// Waits for every product, and keeps the compiler from reading the sums sooner.
template <int kUsed, int kChunks>
__device__ __forceinline__ void AwaitSums(Sums<kChunks>& sums) {
  cute::warpgroup_wait<0>();
#pragma unroll
  for (int i = 0; i < kUsed * Chunk::kSize; ++i) {
    cute::warpgroup_fence_operand(
        sums.block[0][i / Chunk::kSize].at[i % Chunk::kSize]);
    cute::warpgroup_fence_operand(
        sums.block[1][i / Chunk::kSize].at[i % Chunk::kSize]);
  }
}

}  // namespace jax_moe::gpu::hopper

#endif  // JAX_MOE_CUDA_HOPPER_WGMMA_CUH_
