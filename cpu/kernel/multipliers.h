// The innermost loops: a few packed rows times one decoded panel. A multiplier
// takes up to kRows rows a call, packed in strips of kStripRows, and ticks the
// prefetcher once a step. It also replaces the panel with `next`, if that has
// any depth. It lives for one task.

#ifndef JAX_MOE_CPU_KERNEL_MULTIPLIERS_H_
#define JAX_MOE_CPU_KERNEL_MULTIPLIERS_H_

#include <cstdint>

#include "cpu/gemm.h"
#include "cpu/kernel/formats.h"
#include "cpu/kernel/packing.h"
#include "cpu/kernel/prefetcher.h"
#include "cpu/kernel/vector.h"

namespace jax_moe::cpu {

struct PanelProduct {
  const uint32_t* packed;  // The first strip, at the panel's first step.
  int strip_words;         // From one strip to the next.
  int rows;
  uint32_t* panel;
  int columns;
  int words;     // Of k.
  float* sums;   // [row][kPanelColumns]
  bool add;      // To `sums`, which are otherwise overwritten.
  bool resume;   // The call before had the same sums, and `suspend`.
  bool suspend;  // The next call has the same sums, and nothing reads them
                 // first.
};

// Sums in vector registers.
template <typename FormatType>
class VectorMultiplier {
 public:
  using Format = FormatType;
  using Isa = typename Format::Isa;
  static constexpr int kRows = Isa::kRegisterRows;
  static constexpr int kStripRows = kRows;
  static constexpr int kMaxPanelSteps = 8;  // A 16 KiB panel.

  static constexpr int kDecodeTicks = 1;  // For each step of a panel.

  void Multiply(const PanelProduct& product, const PanelSource<Format>& next,
                Prefetcher& prefetcher) {
    WithConstant<kRows>(product.rows, [&](auto rows) {
      for (int column = 0; column < product.columns;
           column += 2 * Isa::kLanes) {
        if (product.columns - column > Isa::kLanes) {
          Run<rows.value, 2>(product, column, prefetcher);
        } else {
          Run<rows.value, 1>(product, column, prefetcher);
        }
      }
    });
    if (next.depth > 0) next.DecodeFrom(0, product.panel, prefetcher);
  }

 private:
  using Floats = typename Isa::Floats;
  using Words = typename Isa::Words;

  template <int kUsedRows, int kVectors>
  static void Run(const PanelProduct& product, int column,
                  Prefetcher& prefetcher) {
    // Starting each panel from zero keeps the rounding error of long sums low.
    Floats sums[kUsedRows][kVectors] = {};
    const uint32_t* panel = product.panel + column;
    for (int first = 0; first < product.words; first += kStepWords) {
      if (column == 0) prefetcher.Tick();
      const uint32_t* packed = product.packed + first * kStripRows;
      const uint32_t* const end =
          packed + Min(kStepWords, product.words - first);
      do {
        Words weights[kVectors];
        JAX_MOE_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          weights[v] = LoadBits<Isa, Words>(panel + v * Isa::kLanes, Plenty{});
        }
        JAX_MOE_UNROLL
        for (int row = 0; row < kUsedRows; ++row) {
          const Words value = Words{} + packed[row * kStepWords];
          JAX_MOE_UNROLL
          for (int v = 0; v < kVectors; ++v) {
            sums[row][v] = Format::MulAdd(sums[row][v], value, weights[v]);
          }
        }
        panel += kPanelColumns;
      } while (++packed != end);
    }
    float* const out = product.sums + column;
    const bool add = product.add;
    JAX_MOE_UNROLL
    for (int row = 0; row < kUsedRows; ++row) {
      JAX_MOE_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        float* to = out + row * kPanelColumns + v * Isa::kLanes;
        Store<Isa>(to, add ? Load<Isa>(to) + sums[row][v] : sums[row][v]);
      }
    }
  }
};

// Sums in AMX tiles. `Isa::Tiles` is the instructions or a model of them, with
// eight tiles of 16 rows of 16 words: 0 to 3 hold sums, 4 and 5 two strips of
// rows, 6 and 7 the halves of the panel. A row or column of sums depends on no
// other, so those past the edge may hold anything.
template <typename IsaType>
class TileMultiplier {
 public:
  using Isa = IsaType;
  using Format = Pairs<Isa>;
  static constexpr int kStripRows = 16;
  static constexpr int kRows = 2 * kStripRows;
  static constexpr int kMaxPanelSteps = 16;  // A 32 KiB panel.

  static constexpr int kDecodeTicks = 0;

  void Multiply(const PanelProduct& product, const PanelSource<Format>& next,
                Prefetcher& prefetcher) {
    // The vector units are idle while the tiles work, so each step of the panel
    // is replaced as soon as the tiles have loaded it.
    const int overlapped = next.columns < kPanelColumns
                               ? 0
                               : Min(next.depth / kStepDepth<Format>,
                                     CeilDiv(product.words, kStepWords));
    const bool tall = product.rows > kStripRows;
    if (product.columns > kTileColumns) {
      tall ? Run<true, true>(product, next, overlapped, prefetcher)
           : Run<false, true>(product, next, overlapped, prefetcher);
    } else {
      tall ? Run<true, false>(product, next, overlapped, prefetcher)
           : Run<false, false>(product, next, overlapped, prefetcher);
    }
    if (next.depth > overlapped * kStepDepth<Format>) {
      next.DecodeFrom(overlapped, product.panel, prefetcher);
    }
  }

 private:
  static constexpr int kTileColumns = 16;
  static constexpr int kRowBytes = 4 * kStepWords;
  static constexpr int kPanelRowBytes = 4 * kPanelColumns;

  static_assert(kRowMultiple % kStripRows == 0);

  template <int kTile>
  static JAX_MOE_INLINE float* SumsOf(float* sums) {
    return sums + kTile / 2 * kStripRows * kPanelColumns +
           kTile % 2 * kTileColumns;
  }

  template <int kTile>
  JAX_MOE_INLINE void Begin(float* sums, bool add) {
    add ? tiles_.template Load<kTile>(SumsOf<kTile>(sums), kPanelRowBytes)
        : tiles_.template Zero<kTile>();
  }

  template <int kTile>
  JAX_MOE_INLINE void End(float* sums) {
    tiles_.template Store<kTile>(SumsOf<kTile>(sums), kPanelRowBytes);
  }

  template <bool kTall, bool kWide>
  JAX_MOE_INLINE void Step(const uint32_t* packed, int strip_words,
                           const uint32_t* panel) {
    tiles_.template LoadOnce<4>(packed, kRowBytes);
    tiles_.template Load<6>(panel, kPanelRowBytes);
    tiles_.template Dot<0, 4, 6>();
    if constexpr (kWide) {
      tiles_.template Load<7>(panel + kTileColumns, kPanelRowBytes);
      tiles_.template Dot<1, 4, 7>();
    }
    if constexpr (kTall) {
      tiles_.template LoadOnce<5>(packed + strip_words, kRowBytes);
      tiles_.template Dot<2, 5, 6>();
      if constexpr (kWide) tiles_.template Dot<3, 5, 7>();
    }
  }

  template <bool kTall, bool kWide>
  void Run(const PanelProduct& product, const PanelSource<Format>& shared_next,
           int overlapped, Prefetcher& shared_prefetcher) {
    // Copies stay in registers across the tile instructions' memory barriers.
    auto [packed, strip_words, rows, panel, columns, words, sums, add, resume,
          suspend] = product;
    const PanelSource<Format> next = shared_next;
    Prefetcher prefetcher = shared_prefetcher;
    if (!resume) {
      Begin<0>(sums, add);
      if constexpr (kWide) Begin<1>(sums, add);
      if constexpr (kTall) Begin<2>(sums, add);
      if constexpr (kTall && kWide) Begin<3>(sums, add);
    }
    for (int step = 0; step * kStepWords < words; ++step) {
      Step<kTall, kWide>(packed, strip_words, panel);
      prefetcher.Tick();
      if (step < overlapped) {
        next.Decode(step * kStepDepth<Format>, Plenty{}, Plenty{}, panel);
      }
      packed += kStripRows * kStepWords;
      panel += kStepWords * kPanelColumns;
    }
    if (!suspend) {
      End<0>(sums);
      if constexpr (kWide) End<1>(sums);
      if constexpr (kTall) End<2>(sums);
      if constexpr (kTall && kWide) End<3>(sums);
    }
    shared_prefetcher = prefetcher;
  }

  typename Isa::Tiles tiles_;
};

}  // namespace jax_moe::cpu

#endif  // JAX_MOE_CPU_KERNEL_MULTIPLIERS_H_
