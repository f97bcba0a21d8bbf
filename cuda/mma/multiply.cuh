// A warp's products for one stage: 16 columns of each block, one line deep.

#ifndef JAX_MOE_CUDA_MMA_MULTIPLY_CUH_
#define JAX_MOE_CUDA_MMA_MULTIPLY_CUH_

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "cuda/epilogue.cuh"
#include "cute/arch/copy_sm75.hpp"
#include "cute/arch/mma_sm80.hpp"

namespace jax_moe::gpu::mma {

template <typename T>
using Instruction = std::conditional_t<
    std::is_same_v<T, float>, cute::SM80_16x8x8_F32TF32TF32F32_TN,
    std::conditional_t<std::is_same_v<T, __half>,
                       cute::SM80_16x8x16_F32F16F16F32_TN,
                       cute::SM80_16x8x16_F32BF16BF16F32_TN>>;

using Fragment = uint32_t[4];

// Adds the product of `a` and two words of `b` to four sums.
template <typename T>
__device__ __forceinline__ void MultiplyAdd(const Fragment& a,
                                            const uint32_t* b, float* d) {
  Instruction<T>::fma(d[0], d[1], d[2], d[3], a[0], a[1], a[2], a[3], b[0],
                      b[1], d[0], d[1], d[2], d[3]);
}

template <typename Ldmatrix>
__device__ __forceinline__ void LoadFragment(const std::byte* line,
                                             Fragment& fragment) {
  Ldmatrix::copy(*reinterpret_cast<const cute::uint128_t*>(line), fragment[0],
                 fragment[1], fragment[2], fragment[3]);
}

// From words of 16-bit columns at two depths, the pair for an even or odd
// column.
__device__ __forceinline__ uint32_t PairOfColumn(uint32_t first,
                                                 uint32_t second, int column) {
  return __byte_perm(first, second, column % 2 ? 0x7632 : 0x5410);
}

// Of an untransposed block of floats.
__device__ __forceinline__ float WeightAt(const std::byte* block, int column,
                                          int k) {
  return reinterpret_cast<const float*>(
      block + Swizzled(column / 32 * 32 + k, column % 32 / 4))[column % 4];
}

// The tensor cores would truncate.
template <typename T>
__device__ __forceinline__ void RoundToTf32(Fragment& fragment) {
  if constexpr (std::is_same_v<T, float>) {
#pragma unroll
    for (uint32_t& bits : fragment)
      asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
  }
}

// The warp's columns of a block, for the depth of packs 2k and 2k + 1.
template <typename T, bool kTransposed>
__device__ __forceinline__ void LoadWeightFragment(const std::byte* block,
                                                   int k, Fragment& fragment) {
  const int lane = Lane(), column = threadIdx.x / kWarpSize * kWarpColumns;
  if constexpr (kTransposed) {
    LoadFragment<cute::SM75_U32x4_LDSM_N>(
        block + (Swizzled(column + lane % 16, lane / 16) ^ 2 * k * kPackBytes),
        fragment);
  } else if constexpr (sizeof(T) == 2) {
    LoadFragment<cute::SM75_U16x8_LDSM_T>(
        block + 16 * k * kLineBytes +
            Swizzled(lane / 16 * 8 + lane % 8, column / 8 + lane / 8 % 2),
        fragment);
  } else {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      fragment[i] = __float_as_uint(WeightAt(
          block, column + lane / 4 + i % 2 * 8, 8 * k + lane % 4 + i / 2 * 4));
  }
  RoundToTf32<T>(fragment);
}

// Each height, in steps of kGrain chunks, has straight-line code. It holds few
// fragments at a time, which leaves registers for loads to run ahead.
template <typename T, bool kTransposed, int kGrain, int kUsed = kGrain,
          int kChunks>
__device__ __forceinline__ void MultiplyOnTensorCores(const std::byte* weights,
                                                      const std::byte* lines,
                                                      int rows,
                                                      Sums<kChunks>& sums) {
  if constexpr (kUsed < kChunks) {
    if (rows > kUsed * kChunkRows)
      return MultiplyOnTensorCores<T, kTransposed, kGrain, kUsed + kGrain>(
          weights, lines, rows, sums);
  }
  const int first = Swizzled(Lane() / 16 * 8 + Lane() % 8, Lane() / 8 % 2);
#pragma unroll
  for (int k = 0; k < kLineBytes / (2 * kPackBytes); ++k) {
    Fragment a[2];
#pragma unroll
    for (int block = 0; block < 2; ++block)
      LoadWeightFragment<T, kTransposed>(weights + block * kBlockBytes, k,
                                         a[block]);
#pragma unroll
    for (int chunk = 0; chunk < kUsed; ++chunk) {
      Fragment b;
      LoadFragment<cute::SM75_U32x4_LDSM_N>(
          lines + chunk * kChunkRows * kLineBytes +
              (first ^ 2 * k * kPackBytes),
          b);
      RoundToTf32<T>(b);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        MultiplyAdd<T>(a[i / 2], &b[i % 2 * 2],
                       &sums.block[i / 2][chunk].at[i % 2 * 4]);
    }
  }
}

// Full float32. Runs of eight are summed apart, which slows the error's growth.
template <int kChunks>
__device__ __forceinline__ void MultiplyExactly(const std::byte* weights,
                                                bool transposed,
                                                const std::byte* lines,
                                                int rows, Sums<kChunks>& sums) {
  constexpr int kRun = 8;
  const auto load_run = [](const std::byte* from, int line, int first,
                           float (&run)[kRun]) {
#pragma unroll
    for (int k = 0; k < kRun; ++k)
      run[k] = Pack<float>::Load(from + Swizzled(line, first / 4 + k / 4))
                   .values[k % 4];
  };
#pragma unroll 1
  for (int first = 0; first < kLineBytes / sizeof(float); first += kRun) {
    float w[4][kRun];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const std::byte* block = weights + i / 2 * kBlockBytes;
      const int column = threadIdx.x / kWarpSize * kWarpColumns +
                         FragmentLayout::Column(i % 2 * 2);
      if (transposed) {
        load_run(block, column, first, w[i]);
      } else {
#pragma unroll
        for (int k = 0; k < kRun; ++k)
          w[i][k] = WeightAt(block, column, first + k);
      }
    }
    sums.ForChunks(rows, [&](int chunk) {
#pragma unroll
      for (int place : {0, 1, 4, 5}) {
        float x[kRun];
        load_run(lines + chunk * kChunkRows * kLineBytes,
                 FragmentLayout::Row(place), first, x);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          float sum = w[i][0] * x[0];
#pragma unroll
          for (int k = 1; k < kRun; ++k) sum = fmaf(w[i][k], x[k], sum);
          sums.block[i / 2][chunk].at[place + i % 2 * 2] += sum;
        }
      }
    });
  }
}

}  // namespace jax_moe::gpu::mma

#endif  // JAX_MOE_CUDA_MMA_MULTIPLY_CUH_
