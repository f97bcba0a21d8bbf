// The multiplier of multipliers.h for [n, k] weights, which it never
// transposes: it transposes the rows and the sums instead. Weights that need no
// decoding are read where they lie. A sum depends only on its own row and
// column, so those past the edges may hold anything.

#ifndef JAX_MOE_CPU_KERNEL_COLUMN_MULTIPLIER_H_
#define JAX_MOE_CPU_KERNEL_COLUMN_MULTIPLIER_H_

#include <cstdint>
#include <type_traits>

#include "cpu/gemm.h"
#include "cpu/kernel/blocking.h"
#include "cpu/kernel/byte_rows.h"
#include "cpu/kernel/column_decoders.h"
#include "cpu/kernel/column_units.h"
#include "cpu/kernel/multipliers.h"
#include "cpu/kernel/packing.h"
#include "cpu/kernel/prefetcher.h"
#include "cpu/kernel/vector.h"
#include "cpu/workspace.h"

namespace jax_moe::cpu {

template <typename Decoder, template <typename> typename UnitFor>
class ColumnMultiplier {
 public:
  using Format = typename Decoder::Format;
  using Isa = typename Format::Isa;
  using Unit = UnitFor<Format>;
  static constexpr bool kByColumns = true;
  static constexpr bool kBytes = Format::kDepth == 4;
  static constexpr bool kInPlace =
      std::is_same_v<Decoder, CopiedColumns<Format>> && !Unit::kWeightOffset;
  static constexpr int kStripRows = kSquare;
  static constexpr int kStrips = 2;
  static constexpr int kMaxPanelSteps = kBytes ? 8 : 16;

  static constexpr int kTicks = 4;
  static constexpr int kDecodeTicks = kInPlace ? 0 : 4;
  static constexpr int kPrefetchStreams = Unit::kPrefetchStreams;

  explicit ColumnMultiplier(const Task& task)
      : task_(task), gemm_(*task.gemm) {}

  int strip_rows() const { return kStripRows; }

  // Bytes of 4-bit weights come in pairs of steps.
  static JAX_MOE_INLINE int Steps(int depth) {
    return RoundUp(CeilDiv(depth, kStep), kBytes ? Decoder::kSteps : 1);
  }

  // As [strip][step][kStepWords][kStripRows]. A short strip repeats its last
  // row.
  void Pack(int k, int depth, uint32_t* packed) {
    for (int row = 0; row < task_.rows; row += kStripRows) {
      if constexpr (kBytes) {
        WithType(gemm_.rows.dtype,
                 [&]<typename T>(T) { PackBytes<T>(row, k, depth, packed); });
      } else {
        PackPairs(row, k, depth, packed);
      }
      packed += Steps(depth) * kStripRows * kStepWords;
    }
  }

  // Before the panels of some columns of a block.
  void Open(Block place) {
    place.column += task_.first_column;
    side_ ^= 1;
    if (gemm_.weights.quantized()) {
      decoder_.Open(gemm_, place, column_factors_[side_]);
    }
    opened_k_ = place.k;
  }

  // Before the calls of Multiply for one panel.
  void Decode(const Block& panel, uint32_t* buffer, Prefetcher& prefetcher) {
    const auto* const from = static_cast<const uint8_t*>(gemm_.weights.At(
        panel.matrix, gemm_.rows.dtype, task_.first_k + panel.k,
        task_.first_column + panel.column));
    const int64_t stride =
        gemm_.weights.stride * (gemm_.weights.quantized() ? 1 : sizeof(BF16));
    steps_ = Steps(panel.depth);
    columns_ = {from, stride, kLineBytes};
    if (kInPlace && panel.columns == kPanelColumns &&
        panel.depth % kStep == 0) {
      return;
    }
    DecodeLines(panel, buffer, prefetcher);
    columns_ = {reinterpret_cast<const uint8_t*>(buffer), kLineBytes,
                kPanelColumns * kLineBytes};
  }

  void Multiply(const PanelProduct& product, const PanelSource<Format>&,
                Prefetcher& prefetcher, Backlog<ColumnMultiplier>& backlog) {
    product.rows > kStripRows
        ? unit_.template Run<2>(product, columns_, steps_, prefetcher, backlog)
        : unit_.template Run<1>(product, columns_, steps_, prefetcher, backlog);
    finished_ = {product.sums, product.row, column_factors_[side_]};
  }

  // Leaves one square of the last call's sums as floats, and the right way
  // round. There are two for each strip.
  void Finish(int piece) const {
    const int strip = piece / 2, half = piece % 2;
    FinishSquare(SquareOf(finished_.sums, strip, half),
                 finished_.row + strip * kStripRows,
                 finished_.column_factors + half * kSquare);
  }

 private:
  using Floats = typename Isa::Floats;
  using Ints = typename Isa::Ints;
  using Words = typename Isa::Words;
  static constexpr int kStep = kStepDepth<Format>;
  static_assert(Isa::kLanes == kSquare && kRowMultiple == kStrips * kStripRows);

  void PackPairs(int first, int k, int depth, uint32_t* packed) const {
    const BF16* from[kStripRows];
    for (int row = 0; row < kStripRows; ++row) {
      from[row] = static_cast<const BF16*>(
          gemm_.rows.At(task_.first_row + Min(first + row, task_.rows - 1),
                        task_.first_k + k));
    }
    ForEachStep<kStep>(depth, [&](int at, auto left) JAX_MOE_INLINE_LAMBDA {
      TransposeSquare<Isa>(
          packed,
          [&](int row) JAX_MOE_INLINE_LAMBDA {
            return Decoder::Arrange(Format::AlongDepth(from[row] + at, left));
          },
          kStripRows);
      packed += kStripRows * kStepWords;
    });
  }

  template <typename T>
  __attribute__((noinline)) void PackBytes(int first, int k, int depth,
                                           uint32_t* packed) {
    const int rows = Min(kStripRows, task_.rows - first);
    const T* from[kStripRows];
    for (int row = 0; row < rows; ++row) {
      from[row] = static_cast<const T*>(
          gemm_.rows.At(task_.first_row + first + row, 0));
      if (k == 0) row_peaks_[first + row] = PeakOf<Isa>(from[row], gemm_.k);
    }
    float factors[kStripRows];
    Store<Isa>(factors, kMaxByte / Load<Isa>(row_peaks_ + first, rows));
    Ints excess = {};
    if (k > 0) excess = LoadBits<Isa, Ints>(row_excess_ + first, Plenty{});
    Words spans[kStripRows][Decoder::kSteps] = {};
    ForEachStep<Decoder::kSpan>(
        depth, [&](int at, auto left) JAX_MOE_INLINE_LAMBDA {
#pragma GCC unroll 1
          for (int row = 0; row < rows; ++row) {
            RoundSpan<Isa>(from[row] + k + at, left, factors[row], spans[row]);
          }
#pragma GCC unroll 1
          for (int step = 0; step < Decoder::kSteps; ++step) {
            TransposeSquare<Isa>(
                packed,
                [&](int row) JAX_MOE_INLINE_LAMBDA { return spans[row][step]; },
                kStripRows);
            for (int word = 0; kOffsets && word < kStepWords; ++word) {
              excess = Isa::DotBytes(
                  excess, Words{} + kOffsets,
                  LoadBits<Isa, Words>(packed + word * kStripRows, Plenty{}));
            }
            packed += kStripRows * kStepWords;
          }
        });
    StoreBits<Isa>(row_excess_ + first, excess);
  }

  // As [step][column][kStepWords].
  __attribute__((noinline)) void DecodeLines(const Block& panel, uint32_t* to,
                                             Prefetcher& prefetcher) {
    constexpr int kStepSize = kPanelColumns * kStepWords;
    constexpr int kTickColumns = kPanelColumns / 4;
    const int first_k = panel.k - opened_k_, columns = panel.columns;
    const uint8_t* from = columns_.data;
    const int64_t stride = columns_.column_stride;
    ForEachStep<Decoder::kSpan>(
        panel.depth, [&](int k, auto left) JAX_MOE_INLINE_LAMBDA {
          for (int column = 0; column < columns;) {
            if (!kInPlace) prefetcher.Tick(Decoder::kSteps);
            const int end = Min(column + kTickColumns, columns);
#pragma GCC unroll 1
            for (; column < end; ++column) {
              Words steps[Decoder::kSteps];
              decoder_.Decode(from + column * stride, column, first_k + k, left,
                              steps);
              JAX_MOE_UNROLL
              for (int step = 0; step < Decoder::kSteps; ++step) {
                *reinterpret_cast<Words*>(to + step * kStepSize +
                                          column * kStepWords) =
                    steps[step] ^ kOffsets;
              }
            }
          }
          from += kLineBytes;
          to += Decoder::kSteps * kStepSize;
        });
  }

  JAX_MOE_INLINE void FinishSquare(float* square, int row,
                                   const float* column_factors) const {
    Floats row_factors = {};
    Words excess = {};
    if constexpr (kBytes) {
      row_factors = Load<Isa>(row_peaks_ + row) * (1 / kMaxByte);
      excess = LoadBits<Isa, Words>(row_excess_ + row, Plenty{});
    }
    TransposeSquare<Isa>(
        square,
        [&](int i) JAX_MOE_INLINE_LAMBDA {
          Floats sums = Load<Isa>(square + i * kPanelColumns);
          if constexpr (kBytes) {
            const Words exact = kOffsets ? Words(sums) - excess : Words(sums);
            sums = __builtin_convertvector(Ints(exact), Floats) *
                   (row_factors * column_factors[i]);
          } else if constexpr (Decoder::kScalesSums) {
            sums *= column_factors[i];
          }
          return Words(sums);
        },
        kPanelColumns);
  }

  static constexpr uint32_t kOffsets = Unit::kWeightOffset * 0x01010101u;

  const Task& task_;
  const Gemm& gemm_;
  Unit unit_;
  Columns columns_;
  int steps_;
  int opened_k_;
  struct {
    float* sums;
    int row;
    const float* column_factors;
  } finished_;
  // Of the open columns, and of those before them, which may be unfinished.
  alignas(64) float column_factors_[2][kPanelColumns];
  int side_ = 0;
  alignas(64) float row_peaks_[kMaxTaskRows];
  // What the weights' offset adds to each of a row's sums.
  alignas(64) int32_t row_excess_[kMaxTaskRows];
  Decoder decoder_;
};

}  // namespace jax_moe::cpu

#endif  // JAX_MOE_CPU_KERNEL_COLUMN_MULTIPLIER_H_
