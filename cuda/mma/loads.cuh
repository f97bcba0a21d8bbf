// Fills a stage with cp.async, in the layout that TMA would give it, from
// operands of any alignment.

#ifndef JAX_MOE_CUDA_MMA_LOADS_CUH_
#define JAX_MOE_CUDA_MMA_LOADS_CUH_

#include <cstddef>
#include <cstdint>

#include "cuda/async_copy.cuh"
#include "cuda/elements.cuh"
#include "cuda/mma/jobs.cuh"

namespace jax_moe::gpu::mma {

template <typename T>
inline constexpr int kLineValues = kLineBytes / sizeof(T);

// Only the depth is padded with zeros. Other padding is left stale, and reaches
// only sums that are not stored.
struct PackSource {
  const std::byte* data;
  int wanted;   // Values to write; a pack's worth or more means all.
  int present;  // Values to read, likewise. The rest are zeros.
};

// A thread has a pack in every sixteenth line.
inline constexpr int kPackSpacing = kGroupThreads / 8 * kLineBytes;

__device__ __forceinline__ std::byte* FirstPack(std::byte* lines) {
  return lines + Swizzled(threadIdx.x / 8, threadIdx.x % 8);
}

template <int kPacks, typename T, typename Source>
__device__ __forceinline__ void CopyPacks(std::byte* lines, uint32_t alignment,
                                          Source source) {
  constexpr int kSize = Pack<T>::kSize;
  std::byte* const first = FirstPack(lines);
  const auto copy = [&]<int kBytes>(int i, int at) {
    const PackSource from = source(i);
    const int value = at / int{sizeof(T)};
    if (value < from.wanted)
      CopyOrZeros<kBytes>(SharedAddress(first) + i * kPackSpacing + at,
                          from.data + at, value >= from.present);
  };
  if (alignment % kPackBytes == 0) {
#pragma unroll
    for (int i = 0; i < kPacks; ++i) copy.template operator()<kPackBytes>(i, 0);
  } else if (sizeof(T) == 4 || alignment % 4 == 0) {
#pragma unroll 1
    for (int at = 0; at < kPackBytes; at += 4) {
#pragma unroll
      for (int i = 0; i < kPacks; ++i) copy.template operator()<4>(i, at);
    }
  } else {  // cp.async moves at least 4 bytes. Load several packs, then store.
    constexpr int kBatch = kPacks > 4 ? 2 : kPacks;
#pragma unroll 1
    for (int batch = 0; batch < kPacks; batch += kBatch) {
      Pack<T> packs[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const PackSource from = source(batch + i);
#pragma unroll
        for (int j = 0; j < kSize; ++j)
          packs[i].values[j] = j < min(from.wanted, from.present)
                                   ? reinterpret_cast<const T*>(from.data)[j]
                                   : T();
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        packs[i].Store(
            reinterpret_cast<T*>(first + (batch + i) * kPackSpacing));
    }
  }
}

// Calls `function` with the source of the thread's four packs of a block. A
// line of a transposed block is one column's depth. Otherwise it is one depth's
// columns, and floats need two runs of lines for the 64 of them.
template <typename T, typename Function>
__device__ __forceinline__ void WithWeightPacks(const Operands<T>& operands,
                                                bool transposed, int block,
                                                int column, int k,
                                                Function function) {
  constexpr int kLine = kLineValues<T>, kSize = Pack<T>::kSize;
  const Operand<T>& matrix = operands.weights[block];
  const int line = threadIdx.x / 8, offset = threadIdx.x % 8 * kSize;
  column += transposed ? line : offset;
  k += transposed ? offset : line;
  const int columns = operands.columns - column, depth = operands.depth - k;
  if (transposed) {
    const Operand<T> mine = matrix.From(column, k);
    function([&](int i) {
      return PackSource{mine.At(16 * i, 0), 16 * i < columns ? kSize : 0,
                        depth};
    });
  } else {
    const Operand<T> mine = matrix.From(k, column);
    function([&](int i) {
      const int across = 16 * i / kLine * kLine, down = 16 * i % kLine;
      return PackSource{mine.At(down, across), columns - across,
                        down < depth ? kSize : 0};
    });
  }
}

// Of the thread's pack of each chunk. `sources` has each row's place in the
// operand.
template <typename T>
__device__ __forceinline__ auto RowPacks(const Operands<T>& operands, int rows,
                                         const int* sources, int k) {
  k += threadIdx.x % 8 * Pack<T>::kSize;
  return
      [=, mine = operands.rows.From(0, k), depth = operands.depth - k](int i) {
        const int row = i * kChunkRows + threadIdx.x / 8;
        return PackSource{mine.At(sources[row], 0),
                          row < rows ? Pack<T>::kSize : 0, depth};
      };
}

// A thread's packs of step after step, where they are whole and aligned.
// Working out their places anew would take longer than a step's products.
template <int kPacks>
class PackStream {
 public:
  template <typename Source>
  __device__ __forceinline__ void Start(Source source) {
    wanted_ = 0;
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      const PackSource first = source(i);
      first_[i] = first.data;
      wanted_ |= (first.wanted > 0) << i;
    }
    asm("" : "+r"(wanted_));  // Or its tests are redone.
  }

  __device__ __forceinline__ void Copy(std::byte* lines,
                                       int64_t skipped_bytes) const {
    const uint32_t target = SharedAddress(FirstPack(lines));
#pragma unroll
    for (int i = 0; i < kPacks; ++i)
      CopyIf(target + i * kPackSpacing, first_[i] + skipped_bytes,
             wanted_ & 1 << i);
  }

 private:
  const std::byte* first_[kPacks];
  uint32_t wanted_;
};

// Fills the weight blocks of one pass's stages. A job's operands stay in shared
// memory; others are `Held` by value.
template <typename T, typename Held = const Operands<T>&>
class WeightLoader {
 public:
  static constexpr int row_lines = 1;  // That a step takes of each row.

  __device__ __forceinline__ WeightLoader(const Gemm& gemm, const Job<T>& job,
                                          const int (&columns)[2])
      : WeightLoader(job.operands, gemm.transposed, columns) {}

  __device__ __forceinline__ WeightLoader(const Operands<T>& operands,
                                          bool transposed,
                                          const int (&columns)[2])
      : operands_(operands), columns_(columns), transposed_(transposed) {
    const auto& [first, second] = operands_.weights;
    const bool even = (first.alignment | second.alignment) % kPackBytes == 0 &&
                      first.stride_bytes == second.stride_bytes;
    whole_steps_ = even ? operands_.depth / kLineValues<T> : 0;
    step_bytes_ =
        transposed_ ? kLineBytes : int64_t{first.stride_bytes} * kLineValues<T>;
#pragma unroll
    for (int block = 0; block < 2; ++block) {
      WithWeightPacks(operands_, transposed_, block, columns[block], 0,
                      [&](auto source) { streams_[block].Start(source); });
    }
  }

  __device__ __forceinline__ void Load(int step, std::byte* stage) {
    if (step < whole_steps_) {
      streams_[0].Copy(stage, step * step_bytes_);
      return streams_[1].Copy(stage + kBlockBytes, step * step_bytes_);
    }
#pragma unroll
    for (int block = 0; block < 2; ++block) {
      const int column = columns_[block];
      if (column >= operands_.columns) return;
      WithWeightPacks(operands_, transposed_, block, column,
                      step * kLineValues<T>, [&](auto source) {
                        CopyPacks<4, T>(stage + block * kBlockBytes,
                                        operands_.weights[block].alignment,
                                        source);
                      });
    }
  }

 private:
  Held operands_;
  const int (&columns_)[2];
  const bool transposed_;
  int whole_steps_;
  int64_t step_bytes_;
  PackStream<4> streams_[2];
};

// Likewise, a line of each row at a time.
template <typename T, int kChunks>
class RowLoader {
 public:
  __device__ __forceinline__ RowLoader(const Job<T>& job, const int* sources)
      : job_(job), sources_(sources) {
    const Operands<T>& operands = job.operands;
    const bool even = operands.rows.AlignmentUpTo(0, 0) % kPackBytes == 0;
    whole_steps_ = even ? operands.depth / kLineValues<T> : 0;
    stream_.Start(RowPacks(operands, job.tile.rows, sources, 0));
  }

  __device__ __forceinline__ void Load(int step, std::byte* lines) {
    if (step < whole_steps_)
      return stream_.Copy(lines, uint32_t(step * kLineBytes));
    const Operands<T>& operands = job_.operands;
    const int k = step * kLineValues<T>;
    CopyPacks<kChunks, T>(
        lines, operands.rows.AlignmentUpTo(k + kLineValues<T>, operands.depth),
        RowPacks(operands, job_.tile.rows, sources_, k));
  }

 private:
  const Job<T>& job_;
  const int* sources_;
  int whole_steps_;
  PackStream<kChunks> stream_;
};

}  // namespace jax_moe::gpu::mma

#endif  // JAX_MOE_CUDA_MMA_LOADS_CUH_
