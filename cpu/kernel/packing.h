// Brings both operands into the multipliers' layout, in words (see formats.h)
// and padded with zeros to whole steps of k.

#ifndef JAX_MOE_CPU_KERNEL_PACKING_H_
#define JAX_MOE_CPU_KERNEL_PACKING_H_

#include <cstdint>

#include "cpu/gemm.h"
#include "cpu/kernel/prefetcher.h"
#include "cpu/kernel/vector.h"

namespace jax_moe::cpu {

// A step of k is one cache line of a packed row, and one row of an AMX tile.
inline constexpr int kStepWords = 16;

template <typename Format>
inline constexpr int kStepDepth = kStepWords * Format::kDepth;

// Stores the transpose of the square whose rows are row(0) to row(kLanes - 1).
template <typename Isa, typename Word, typename Row>
JAX_MOE_INLINE void TransposeSquare(Word* to, Row row, int stride) {
  typename Isa::Words square[Isa::kLanes];
  JAX_MOE_UNROLL
  for (int i = 0; i < Isa::kLanes; ++i) square[i] = row(i);
  Isa::Transpose(square);
  JAX_MOE_UNROLL
  for (int i = 0; i < Isa::kLanes; ++i) {
    StoreBits<Isa>(to + i * stride, square[i]);
  }
}

// Gathers `depth` values of each of the task's rows, from `first_k` on, as
// [strip][step][kStripRows][kStepWords], with `strip_rows` rows in a strip.
template <typename Format, int kStripRows>
void PackRows(const Task& task, int strip_rows, int first_k, int depth,
              uint32_t* packed) {
  using Isa = typename Format::Isa;
  using Element = typename Format::Element;
  for (int first = 0; first < task.rows; first += strip_rows) {
    const int rows = Min(strip_rows, task.rows - first);
    const Element* from[kStripRows];
    for (int row = 0; row < rows; ++row) {
      from[row] = static_cast<const Element*>(
          task.gemm->rows.At(task.first_row + first + row, first_k));
    }
    ForEachStep<kStepDepth<Format>>(
        depth, [&](int k, auto left) JAX_MOE_INLINE_LAMBDA {
          for (int row = 0; row < rows; ++row) {
            JAX_MOE_UNROLL
            for (int word = 0; word < kStepWords; word += Isa::kLanes) {
              const int at = word * Format::kDepth;
              StoreBits<Isa>(packed + row * kStepWords + word,
                             Format::AlongDepth(from[row] + k + at, left - at));
            }
          }
          packed += kStripRows * kStepWords;
        });
  }
}

// One step of a panel, from weights that are [k, n].
template <typename Format, typename Columns, typename Depth>
JAX_MOE_INLINE void DecodeStep(const typename Format::Element* from,
                               int64_t stride, Columns columns, Depth depth,
                               uint32_t* to) {
  using Isa = typename Format::Isa;
#pragma GCC unroll 4
  for (int word = 0; word < kStepWords; ++word) {
    JAX_MOE_UNROLL
    for (int column = 0; column < kPanelColumns; column += 2 * Isa::kLanes) {
      if (!(columns > column)) break;
      typename Isa::Words words[2];
      Format::AlongColumns(from + column, stride, columns - column,
                           depth - word * Format::kDepth, words);
      StoreBits<Isa>(to + word * kPanelColumns + column, words[0]);
      StoreBits<Isa>(to + word * kPanelColumns + column + Isa::kLanes,
                     words[1]);
    }
    from += Format::kDepth * stride;
  }
}

// The same from weights that are [n, k].
template <typename Format, typename Columns, typename Depth>
JAX_MOE_INLINE void DecodeTransposedStep(const typename Format::Element* from,
                                         int64_t stride, Columns columns,
                                         Depth depth, uint32_t* to) {
  using Isa = typename Format::Isa;
  using Words = typename Isa::Words;
#pragma GCC unroll 1
  for (int column = 0; column < kPanelColumns; column += Isa::kLanes) {
    if (!(columns > column)) break;
    for (int word = 0; word < kStepWords; word += Isa::kLanes) {
      const int k = word * Format::kDepth;
      const auto* source = from + column * stride + k;
      TransposeSquare<Isa>(
          to + word * kPanelColumns + column,
          [&](int i) JAX_MOE_INLINE_LAMBDA {
            const auto* row = source;
            source += stride;
            return columns > column + i ? Format::AlongDepth(row, depth - k)
                                        : Words{};
          },
          kPanelColumns);
    }
  }
}

// Up to kPanelColumns columns of a matrix, which decode as
// [word][kPanelColumns]. Whole vectors of columns past the last are left as
// they were: no sum that is used depends on them.
template <typename Format>
struct PanelSource {
  static constexpr int kStep = kStepDepth<Format>;

  template <typename Columns, typename Depth>
  JAX_MOE_INLINE void Decode(int k, Columns columns_left, Depth depth_left,
                             uint32_t* to) const {
    if (transposed) {
      DecodeTransposedStep<Format>(data + k, stride, columns_left, depth_left,
                                   to);
    } else {
      DecodeStep<Format>(data + k * stride, stride, columns_left, depth_left,
                         to);
    }
  }

  // Decodes every step from `first_step` on, and ticks once for each.
  void DecodeFrom(int first_step, uint32_t* panel,
                  Prefetcher& prefetcher) const {
    const PanelSource source = *this;  // Stays in registers.
    for (int k = first_step * kStep; k < source.depth; k += kStep) {
      prefetcher.Tick();
      uint32_t* to = panel + k / Format::kDepth * kPanelColumns;
      if (source.columns == kPanelColumns && source.depth - k >= kStep) {
        source.Decode(k, Plenty{}, Plenty{}, to);
      } else {
        source.Decode(k, source.columns, source.depth - k, to);
      }
    }
  }

  const typename Format::Element* data;
  int64_t stride;
  bool transposed;
  int columns;
  int depth;  // Zero for no panel.
};

}  // namespace jax_moe::cpu

#endif  // JAX_MOE_CPU_KERNEL_PACKING_H_
