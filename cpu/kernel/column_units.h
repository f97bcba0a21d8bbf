// The innermost loops of column_multiplier.h: a panel's columns on the left,
// and one or two transposed strips of rows on the right. The sums of strip s
// and columns 16 h on are a transposed square at SquareOf(sums, s, h).

#ifndef JAX_MOE_CPU_KERNEL_COLUMN_UNITS_H_
#define JAX_MOE_CPU_KERNEL_COLUMN_UNITS_H_

#include <cstdint>

#include "cpu/gemm.h"
#include "cpu/kernel/multipliers.h"
#include "cpu/kernel/packing.h"
#include "cpu/kernel/prefetcher.h"
#include "cpu/kernel/vector.h"

namespace jax_moe::cpu {

inline constexpr int kSquare = 16;

JAX_MOE_INLINE float* SquareOf(float* sums, int strip, int half) {
  return sums + (strip * kPanelColumns + half) * kSquare;
}

// Where a panel's words lie, with strides in bytes.
struct Columns {
  const uint8_t* data;
  int64_t column_stride;
  int64_t step_stride;
};

// On the tiles of tile_multiplier.h.
template <typename Format>
class TileUnit {
 public:
  static constexpr int kWeightOffset = 0;
  static constexpr int kPrefetchStreams = 4;
  static constexpr int kMaxByteStreamRows = 2;  // Fewer go faster in streams.

  template <int kStrips, typename Backlog>
  __attribute__((noinline)) void Run(const PanelProduct& product,
                                     Columns columns, int steps,
                                     Prefetcher& shared_prefetcher,
                                     Backlog& backlog) {
    // Copies stay in registers across the tile instructions' memory barriers.
    const uint32_t* packed = product.packed;
    const int64_t strip_words = product.strip_words;
    Prefetcher prefetcher = shared_prefetcher;
    constexpr bool kTall = kStrips == 2;

    if (!product.resume) {
      ForEachSquare<kStrips>(product.sums, [&]<int kTile>(float* square) {
        product.add ? tiles_.template Load<kTile>(square, kSumsStride)
                    : tiles_.template Zero<kTile>();
      });
    }
    const auto [first, stride, step_stride] = columns;
    for (const uint8_t* weights = first; steps > 0; --steps) {
      tiles_.template Load<4>(weights, stride);
      prefetcher.Tick();
      tiles_.template LoadOnce<6>(packed, kLineBytes);
      Dot<0, 4, 6>();
      prefetcher.Tick();
      if constexpr (kTall) {
        tiles_.template LoadOnce<7>(packed + strip_words, kLineBytes);
        Dot<2, 4, 7>();
      }
      prefetcher.Tick();
      tiles_.template Load<5>(weights + kSquare * stride, stride);
      Dot<1, 5, 6>();
      if constexpr (kTall) Dot<3, 5, 7>();
      prefetcher.Tick();
      packed += kSquare * kStepWords;
      weights += step_stride;
      backlog.Tick();
    }
    backlog.Clear();
    if (!product.suspend) {
      ForEachSquare<kStrips>(product.sums, [&]<int kTile>(float* square) {
        tiles_.template Store<kTile>(square, kSumsStride);
      });
    }
    shared_prefetcher = prefetcher;
  }

 private:
  static constexpr int kSumsStride = 4 * kPanelColumns;

  template <int kStrips, typename Body>
  static JAX_MOE_INLINE void ForEachSquare(float* sums, Body body) {
    body.template operator()<0>(SquareOf(sums, 0, 0));
    body.template operator()<1>(SquareOf(sums, 0, 1));
    if constexpr (kStrips == 2) {
      body.template operator()<2>(SquareOf(sums, 1, 0));
      body.template operator()<3>(SquareOf(sums, 1, 1));
    }
  }

  template <int kSums, int kA, int kB>
  JAX_MOE_INLINE void Dot() {
    if constexpr (Format::kDepth == 4) {
      tiles_.template DotBytes<kSums, kA, kB>();
    } else {
      tiles_.template Dot<kSums, kA, kB>();
    }
  }

  typename Format::Isa::Tiles tiles_{kSquare};
};

// Bytes in vector registers, which multiply unsigned weights only.
template <typename Format>
class ByteVectorUnit {
 public:
  static constexpr int kWeightOffset = 128;
  static constexpr int kPrefetchStreams = 2;
  static constexpr int kMaxByteStreamRows = 8;

  // The panel is a decoded one.
  template <int kStrips, typename Backlog>
  __attribute__((noinline)) void Run(const PanelProduct& product,
                                     Columns columns, int steps,
                                     Prefetcher& prefetcher, Backlog& backlog) {
    backlog.Clear();
    constexpr int kColumns = 8;  // A quarter of the panel, for each tick.
    for (int first = 0; first < kPanelColumns; first += kColumns) {
      const auto place = [&](int strip, int i) JAX_MOE_INLINE_LAMBDA {
        return SquareOf(product.sums, strip, first / kSquare) +
               (first % kSquare + i) * kPanelColumns;
      };
      Ints sums[kStrips][kColumns] = {};
      const uint32_t* packed = product.packed;
      const int64_t strip_words = product.strip_words;
      const uint32_t* weights =
          reinterpret_cast<const uint32_t*>(columns.data) + first * kStepWords;
      for (int step = 0; step < steps; ++step) {
        prefetcher.Tick();
#pragma GCC unroll 2
        for (int word = 0; word < kStepWords; ++word, packed += kSquare) {
          JAX_MOE_UNROLL
          for (int i = 0; i < kColumns; ++i) {
            const Words weight = Words{} + weights[i * kStepWords + word];
            JAX_MOE_UNROLL
            for (int strip = 0; strip < kStrips; ++strip) {
              sums[strip][i] = Isa::DotBytes(
                  sums[strip][i], weight,
                  LoadBits<Isa, Words>(packed + strip * strip_words, Plenty{}));
            }
          }
        }
        weights += kPanelColumns * kStepWords;
      }
      const bool add = product.add;
      JAX_MOE_UNROLL
      for (int i = 0; i < kStrips * kColumns; ++i) {
        float* const to = place(i / kColumns, i % kColumns);
        const Words sum = Words(sums[i / kColumns][i % kColumns]);
        StoreBits<Isa>(to,
                       add ? sum + LoadBits<Isa, Words>(to, Plenty{}) : sum);
      }
    }
  }

 private:
  using Isa = typename Format::Isa;
  using Ints = typename Isa::Ints;
  using Words = typename Isa::Words;
};

}  // namespace jax_moe::cpu

#endif  // JAX_MOE_CPU_KERNEL_COLUMN_UNITS_H_
