// Decodes quantized weights into the panel of packing.h. The codes are
// transposed while they are still small, which leaves a column in each lane.

#ifndef JAX_MOE_CPU_KERNEL_QUANTIZED_PANEL_H_
#define JAX_MOE_CPU_KERNEL_QUANTIZED_PANEL_H_

#include <cstdint>

#include "common/encoding.h"
#include "cpu/gemm.h"
#include "cpu/kernel/blocking.h"
#include "cpu/kernel/codes.h"
#include "cpu/kernel/packing.h"
#include "cpu/kernel/prefetcher.h"
#include "cpu/kernel/vector.h"

namespace jax_moe::cpu {

// A word of the panel covers `kDepth` values of k, as in formats.h.
template <typename Isa, int kDepth>
class QuantizedPanel {
 public:
  // Of the prefetcher, for each step of a whole panel.
  static constexpr int kTicks = kPanelColumns / Isa::kLanes;

  // `place` is relative to the product, and starts on a span.
  __attribute__((noinline)) static void Decode(const Gemm& gemm,
                                               const Block& place,
                                               uint32_t* panel,
                                               Prefetcher& prefetcher) {
    const Encoding& encoding = gemm.weights.encodings[place.matrix];
    for (int column = 0; column < place.columns; column += kLanes) {
      Block part = place;
      part.column += column;
      part.columns = Min(kLanes, place.columns - column);
      Words scales[kMaxBlocks];
      WithScaleType(encoding.scale_type, [&]<typename T>(T) {
        TransposeScales<T>(encoding, gemm.n, part, scales);
      });
      WithCodes<Isa>(encoding.code, [&]<typename Codes>(Codes) {
        DecodeColumns<Codes>(gemm, part, scales, panel + column, prefetcher);
      });
      ClearPadding(place.depth, panel + column);
    }
  }

 private:
  using Floats = typename Isa::Floats;
  using Words = typename Isa::Words;
  static constexpr int kLanes = Isa::kLanes;
  static constexpr int kStep = kStepWords * kDepth;
  static constexpr int kMaxBlocks = kMaxPanelDepth / 32;
  static_assert(kMaxBlocks % kLanes == 0);

  // A vector for each block along k. Lanes past the last column repeat it.
  template <typename T>
  static void TransposeScales(const Encoding& encoding, int n,
                              const Block& place, Words* to) {
    const T* const scales = static_cast<const T*>(encoding.scales);
    const int64_t end = encoding.ScaleRow(n - 1) + encoding.row_stride;
    const int last = (place.k + place.depth - 1) >> encoding.in_shift;
    for (int block = place.k >> encoding.in_shift; block <= last;
         block += kLanes, to += kLanes) {
#pragma GCC unroll 1
      for (int i = 0; i < kLanes; ++i) {
        const int64_t at =
            encoding.ScaleRow(place.column + Min(i, place.columns - 1)) + block;
        to[i] = Words(end - at >= kLanes
                          ? LoadScales<Isa>(scales + at, Plenty{})
                          : LoadScales<Isa>(scales + at, int(end - at)));
      }
      TransposeInPlace(to);
    }
  }

  __attribute__((noinline)) static void TransposeInPlace(Words* square) {
    TransposeSquare<Isa>(
        square, [=](int i) JAX_MOE_INLINE_LAMBDA { return square[i]; }, 1);
  }

  // One span of each column, from the `bytes` that are left of it.
  __attribute__((noinline)) static void TransposeCodes(const uint8_t* from,
                                                       int64_t stride,
                                                       int columns, int bytes,
                                                       Words* to) {
    if (columns == kLanes && bytes >= int{sizeof(Words)}) {
      return TransposeSquare<Isa>(
          to,
          [&](int) JAX_MOE_INLINE_LAMBDA {
            const uint8_t* const codes = from;
            from += stride;
            return LoadBytes<Isa, Words>(codes, Plenty{});
          },
          1);
    }
#pragma GCC unroll 1
    for (int i = 0; i < kLanes; ++i) {
      to[i] = i < columns ? LoadBytes<Isa, Words>(from + i * stride, bytes)
                          : Words{};
    }
    TransposeInPlace(to);
  }

  template <typename Codes>
  static void DecodeColumns(const Gemm& gemm, const Block& place,
                            const Words* scales, uint32_t* to,
                            Prefetcher& shared_prefetcher) {
    constexpr int kPerWord = Codes::kPerWord, kSpan = kLanes * kPerWord;
    const auto [matrix, column, columns, first_k, depth] = place;
    const Weights& weights = gemm.weights;
    const int64_t stride = weights.stride;
    const int shift = weights.encodings[matrix].in_shift;
    const auto* from = static_cast<const uint8_t*>(
        weights.At(matrix, gemm.rows.dtype, first_k, column));
    Prefetcher prefetcher = shared_prefetcher;  // Stays in registers.
    Words codes[kLanes];
    for (int start = 0; start < depth; start += kSpan, from += sizeof(Words)) {
      TransposeCodes(from, stride, columns,
                     CeilDiv(depth - start, kPerWord / 4), codes);
      const Words* next = codes;
      for (int k = start; k < Min(depth, start + kSpan); k += kPerWord) {
        if (k % kStep == 0) prefetcher.Tick();
        // A span has as many words as there are columns to fetch the next of.
        PrefetchToL1(from, (next - codes) * stride + kLineBytes);
        const Words word = *next++;
        const Floats scale =
            Floats(scales[((first_k + k) >> shift) - (first_k >> shift)]) *
            Codes::kUnit;
        JAX_MOE_UNROLL
        for (int i = 0; i < kPerWord; i += kDepth, to += kPanelColumns) {
          const Floats value = Codes::Value(word, i) * scale;
          if constexpr (kDepth == 1) {
            StoreBits<Isa>(to, value);
          } else {
            StoreBits<Isa>(to, Isa::RoundToPairs(
                                   value, Codes::Value(word, i + 1) * scale));
          }
        }
      }
    }
    shared_prefetcher = prefetcher;
  }

  // Up to the end of the last step.
  static void ClearPadding(int depth, uint32_t* panel) {
    for (int k = depth - depth % kDepth; k < RoundUp(depth, kStep);
         k += kDepth) {
      uint32_t* const to = panel + k / kDepth * kPanelColumns;
      StoreBits<Isa>(to, k < depth ? LoadBits<Isa, Words>(to, Plenty{}) & 0xffff
                                   : Words{});
    }
  }
};

}  // namespace jax_moe::cpu

#endif  // JAX_MOE_CPU_KERNEL_QUANTIZED_PANEL_H_
