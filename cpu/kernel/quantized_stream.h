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
#include "cpu/kernel/byte_rows.h"
#include "cpu/kernel/codes.h"
#include "cpu/kernel/prefetcher.h"
#include "cpu/kernel/stream_gemm.h"
#include "cpu/kernel/vector.h"
#include "cpu/workspace.h"

namespace jax_moe::cpu {

// Decoding the codes twice costs less than decoding them into a panel.
inline constexpr int kMaxQuantizedStreamRows = 2 * kMaxStreamRows;
static_assert(kMaxQuantizedStreamRows * kChunkDepth <= Workspace::kRowWords);

// A word of a packed row holds `kDepth` values: a float32, two bfloat16, or
// four bytes.
template <typename Isa, typename Codes, int kDepth>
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
  static constexpr int kParts = kPerWord / kDepth;
  static constexpr bool kPairs = kDepth == 2, kBytes = kDepth == 4;
  // Of a packed row. After bytes comes what cancels the weights' offset.
  static constexpr int kSpanWords = (kParts + kBytes) * kLanes;
  static constexpr bool kSpansBlocks = kPerWord == 8 && kSpan > 32;
  static constexpr int kStreams = 4;
  // A stream widens about this many scales at a time, or else one column's.
  static constexpr int kBatchScales = 256;
  static constexpr int kStreamScales = kChunkDepth / 32 + kLanes;
  static_assert(kStreams * kStreamScales <= Workspace::kPanelWords);

  // The next `count` columns of each stream, with the pointers at the first.
  struct Batch {
    int count;
    int depth;
    int in_shift;
    int scale_stride;
    const uint8_t* codes[kStreams];
    const float* scales[kStreams];  // Widened.
    float* sums[kStreams];          // [row][kPanelColumns]
  };

  // Rows are multiplied in groups of up to kMaxStreamRows.
  JAX_MOE_INLINE int GroupRows(int first_row) const {
    return Min(kMaxStreamRows, task_.rows - first_row);
  }

  // As [span][row][part][lane].
  JAX_MOE_INLINE uint32_t* PackedGroup(int first_row, int depth) const {
    return packed_ + first_row * CeilDiv(depth, kSpan) * kSpanWords;
  }

  void PackRows(int first_k, int depth) {
    const Rows<const void>& rows = task_.gemm->rows;
    for (int row = 0; row < task_.rows; ++row) {
      const int first_row = row - row % kMaxStreamRows;
      uint32_t* to =
          PackedGroup(first_row, depth) + (row - first_row) * kSpanWords;
      WithType(rows.dtype, [&]<typename T>(T) {
        const T* from =
            static_cast<const T*>(rows.At(task_.first_row + row, first_k));
        float factor = 1;
        if constexpr (kBytes) factor = kMaxByte / PeakOf<Isa>(from, depth);
        row_factors_[row] = 1 / factor;
        ForEachStep<kSpan>(depth, [&](int k, auto left) JAX_MOE_INLINE_LAMBDA {
          if constexpr (kBytes) {
            PackBytes(from + k, left, factor, to);
          } else {
            Floats values[kPerWord];
            for (int i = 0; i < kPerWord; ++i) {
              values[i] = Load<Isa>(from + k + i * kLanes, left - i * kLanes);
            }
            PackSpan(values, to);
          }
          to += GroupRows(first_row) * kSpanWords;
        });
      });
    }
  }

  static constexpr float Unit() {
    if constexpr (kBytes) return Codes::kByteUnit;
    return Codes::kUnit;
  }

  template <typename T, typename Left>
  static JAX_MOE_INLINE void PackBytes(const T* from, Left left, float factor,
                                       uint32_t* to) {
    Words parts[kParts];
    RoundSpan<Isa>(from, left, factor, parts);
    typename Isa::Ints excess = {};
    for (int i = 0; i < kParts; ++i) {
      StoreBits<Isa>(to + i * kLanes, parts[i]);
      excess = Isa::DotBytes(excess, Words{} + Codes::kByteOffset * 0x01010101u,
                             parts[i]);
    }
    StoreBits<Isa>(to + kParts * kLanes, -excess);
  }

  static void PackSpan(const Floats* values, uint32_t* to) {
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

  void StreamColumns(int matrix, int k, int depth) {
    const Encoding& encoding = weights_.encodings[matrix];
    const int share = CeilDiv(task_.columns, kStreams);
    const int first_block = k >> encoding.in_shift;
    const int blocks = ((depth - 1) >> encoding.in_shift) + 1;
    float unused_sums[kMaxQuantizedStreamRows * kPanelColumns];
    Batch batch;
    batch.depth = depth;
    batch.in_shift = encoding.in_shift;
    batch.scale_stride = encoding.out_shift ? 0 : encoding.row_stride;
    const int most = Max(kBatchScales / Max(batch.scale_stride, 1), 1);
    for (int done = 0; done < share; done += batch.count) {
      batch.count = Min(most, share - done);
      for (int column = done; column < task_.columns; column += share) {
        batch.count = Min(batch.count, EvenColumns(encoding, column));
      }
      for (int stream = 0; stream < kStreams; ++stream) {
        // A stream that has run out repeats the first, for nothing.
        const bool spent = stream * share + done >= task_.columns;
        const int column = spent ? done : stream * share + done;
        float* const scales = scales_ + stream * kStreamScales;
        WidenScales<Isa>(
            encoding,
            encoding.ScaleRow(task_.first_column + column) + first_block,
            (batch.count - 1) * batch.scale_stride + blocks, scales, Unit());
        batch.codes[stream] = static_cast<const uint8_t*>(weights_.At(
            matrix, task_.gemm->rows.dtype, k, task_.first_column + column));
        batch.scales[stream] = scales;
        batch.sums[stream] = &sums_.At(matrix, 0, column);
        if (spent) {
          memset(unused_sums, 0, sizeof unused_sums);
          batch.sums[stream] = unused_sums;
        }
      }
      for (int row = 0; row < task_.rows; row += kMaxStreamRows) {
        WithConstant<kMaxStreamRows>(GroupRows(row), [&](auto rows) {
          DotColumns<rows.value>(batch, row);
        });
      }
    }
  }

  // How many columns from this one on have evenly spaced sums and scales.
  JAX_MOE_INLINE int EvenColumns(const Encoding& encoding, int column) const {
    const int in_panel =
        Min(kPanelColumns - column % kPanelColumns, task_.columns - column);
    if (encoding.out_shift == 0) return in_panel;
    const int64_t row = encoding.first_row + task_.first_column + column;
    return Min(in_panel, (~row & ((1 << encoding.out_shift) - 1)) + 1);
  }

  template <int kRows>
  __attribute__((noinline)) void DotColumns(const Batch& batch, int first_row) {
    constexpr int kPerByte = kPerWord / 4;
    const int shift = batch.in_shift, bytes = CeilDiv(batch.depth, kPerByte);
    const uint32_t* const group = PackedGroup(first_row, batch.depth);
    const int64_t stride = weights_.stride;
    Words k_of_lane;
    for (int lane = 0; lane < kLanes; ++lane) k_of_lane[lane] = lane * kPerWord;
    const Words block_of_lane = k_of_lane >> shift;

    for (int64_t column = 0; column < batch.count; ++column) {
      Floats dots[kRows][kStreams] = {};
      const uint32_t* packed = group;
      const int64_t first_byte = column * stride,
                    first_scale = column * batch.scale_stride;
      ForEachStep<sizeof(Words)>(
          int64_t{bytes}, [&](int64_t at, auto left) JAX_MOE_INLINE_LAMBDA {
            const int64_t block = first_scale + (at * kPerByte >> shift);
            JAX_MOE_UNROLL
            for (int stream = 0; stream < kStreams; ++stream) {
              const uint8_t* const codes =
                  batch.codes[stream] + first_byte + at;
              PrefetchToL2(codes, kAheadBytes);
              Floats sums[kRows];
              DotSpan(Isa::InRegister(LoadBytes<Isa, Words>(codes, left)),
                      packed, sums);
              const float* const scales = batch.scales[stream] + block;
              Floats scale =
                  kSpansBlocks ? Isa::Permute(Load<Isa>(scales), block_of_lane)
                               : *scales - Floats{};
              // Beyond the end lie another column's scales, which may be NaN.
              if constexpr (!std::is_same_v<decltype(left), Plenty>) {
                scale =
                    k_of_lane < uint32_t(left * kPerByte) ? scale : Floats{};
              }
              JAX_MOE_UNROLL
              for (int row = 0; row < kRows; ++row) {
                dots[row][stream] += sums[row] * scale;
              }
            }
            packed += kRows * kSpanWords;
          });
      JAX_MOE_UNROLL
      for (int row = 0; row < kRows; ++row) {
        Floats totals = AddLanesOfEach<Isa, kStreams>(dots[row]);
        if constexpr (kBytes) totals *= row_factors_[first_row + row];
        JAX_MOE_UNROLL
        for (int stream = 0; stream < kStreams; ++stream) {
          batch.sums[stream][(first_row + row) * kPanelColumns + column] +=
              totals[stream];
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
        const uint32_t* const span = packed + row * kSpanWords;
        const Words values =
            LoadBits<Isa, Words>(span + part * kLanes, Plenty{});
        if constexpr (kBytes) {
          using Ints = typename Isa::Ints;
          const Ints sum = Isa::DotBytes(
              part ? Ints(sums[row])
                   : LoadBits<Isa, Ints>(span + kParts * kLanes, Plenty{}),
              weights, values);
          sums[row] = part + 1 < kParts ? Floats(sum)
                                        : __builtin_convertvector(sum, Floats);
        } else if constexpr (kPairs) {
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
    if constexpr (kBytes) {
      return Codes::Quad(codes, part);
    } else if constexpr (kPairs) {
      return Codes::Pair(codes, part);
    } else {
      return Words(Codes::Value(codes, part));
    }
  }

  const Task& task_;
  const Weights& weights_;
  uint32_t* const packed_;
  float* const scales_;  // [stream][kStreamScales]
  const StreamSums<Isa> sums_;
  float row_factors_[kMaxQuantizedStreamRows];
};

template <typename Isa>
void StreamQuantized(const Task& task, Workspace& workspace) {
  const Gemm& gemm = *task.gemm;
  WithCodes<Isa>(gemm.weights.encodings[0].code, [&]<typename Codes>(Codes) {
    if constexpr (MultipliesBytes<Isa> && requires { Codes::kByteOffset; } &&
                  (Isa::kDotsAnyBytes || Codes::kPerWord == 8)) {
      if (gemm.round_rows) {
        return QuantizedStream<Isa, Codes, 4>(task, workspace).Run();
      }
    }
    // Beside tiles DotPairs is slow, and pays only for e4m3, whose floats are
    // made from pairs.
    if constexpr (Codes::kHasPairs && requires { &Isa::DotPairs; } &&
                  (Codes::kPerWord == 4 ||
                   !requires { typename Isa::Tiles; })) {
      if (gemm.rows.dtype == DType::kBF16) {
        return QuantizedStream<Isa, Codes, 2>(task, workspace).Run();
      }
    }
    QuantizedStream<Isa, Codes, 1>(task, workspace).Run();
  });
}

}  // namespace jax_moe::cpu

#endif  // JAX_MOE_CPU_KERNEL_QUANTIZED_STREAM_H_
