// A line of codes times a few rows, on mma.sync. Rows then pass through
// registers too, so the depth may be taken in the order that is cheapest to
// load and decode: in each batch a lane has a run of 16 adjacent values.

#ifndef JAX_MOE_CUDA_MMA_LANE_RUNS_CUH_
#define JAX_MOE_CUDA_MMA_LANE_RUNS_CUH_

#include <cstddef>
#include <cstdint>

#include "cuda/codes.cuh"
#include "cuda/mma/multiply.cuh"
#include "cuda/mma/plan.h"

namespace jax_moe::gpu::mma {

// Two blocks of codes, and what they are multiplied by.
struct CodedStage {
  const std::byte* weights;
  const std::byte* rows;
  int row_lines_bytes;      // From one line of each row to the next.
  const std::byte* scales;  // By column, in the rows' type, with the gain.
};

// The first of a thread's two columns in a block. The other is 8 further.
__device__ __forceinline__ unsigned ThreadColumn() {
  return threadIdx.x % kGroupThreads / kWarpSize * kWarpColumns + Lane() / 4;
}

template <typename T, Code kCode>
class LaneRun {
 public:
  static constexpr int kLength = 16;
  static constexpr int kBatches = LineDepth(kCode) / (4 * kLength);

  // A column's four lanes take runs whose loads meet in no bank.
  __device__ __forceinline__ LaneRun(const CodedStage& stage, unsigned batch) {
    const unsigned run = ((kNibbles ? 0xba10 : 0x7520) >> Lane() % 4 * 4 & 15) ^
                         batch << kNibbles;
    rows_ = run / 4 * stage.row_lines_bytes + Swizzled(Lane() / 4, run % 4 * 2);
    const std::byte* codes =
        stage.weights + (Swizzled(ThreadColumn(), 0) ^ run * kBytes);
    const T* scales = reinterpret_cast<const T*>(stage.scales) +
                      ThreadColumn() * LineScales(kCode) + run / 2 * kNibbles;
#pragma unroll
    for (int i = 0; i < kColumns; ++i) {
      const int skipped = i / 2 * kBlockColumns + i % 2 * 8;
      codes_[i] = *reinterpret_cast<const Codes*>(codes + skipped * kLineBytes);
      scales_[i] = scales[skipped * LineScales(kCode)];
    }
  }

  // Half of the run, for the row that is the lane's among eight.
  __device__ __forceinline__ void LoadRows(const CodedStage& stage, int half,
                                           int octet, Fragment& pairs) const {
    const Pack<uint32_t> words = Pack<uint32_t>::Load(
        stage.rows + (rows_ ^ half * kPackBytes) + octet * kSwizzleBytes);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      pairs[i] = kNibbles ? PairOfColumn(words.values[i / 2],
                                         words.values[2 + i / 2], i)
                          : words.values[i];
    }
  }

  // The weights that meet pairs `pair` and `pair + 1` of those rows.
  __device__ __forceinline__ void Decode(int half, int pair, int block,
                                         Fragment& fragment) const {
    using Weights = Decoder<T, kCode>;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int column = 2 * block + i % 2, at = pair + i / 2;
      const uint32_t* words = codes_[column].words;
      const PairOf<T> values = __hmul2(
          kNibbles ? Weights::Apart(words[half], at)
                   : Weights::Adjacent(words[2 * half + at / 2], at % 2),
          PairOf<T>(scales_[column], scales_[column]));
      fragment[i] = reinterpret_cast<const uint32_t&>(values);
    }
  }

 private:
  static constexpr bool kNibbles = BitsOf(kCode) == 4;
  static constexpr int kColumns = 4, kBytes = kLength * BitsOf(kCode) / 8;

  struct alignas(kBytes) Codes {
    uint32_t words[kBytes / 4];
  };

  unsigned rows_;
  Codes codes_[kColumns];
  T scales_[kColumns];
};

template <typename T, Code kCode, int kOctets, int kChunks>
__device__ __forceinline__ void MultiplyCodes(const CodedStage& stage,
                                              Sums<kChunks>& sums) {
  using Batch = LaneRun<T, kCode>;
  Batch next(stage, 0);
  // Were every height unrolled, they would overflow the instruction cache.
  constexpr int kUnroll = kOctets > 1 ? 1 : Batch::kBatches;
#pragma unroll kUnroll
  for (unsigned batch = 0; batch < Batch::kBatches; ++batch) {
    const Batch run = next;
    next = Batch(stage, (batch + 1) % Batch::kBatches);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Fragment rows[kOctets];
#pragma unroll
      for (int octet = 0; octet < kOctets; ++octet)
        run.LoadRows(stage, half, octet, rows[octet]);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int pair = i / 2 * 2, block = i % 2;
        Fragment w;
        run.Decode(half, pair, block, w);
#pragma unroll
        for (int octet = 0; octet < kOctets; ++octet) {
          MultiplyAdd<T>(w, &rows[octet][pair],
                         &sums.block[block][octet / 2].at[octet % 2 * 4]);
        }
      }
    }
  }
}

}  // namespace jax_moe::gpu::mma

#endif  // JAX_MOE_CUDA_MMA_LANE_RUNS_CUH_
