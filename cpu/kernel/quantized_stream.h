// The streams of stream_gemm.h, for quantized weights. The rows are packed in
// the order in which codes.h decodes a span, so that no weight changes lanes,
// and a scale multiplies the sum of a word's products.

#ifndef JAX_MOE_CPU_KERNEL_QUANTIZED_STREAM_H_
#define JAX_MOE_CPU_KERNEL_QUANTIZED_STREAM_H_

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "common/encoding.h"
#include "cpu/gemm.h"
#include "cpu/kernel/codes.h"
#include "cpu/kernel/prefetcher.h"
#include "cpu/kernel/row_functions.h"
#include "cpu/kernel/stream_gemm.h"
#include "cpu/kernel/vector.h"
#include "cpu/workspace.h"

namespace jax_moe::cpu {

// With `kPairs` the rows are bfloat16 and are multiplied as such.
template <typename Isa, typename Codes, bool kPairs>
class QuantizedStream {
 public:
  QuantizedStream(const Task& task, Workspace& workspace)
      : task_(task),
        weights_(task.gemm->weights),
        packed_(workspace.rows),
        scales_(reinterpret_cast<float*>(workspace.panel)),
        sums_(task, workspace) {}

  void Run() {
    for (int k = 0, depth; k < task_.depth; k += depth) {
      depth = Min(kChunkDepth, task_.depth - k);
      PackRows(k, depth);
      for (int matrix = 0; matrix < weights_.matrices(); ++matrix) {
        StreamColumns(matrix, k, depth);
      }
    }
    sums_.Emit();
  }

 private:
  using Floats = typename Isa::Floats;
  using Words = typename Isa::Words;

  static constexpr int kLanes = Isa::kLanes;
  static constexpr int kPerWord = Codes::kPerWord;
  static constexpr int kSpan = kLanes * kPerWord;
  static constexpr int kParts = kPairs ? kPerWord / 2 : kPerWord;
  static constexpr int kStreams = 4;
  // A stream widens about this many scales at a time, or else one column's.
  static constexpr int kBatchScales = 256;
  static constexpr int kStreamScales = kChunkDepth / 32 + kLanes;
  static_assert(kStreams * kStreamScales <= Workspace::kPanelWords);

  // The same number of columns from each stream. `columns` is the first of
  // each, and `scales` + ScaleRow indexes its widened scales.
  struct Batch {
    int matrix;
    int k;
    int depth;
    int count;
    int columns[kStreams];
    int64_t scales[kStreams];
  };

  // As [span][row][part][lane].
  void PackRows(int first_k, int depth) {
    for (int row = 0; row < task_.rows; ++row) {
      const Rows<const void>& rows = task_.gemm->rows;
      const void* const from = rows.At(task_.first_row + row, first_k);
      uint32_t* to = packed_ + row * kParts * kLanes;
      for (int k = 0; k < depth; k += kSpan) {
        alignas(64) float values[kSpan];
        RowFunctions<Isa>::Widen(Advance(from, rows.dtype, k), rows.dtype,
                                 Min(kSpan, depth - k), values);
        if (depth - k < kSpan) {
          memset(values + (depth - k), 0,
                 (kSpan - (depth - k)) * sizeof(float));
        }
        PackSpan(values, to);
        to += task_.rows * kParts * kLanes;
      }
    }
  }

  static JAX_MOE_INLINE void PackSpan(const float* values, uint32_t* to) {
    Floats parts[kPerWord], dealt[kPerWord];
    memcpy(parts, values, sizeof parts);
    JAX_MOE_UNROLL
    for (int round = 1; round < kPerWord; round *= 2) {
      JAX_MOE_UNROLL
      for (int i = 0; i < kPerWord; i += 2) {
        dealt[i / 2] = EverySecond<Isa, 0>(parts[i], parts[i + 1]);
        dealt[(kPerWord + i) / 2] = EverySecond<Isa, 1>(parts[i], parts[i + 1]);
      }
      JAX_MOE_UNROLL
      for (int i = 0; i < kPerWord; ++i) parts[i] = dealt[i];
    }
    JAX_MOE_UNROLL
    for (int i = 0; i < kParts; ++i) {
      Words part = Words(parts[i]);
      if constexpr (kPairs) part = part >> 16 | Words(parts[i + kParts]);
      StoreBits<Isa>(to + i * kLanes, part);
    }
  }

  // The streams are equally long, so the last ones may overlap.
  void StreamColumns(int matrix, int k, int depth) {
    const Encoding& encoding = weights_.encodings[matrix];
    const int share = CeilDiv(task_.columns, kStreams);
    const int most = Max(kBatchScales / encoding.row_stride, 1);
    const int first_block = k >> encoding.in_shift;
    const int blocks = ((k + depth - 1) >> encoding.in_shift) + 1;
    for (int done = 0; done < share; done += most) {
      Batch batch = {matrix, k, depth, Min(most, share - done), {}, {}};
      for (int stream = 0; stream < kStreams; ++stream) {
        batch.columns[stream] =
            Min(stream * share, task_.columns - share) + done;
        const int column = task_.first_column + batch.columns[stream];
        const int64_t first = encoding.ScaleRow(column) + first_block;
        const int64_t end =
            encoding.ScaleRow(column + batch.count - 1) + blocks;
        WidenScales(encoding, first, end - first,
                    scales_ + stream * kStreamScales);
        batch.scales[stream] = stream * kStreamScales + first_block - first;
      }
      WithConstant<kMaxStreamRows>(
          task_.rows, [&](auto rows) { DotColumns<rows.value>(batch, share); });
    }
  }

  static void WidenScales(const Encoding& encoding, int64_t first, int count,
                          float* to) {
    WithScaleType(encoding.scale_type, [&]<typename T>(T) {
      const T* const from = static_cast<const T*>(encoding.scales) + first;
      ForEachStep<kLanes>(count, [&](int at, auto left) JAX_MOE_INLINE_LAMBDA {
        PrefetchToL2(from + at, 2 * kBatchScales * sizeof(T));
        Store<Isa>(to + at, LoadScales<Isa>(from + at, left));
      });
    });
  }

  template <int kRows>
  __attribute__((noinline)) void DotColumns(const Batch& batch, int share) {
    const Encoding encoding = weights_.encodings[batch.matrix];
    const int shift = encoding.in_shift;
    const int64_t stride = weights_.stride;
    const auto* const first = static_cast<const uint8_t*>(weights_.At(
        batch.matrix, task_.gemm->rows.dtype, batch.k, task_.first_column));
    Words k_of_lane;
    for (int lane = 0; lane < kLanes; ++lane) k_of_lane[lane] = lane * kPerWord;
    const Words block_of_lane = k_of_lane >> shift;

    for (int i = 0; i < batch.count; ++i) {
      const uint8_t* codes[kStreams];
      const float* scales[kStreams];
      JAX_MOE_UNROLL
      for (int stream = 0; stream < kStreams; ++stream) {
        const int column = batch.columns[stream] + i;
        codes[stream] = first + column * stride;
        scales[stream] =
            scales_ + (batch.scales[stream] +
                       encoding.ScaleRow(task_.first_column + column));
      }
      Floats dots[kRows][kStreams] = {};
      const uint32_t* packed = packed_;
      ForEachStep<sizeof(Words)>(
          CeilDiv(batch.depth, kPerWord / 4),
          [&](int at, auto left) JAX_MOE_INLINE_LAMBDA {
            const int block = at * (kPerWord / 4) >> shift;
            JAX_MOE_UNROLL
            for (int stream = 0; stream < kStreams; ++stream) {
              PrefetchToL2(codes[stream] + at, kAheadBytes);
              Floats sums[kRows];
              DotSpan(LoadBytes<Isa, Words>(codes[stream] + at, left), packed,
                      sums);
              Floats scale = scales[stream][block] - Floats{};
              if constexpr (kSpan > 32 && kPerWord == 8) {
                scale = Isa::Permute(Load<Isa>(scales[stream] + block),
                                     block_of_lane);
              }
              // Beyond the end lie another column's scales, which may be NaN.
              if constexpr (!std::is_same_v<decltype(left), Plenty>) {
                scale = k_of_lane < uint32_t(left * (kPerWord / 4)) ? scale
                                                                    : Floats{};
              }
              JAX_MOE_UNROLL
              for (int row = 0; row < kRows; ++row) {
                dots[row][stream] += sums[row] * scale;
              }
            }
            packed += kRows * kParts * kLanes;
          });
      JAX_MOE_UNROLL
      for (int row = 0; row < kRows; ++row) {
        const Floats totals = AddLanesOfEach(dots[row]);
        JAX_MOE_UNROLL
        for (int stream = 0; stream < kStreams; ++stream) {
          // Where streams overlap, the earlier one's sum counts.
          const int column = batch.columns[stream] + i;
          if (column < stream * share) continue;
          sums_.At(batch.matrix, row, column) += totals[stream];
        }
      }
    }
  }

  template <int kRows>
  static JAX_MOE_INLINE void DotSpan(Words codes, const uint32_t* packed,
                                     Floats (&sums)[kRows]) {
    JAX_MOE_UNROLL
    for (int part = 0; part < kParts; ++part) {
      const Words weights = DecodePart(codes, part);
      JAX_MOE_UNROLL
      for (int row = 0; row < kRows; ++row) {
        const Words values = LoadBits<Isa, Words>(
            packed + (row * kParts + part) * kLanes, Plenty{});
        if constexpr (kPairs) {
          sums[row] =
              Isa::DotPairs(part ? sums[row] : Floats{}, weights, values);
        } else {
          const Floats product = Floats(values) * Floats(weights);
          sums[row] = part ? sums[row] + product : product;
        }
      }
    }
  }

  static JAX_MOE_INLINE Words DecodePart(Words codes, int part) {
    if constexpr (kPairs) {
      return Codes::Pair(codes, part);
    } else {
      return Words(Codes::Value(codes, part));
    }
  }

  // Into the first lanes, and in the same order for each.
  static JAX_MOE_INLINE Floats AddLanesOfEach(const Floats (&dots)[kStreams]) {
    const auto fold = [](Floats a, Floats b) JAX_MOE_INLINE_LAMBDA {
      return EverySecond<Isa, 0>(a, b) + EverySecond<Isa, 1>(a, b);
    };
    Floats all = fold(fold(dots[0], dots[1]), fold(dots[2], dots[3]));
    JAX_MOE_UNROLL
    for (int lanes = kLanes; lanes > kStreams; lanes /= 2) all = fold(all, all);
    return all;
  }

  const Task& task_;
  const Weights& weights_;
  uint32_t* const packed_;
  float* const scales_;  // [stream][kStreamScales]
  const StreamSums<Isa> sums_;
};

template <typename Isa>
void StreamQuantized(const Task& task, Workspace& workspace) {
  const Gemm& gemm = *task.gemm;
  WithCodes<Isa>(gemm.weights.encodings[0].code, [&]<typename Codes>(Codes) {
    if constexpr (requires { Isa::DotPairs({}, {}, Codes::Pair({}, 0)); }) {
      if (gemm.rows.dtype == DType::kBF16) {
        return QuantizedStream<Isa, Codes, true>(task, workspace).Run();
      }
    }
    QuantizedStream<Isa, Codes, false>(task, workspace).Run();
  });
}

}  // namespace jax_moe::cpu

#endif  // JAX_MOE_CPU_KERNEL_QUANTIZED_STREAM_H_
