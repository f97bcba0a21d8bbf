// The innermost loops: a few packed rows times one decoded panel. A multiplier
// lives for one task, whose rows are packed in strips with room for kStripRows
// and filled to strip_rows(). A call takes up to kStrips of them, and replaces
// the panel with `next` if that has any depth. For each step of k it ticks the
// prefetcher kTicks times, and kDecodeTicks more for `next`.

#ifndef JAX_MOE_CPU_KERNEL_MULTIPLIERS_H_
#define JAX_MOE_CPU_KERNEL_MULTIPLIERS_H_

#include <cstdint>

#include "cpu/gemm.h"
#include "cpu/kernel/formats.h"
#include "cpu/kernel/packing.h"
#include "cpu/kernel/prefetcher.h"
#include "cpu/kernel/vector.h"

namespace jax_moe::cpu {

// The fewest rows a strip for which `strips` strips a call, of at most
// `most_rows` each, need no more calls.
JAX_MOE_INLINE int EvenStripRows(int rows, int strips, int most_rows) {
  if (rows <= most_rows) return rows;
  return CeilDiv(rows, CeilDiv(rows, strips * most_rows) * strips);
}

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
  static constexpr int kStrips = 1;
  static constexpr int kStripRows = Isa::kRegisterRows;
  static constexpr int kMaxPanelSteps = 8;  // A 16 KiB panel.

  static constexpr int kTicks = 1;
  static constexpr int kDecodeTicks = 1;

  explicit VectorMultiplier(int rows)
      : strip_rows_(EvenStripRows(rows, kStrips, kStripRows)) {}

  int strip_rows() const { return strip_rows_; }

  void Multiply(const PanelProduct& product, const PanelSource<Format>& next,
                Prefetcher& prefetcher) {
    WithConstant<kStripRows>(product.rows, [&](auto rows) {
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

  const int strip_rows_;
};

// Sums in AMX tiles. `Isa::Tiles` is the instructions or a model of them, with
// eight tiles 16 words wide: 0 to 3 hold sums and 4 and 5 two strips, each with
// a strip's rows; 6 and 7 hold the halves of one step of the panel. A row or
// column of sums depends on no other, so those past the edge may hold anything.
template <typename IsaType>
class TileMultiplier {
 public:
  using Isa = IsaType;
  using Format = Pairs<Isa>;
  static constexpr int kStripRows = 16;
  static constexpr int kStrips = 2;
  static constexpr int kMaxPanelSteps = 16;  // A 32 KiB panel.

  static constexpr int kTicks = 4;
  static constexpr int kDecodeTicks = 0;

  explicit TileMultiplier(int rows)
      : strip_rows_(EvenStripRows(rows, kStrips, kStripRows)),
        tiles_(strip_rows_) {}

  int strip_rows() const { return strip_rows_; }

  void Multiply(const PanelProduct& product, const PanelSource<Format>& next,
                Prefetcher& prefetcher) {
    // The vector units are idle while the tiles work, so each step of the panel
    // is replaced as soon as the tiles have loaded it.
    const int overlapped = next.columns < kPanelColumns
                               ? 0
                               : Min(next.depth / kStepDepth<Format>,
                                     CeilDiv(product.words, kStepWords));
    const bool tall = product.rows > strip_rows_;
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

  static_assert(kRowMultiple == kStrips * kStripRows);

  template <int kTile>
  JAX_MOE_INLINE float* SumsOf(float* sums) const {
    return sums + kTile / 2 * strip_rows_ * kPanelColumns +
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

  // Prefetches and tile loads need the same buffers, so a burst of the former
  // would stall the latter.
  template <bool kTall, bool kWide>
  JAX_MOE_INLINE void Step(const uint32_t* packed, int strip_words,
                           const uint32_t* panel, Prefetcher& prefetcher) {
    tiles_.template LoadOnce<4>(packed, kRowBytes);
    prefetcher.Tick();
    tiles_.template Load<6>(panel, kPanelRowBytes);
    tiles_.template Dot<0, 4, 6>();
    prefetcher.Tick();
    if constexpr (kWide) {
      tiles_.template Load<7>(panel + kTileColumns, kPanelRowBytes);
      tiles_.template Dot<1, 4, 7>();
    }
    prefetcher.Tick();
    if constexpr (kTall) {
      tiles_.template LoadOnce<5>(packed + strip_words, kRowBytes);
      tiles_.template Dot<2, 5, 6>();
      if constexpr (kWide) tiles_.template Dot<3, 5, 7>();
    }
    prefetcher.Tick();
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
      Step<kTall, kWide>(packed, strip_words, panel, prefetcher);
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

  const int strip_rows_;
  typename Isa::Tiles tiles_;
};

}  // namespace jax_moe::cpu

#endif  // JAX_MOE_CPU_KERNEL_MULTIPLIERS_H_
