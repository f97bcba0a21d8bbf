// Staged tiles of few rows whose stages hold codes, to be decoded in registers.

#ifndef JAX_MOE_CUDA_MMA_CODED_CUH_
#define JAX_MOE_CUDA_MMA_CODED_CUH_

#include <cstddef>
#include <cstdint>

#include "cuda/codes.cuh"
#include "cuda/mma/lane_runs.cuh"
#include "cuda/mma/loads.cuh"

namespace jax_moe::gpu::mma {

inline constexpr int kCodedScalesOffset =
    Coded::kStageBytes - kGroupThreads * kPackBytes;

// In place of a WeightLoader. A thread brings the scales of one column.
template <typename T>
class CodeLoader {
 public:
  __device__ __forceinline__ CodeLoader(const Gemm& gemm, const Job<T>& job,
                                        const int (&columns)[2])
      : row_lines(LineDepth(gemm.encodings[0].code) / kLineValues<T>),
        depth_(gemm.depth),
        encoding_(gemm.encodings[(threadIdx.x >= kBlockColumns) &
                                 gemm.transform.gated]),
        codes_(BytesOfJob(gemm, job.tile), true, columns) {
    const int column =
        columns[0] + threadIdx.x % (kGroupThreads >> gemm.transform.gated);
    scales_ = encoding_.ScaleAt(
        job.tile.matrix * encoding_.matrix_stride +
        encoding_.ScaleRow(min(column, gemm.output.columns - 1)));
    WithCode(encoding_.code,
             [&]<Code kCode>(std::integral_constant<Code, kCode>) {
               gain_ = Decoder<T, kCode>::kGain;
             });
  }

  __device__ __forceinline__ void Load(int step, std::byte* stage) {
    codes_.Load(step, stage);
    constexpr int kMost = LineScales(Code::kInt4),
                  kRun = LineDepth(Code::kInt4) / kMost;
    const int count = LineScales(encoding_.code),
              k = step * LineDepth(encoding_.code);
    float values[kMost];
    WithScaleType(encoding_.scale_type, [&]<typename Scale>(Scale) {
      const Scale* scales = InGlobal(static_cast<const Scale*>(scales_));
      Scale loaded[kMost] = {};
#pragma unroll
      for (int i = 0; i < kMost; ++i) {
        if (i < count && k + i * kRun < depth_)
          loaded[i] = scales[(k + i * kRun) >> encoding_.in_shift];
      }
#pragma unroll
      for (int i = 0; i < kMost; ++i)
        values[i] = ValueOfScale(loaded[i]) * gain_;
    });
    Pack<T>::Round(values).Store(
        reinterpret_cast<T*>(stage + kCodedScalesOffset) + threadIdx.x * count,
        count);
  }

  const int row_lines;

 private:
  __device__ __forceinline__ static Operands<uint8_t> BytesOfJob(
      const Gemm& gemm, const Tile& tile) {
    const int bytes = BytesOf(gemm.encodings[0].code, gemm.depth);
    return {
        {MatrixOf<uint8_t>(gemm.weights[0], tile, bytes),
         MatrixOf<uint8_t>(gemm.weights[gemm.transform.gated], tile, bytes)},
        {},
        bytes,
        gemm.output.columns};
  }

  const int depth_;
  const Encoding& encoding_;
  WeightLoader<uint8_t, const Operands<uint8_t>> codes_;
  const void* scales_;
  float gain_;
};

template <typename T>
struct OnCodes {
  __device__ __forceinline__ static void Publish() {}

  template <typename Load>
  __device__ __forceinline__ static void Step(const Gemm& gemm,
                                              const std::byte* stage, int rows,
                                              Sums<1>& sums, Load load_ahead) {
    load_ahead();
    const CodedStage parts = {stage, stage + 2 * kBlockBytes,
                              kChunkRows * kLineBytes,
                              stage + kCodedScalesOffset};
    WithCode(gemm.encodings[0].code,
             [&]<Code kCode>(std::integral_constant<Code, kCode>) {
               rows > kChunkRows / 2 ? MultiplyCodes<T, kCode, 2>(parts, sums)
                                     : MultiplyCodes<T, kCode, 1>(parts, sums);
             });
  }
};

}  // namespace jax_moe::gpu::mma

#endif  // JAX_MOE_CUDA_MMA_CODED_CUH_
