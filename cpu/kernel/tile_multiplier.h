// The multiplier of multipliers.h with its sums in AMX tiles.

#ifndef JAX_MOE_CPU_KERNEL_TILE_MULTIPLIER_H_
#define JAX_MOE_CPU_KERNEL_TILE_MULTIPLIER_H_

#include <cstdint>

#include "cpu/gemm.h"
#include "cpu/kernel/backlog.h"
#include "cpu/kernel/formats.h"
#include "cpu/kernel/multipliers.h"
#include "cpu/kernel/packing.h"
#include "cpu/kernel/prefetcher.h"
#include "cpu/kernel/stream_gemm.h"
#include "cpu/kernel/vector.h"

namespace jax_moe::cpu {

// `Isa::Tiles` is the instructions or a model of them, with eight tiles 16
// words wide: 0 to 3 hold sums, 4 and 5 left operands, and 6 and 7 right ones,
// which need a word of k in each row. A row or column of sums depends on no
// other, so those past the edge may hold anything.
//
// Two strips are on the left and the halves of the panel on the right.
template <typename IsaType>
class TileMultiplier {
 public:
  using Isa = IsaType;
  using Format = Pairs<Isa>;
  // On CPUs with tiles, DotPairs has half the rate of float32 products.
  using StreamFormat = Widened<Isa, BF16>;
  static constexpr bool kByColumns = false;
  static constexpr int kStripRows = 16;
  static constexpr int kStrips = 2;
  static constexpr int kMaxPanelSteps = 16;  // A 32 KiB panel.
  static constexpr int kMaxTransposedStreamRows = kMaxStreamRows;

  static constexpr int kTicks = 4;
  static constexpr int kDecodeTicks = 0;
  static constexpr int kPrefetchStreams = 4;

  explicit TileMultiplier(const Task& task)
      : strip_rows_(EvenStripRows(task.rows, kStrips, kStripRows)),
        tiles_(strip_rows_) {}

  int strip_rows() const { return strip_rows_; }

  void Multiply(const PanelProduct& product, const PanelSource<Format>& next,
                Prefetcher& prefetcher, Backlog<TileMultiplier>& backlog) {
    const bool tall = product.rows > strip_rows_;
    // Each step of the panel is replaced as soon as the tiles have loaded it.
    const int overlapped = next.columns < kPanelColumns
                               ? 0
                               : Min(next.depth / kStepDepth<Format>,
                                     CeilDiv(product.words, kStepWords));
    if (product.columns > kTileColumns) {
      tall ? Run<true, true>(product, next, overlapped, prefetcher, backlog)
           : Run<false, true>(product, next, overlapped, prefetcher, backlog);
    } else {
      tall ? Run<true, false>(product, next, overlapped, prefetcher, backlog)
           : Run<false, false>(product, next, overlapped, prefetcher, backlog);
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
  __attribute__((noinline)) void Run(const PanelProduct& product,
                                     const PanelSource<Format>& shared_next,
                                     int overlapped,
                                     Prefetcher& shared_prefetcher,
                                     Backlog<TileMultiplier>& backlog) {
    // Copies stay in registers across the tile instructions' memory barriers.
    auto [packed, strip_words, row, rows, panel, columns, words, sums, add,
          resume, suspend, ends_k] = product;
    const PanelSource<Format> next = shared_next;
    Prefetcher prefetcher = shared_prefetcher;

    if (!resume) {
      Begin<0>(sums, add);
      if constexpr (kWide) Begin<1>(sums, add);
      if constexpr (kTall) Begin<2>(sums, add);
      if constexpr (kTall && kWide) Begin<3>(sums, add);
    }
    for (int step = 0; step * kStepWords < words; ++step) {
      const int k = step * kStepDepth<Format>;
      Step<kTall, kWide>(packed, strip_words, panel, prefetcher);
      backlog.Tick();
      if (step < overlapped) next.Decode(k, Plenty{}, Plenty{}, panel);
      packed += kStripRows * kStepWords;
      panel += kStepWords * kPanelColumns;
    }
    backlog.Clear();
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

#endif  // JAX_MOE_CPU_KERNEL_TILE_MULTIPLIER_H_
