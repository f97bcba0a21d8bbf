// Fills a stage's weight blocks from codes of any alignment, decoding on the
// way.

#ifndef JAX_MOE_CUDA_MMA_DECODE_CUH_
#define JAX_MOE_CUDA_MMA_DECODE_CUH_

#include <cstddef>
#include <cstdint>

#include "cuda/codes.cuh"
#include "cuda/mma/loads.cuh"

namespace jax_moe::gpu::mma {

// A thread takes eight codes from each of several lines, and loads them all
// before it decodes any.
template <typename T, Code kCode>
__device__ __forceinline__ void DecodeBlocks(const Gemm& gemm, int matrix,
                                             const int (&columns)[2], int k,
                                             std::byte* stage) {
  constexpr int kOctets = kLineValues<T> / 8, kLines = kGroupThreads / kOctets,
                kPasses = kBlockColumns / kLines, kBytes = BitsOf(kCode);
  constexpr int kAheadBytes = 2 * kLineBytes;
  const int octet = threadIdx.x % kOctets, line = threadIdx.x / kOctets;
  const int present = gemm.depth - k - 8 * octet;
  k = present > 0 ? k + 8 * octet : 0;
  const auto column = [&](int block, int pass) {
    return min(columns[block] + pass * kLines + line, gemm.output.columns - 1);
  };
  uint32_t words[2][kPasses][2] = {};
  float scales[2][kPasses];
#pragma unroll
  for (int block = 0; block < 2; ++block) {
    const Matrices& stack = gemm.weights[block & gemm.transform.gated];
    const uint8_t* codes = InGlobal(static_cast<const uint8_t*>(stack.data)) +
                           matrix * stack.matrix_stride + k / 8 * kBytes;
    const auto load = [&]<typename Unit>(Unit, int bytes) {
#pragma unroll
      for (int i = 0; i < kPasses * kBytes; i += sizeof(Unit)) {
        const int pass = i / kBytes, at = i % kBytes;
        if (at < bytes)
          words[block][pass][at / 4] |=
              uint32_t{*reinterpret_cast<const Unit*>(
                  codes + column(block, pass) * stack.row_stride + at)}
              << at % 4 * 8;
      }
    };
    const int bytes = BytesOf(kCode, max(present, 0));
    if (octet < kPasses && bytes > kAheadBytes)
      asm volatile("prefetch.global.L2 [%0];" ::"l"(
          codes + column(block, octet) * stack.row_stride + kAheadBytes));
    if ((reinterpret_cast<uintptr_t>(codes) | stack.row_stride) % 4 == 0) {
      load(uint32_t(), bytes);
    } else {
      load(uint8_t(), bytes);
    }
  }
#pragma unroll
  for (int block = 0; block < 2; ++block) {
    const Encoding& encoding = gemm.encodings[block & gemm.transform.gated];
    WithScaleType(encoding.scale_type, [&]<typename Scale>(Scale) {
      const Scale* first =
          InGlobal(static_cast<const Scale*>(encoding.scales)) +
          matrix * encoding.matrix_stride + (k >> encoding.in_shift);
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass)
        scales[block][pass] =
            ValueOfScale(first[encoding.ScaleRow(column(block, pass))]);
    });
  }
#pragma unroll
  for (int i = 0; i < 2 * kPasses; ++i) {
    using Exact = Decoder<__half, kCode>;
    constexpr int kSize = Pack<T>::kSize, kWordPairs = 16 / BitsOf(kCode);
    const int block = i / kPasses, pass = i % kPasses;
    float values[8 / kSize][kSize];
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      const __half2 pair = Exact::Adjacent(
          words[block][pass][j / 2 / kWordPairs], j / 2 % kWordPairs);
      const float value = float(j % 2 ? pair.y : pair.x) * Exact::kGain;
      values[j / kSize][j % kSize] =
          j < present ? value * scales[block][pass] : 0;
    }
#pragma unroll
    for (int pack = 0; pack < 8 / kSize; ++pack)
      Pack<T>::Round(values[pack])
          .Store(reinterpret_cast<T*>(
              stage + block * kBlockBytes +
              Swizzled(pass * kLines + line, octet * (8 / kSize) + pack)));
  }
}

// In place of a WeightLoader.
template <typename T>
struct WeightDecoder {
  static constexpr int row_lines = 1;

  __device__ __forceinline__ WeightDecoder(const Gemm& gemm, const Job<T>& job,
                                           const int (&columns)[2])
      : gemm(gemm), job(job), columns(columns) {}

  __device__ __forceinline__ void Load(int step, std::byte* stage) const {
    WithCode(gemm.encodings[0].code,
             [&]<Code kCode>(std::integral_constant<Code, kCode>) {
               DecodeBlocks<T, kCode>(gemm, job.tile.matrix, columns,
                                      step * kLineValues<T>, stage);
             });
  }

  const Gemm& gemm;
  const Job<T>& job;
  const int (&columns)[2];
};

}  // namespace jax_moe::gpu::mma

#endif  // JAX_MOE_CUDA_MMA_DECODE_CUH_
