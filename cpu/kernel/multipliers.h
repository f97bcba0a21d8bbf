// The innermost loops: a few packed rows times one decoded panel. A multiplier
// takes up to kRows rows a call, packed in strips of kStripRows, and ticks the
// prefetcher once a step. It lives for one task.

#ifndef JAX_MOE_CPU_KERNEL_MULTIPLIERS_H_
#define JAX_MOE_CPU_KERNEL_MULTIPLIERS_H_

#include <cstdint>

#include "cpu/kernel/formats.h"
#include "cpu/kernel/packing.h"
#include "cpu/kernel/prefetcher.h"
#include "cpu/kernel/vector.h"
#include "cpu/product.h"

namespace jax_moe::cpu {

struct PanelProduct {
  const uint32_t* packed;  // The first strip, at the panel's first step.
  int strip_words;         // From one strip to the next.
  int rows;
  const uint32_t* panel;
  int columns;
  int words;    // Of k.
  float* sums;  // [row][kPanelColumns]
  bool add;     // To `sums`, which are otherwise overwritten.
};

// Sums in vector registers.
template <typename FormatType>
class VectorMultiplier {
 public:
  using Format = FormatType;
  using Isa = typename Format::Isa;
  static constexpr int kRows = Isa::kRegisterRows;
  static constexpr int kStripRows = kRows;
  static constexpr int kPanelSteps = 8;  // A 16 KiB panel.

  void Multiply(const PanelProduct& product, Prefetcher& prefetcher) {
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
  static constexpr int kPanelSteps = 8;

  void Multiply(const PanelProduct& product, Prefetcher& prefetcher) {
    const bool tall = product.rows > kStripRows;
    if (product.columns > kTileColumns) {
      tall ? Run<true, true>(product, prefetcher)
           : Run<false, true>(product, prefetcher);
    } else {
      tall ? Run<true, false>(product, prefetcher)
           : Run<false, false>(product, prefetcher);
    }
  }

 private:
  static constexpr int kTileColumns = 16;
  static constexpr int kRowBytes = 4 * kStepWords;
  static constexpr int kPanelRowBytes = 4 * kPanelColumns;
  static constexpr int kRowHint = 1;
  static constexpr int kRowAhead = 0;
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

  template <int kTile>
  JAX_MOE_INLINE void LoadRows(const uint32_t* packed) {
    if (kRowHint) {
      tiles_.template LoadOnce<kTile>(packed, kRowBytes);
    } else {
      tiles_.template Load<kTile>(packed, kRowBytes);
    }
    if (kRowAhead) {
      JAX_MOE_UNROLL
      for (int i = 0; i < 16; ++i) {
        __builtin_prefetch(packed + kRowAhead * 256 + i * 16, 0, 3);
      }
    }
  }

  template <bool kTall, bool kWide>
  void Run(const PanelProduct& product, Prefetcher& shared_prefetcher) {
    // Copies stay in registers across the tile instructions' memory barriers.
    auto [packed, strip_words, rows, panel, columns, words, sums, add] =
        product;
    Prefetcher prefetcher = shared_prefetcher;
    Begin<0>(sums, add);
    if constexpr (kWide) Begin<1>(sums, add);
    if constexpr (kTall) Begin<2>(sums, add);
    if constexpr (kTall && kWide) Begin<3>(sums, add);
    for (int word = 0; word < words; word += kStepWords) {
      LoadRows<4>(packed);
      tiles_.template Load<6>(panel, kPanelRowBytes);
      tiles_.template Dot<0, 4, 6>();
      if constexpr (kWide) {
        tiles_.template Load<7>(panel + kTileColumns, kPanelRowBytes);
        tiles_.template Dot<1, 4, 7>();
      }
      if constexpr (kTall) {
        LoadRows<5>(packed + strip_words);
        tiles_.template Dot<2, 5, 6>();
        if constexpr (kWide) tiles_.template Dot<3, 5, 7>();
      }
      prefetcher.Tick();
      packed += kStripRows * kStepWords;
      panel += kStepWords * kPanelColumns;
    }
    End<0>(sums);
    if constexpr (kWide) End<1>(sums);
    if constexpr (kTall) End<2>(sums);
    if constexpr (kTall && kWide) End<3>(sums);
    shared_prefetcher = prefetcher;
  }

  typename Isa::Tiles tiles_;
};

}  // namespace jax_moe::cpu

#endif  // JAX_MOE_CPU_KERNEL_MULTIPLIERS_H_
