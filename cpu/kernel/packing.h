// Brings both operands into the multipliers' layout, in words (see formats.h)
// and padded with zeros to whole steps of k.

#ifndef JAX_MOE_CPU_KERNEL_PACKING_H_
#define JAX_MOE_CPU_KERNEL_PACKING_H_

#include <cstdint>

#include "cpu/kernel/prefetcher.h"
#include "cpu/kernel/vector.h"
#include "cpu/product.h"

namespace jax_moe::cpu {

// A step of k is one cache line of a packed row, and one row of an AMX tile.
inline constexpr int kStepWords = 16;

template <typename Format>
inline constexpr int kStepDepth = kStepWords * Format::kDepth;

// Gathers `depth` values of each of the task's rows, from `first_k` on, as
// [strip][step][row of the strip][kStepWords].
template <typename Format, int kStripRows>
void PackRows(const Task& task, int first_k, int depth, uint32_t* packed) {
  using Isa = typename Format::Isa;
  const int strip_words =
      CeilDiv(depth, kStepDepth<Format>) * kStripRows * kStepWords;
  for (int row = 0; row < task.rows; ++row) {
    const auto* from = static_cast<const typename Format::Element*>(
        task.product->rows.At(task.first_row + row, first_k));
    uint32_t* to =
        packed + row / kStripRows * strip_words + row % kStripRows * kStepWords;
    ForEachStep<kStepDepth<Format>>(
        depth, [&](int k, auto left) JAX_MOE_INLINE_LAMBDA {
          JAX_MOE_UNROLL
          for (int word = 0; word < kStepWords; word += Isa::kLanes) {
            const int at = word * Format::kDepth;
            StoreBits<Isa>(to + word,
                           Format::AlongDepth(from + k + at, left - at));
          }
          to += kStripRows * kStepWords;
        });
  }
}

// One step of a panel, from weights that are [k, n].
template <typename Format, typename Columns, typename Depth>
JAX_MOE_INLINE void DecodeStep(const typename Format::Element* from,
                               int64_t stride, Columns columns, Depth depth,
                               uint32_t* to) {
  using Isa = typename Format::Isa;
#pragma GCC unroll 2
  for (int word = 0; word < kStepWords; ++word) {
    JAX_MOE_UNROLL
    for (int column = 0; column < kPanelColumns; column += Isa::kLanes) {
      if (!(columns > column)) break;
      StoreBits<Isa>(
          to + word * kPanelColumns + column,
          Format::AlongColumns(from + column, stride, columns - column,
                               depth - word * Format::kDepth));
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
      Words square[Isa::kLanes];
      JAX_MOE_UNROLL
      for (int i = 0; i < Isa::kLanes; ++i, source += stride) {
        square[i] = columns > column + i ? Format::AlongDepth(source, depth - k)
                                         : Words{};
      }
      Isa::Transpose(square);
      JAX_MOE_UNROLL
      for (int i = 0; i < Isa::kLanes; ++i) {
        StoreBits<Isa>(to + (word + i) * kPanelColumns + column, square[i]);
      }
    }
  }
}

// Decodes `depth` values of up to kPanelColumns columns as
// [word][kPanelColumns], ticking once a step. Whole vectors of columns past the
// last are left as they were: no sum that is used depends on them.
template <typename Format, bool kTransposed>
void DecodePanel(const typename Format::Element* from, int64_t stride,
                 int columns, int depth, uint32_t* panel,
                 Prefetcher& shared_prefetcher) {
  Prefetcher prefetcher = shared_prefetcher;  // Stays in registers.
  const auto decode = [&](auto columns_left) JAX_MOE_INLINE_LAMBDA {
    ForEachStep<kStepDepth<Format>>(
        depth, [&](int k, auto left) JAX_MOE_INLINE_LAMBDA {
          prefetcher.Tick();
          uint32_t* to = panel + k / Format::kDepth * kPanelColumns;
          if constexpr (kTransposed) {
            DecodeTransposedStep<Format>(from + k, stride, columns_left, left,
                                         to);
          } else {
            DecodeStep<Format>(from + k * stride, stride, columns_left, left,
                               to);
          }
        });
  };
  columns >= kPanelColumns ? decode(Plenty{}) : decode(columns);
  shared_prefetcher = prefetcher;
}

}  // namespace jax_moe::cpu

#endif  // JAX_MOE_CPU_KERNEL_PACKING_H_
