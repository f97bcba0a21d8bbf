// The innermost loops: a few packed rows times one decoded panel. A multiplier
// lives for one task, whose rows are packed in strips with room for kStripRows
// and filled to strip_rows(). A call takes up to kStrips of them, and replaces
// the panel with `next` if that has any depth. For each step of k it ticks the
// prefetcher kTicks times, and kDecodeTicks more for `next`. One that is
// kByColumns packs the rows and decodes its panels itself, and ignores `next`.
// A call clears the backlog before it stores any sums.

#ifndef JAX_MOE_CPU_KERNEL_MULTIPLIERS_H_
#define JAX_MOE_CPU_KERNEL_MULTIPLIERS_H_

#include <cstdint>

#include "cpu/gemm.h"
#include "cpu/kernel/backlog.h"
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
  int row;                 // The first, in the task.
  int rows;
  uint32_t* panel;
  int columns;
  int words;     // Of k.
  float* sums;   // [row][kPanelColumns]
  bool add;      // To `sums`, which are otherwise overwritten.
  bool resume;   // The call before had the same sums, and `suspend`.
  bool suspend;  // The next call has the same sums, and nothing reads them
                 // first.
  bool ends_k;
};

// Sums in vector registers.
template <typename FormatType>
class VectorMultiplier {
 public:
  using Format = FormatType;
  using StreamFormat = Format;
  using Isa = typename Format::Isa;
  static constexpr bool kByColumns = false;
  static constexpr int kStrips = 1;
  static constexpr int kStripRows = Isa::kRegisterRows;
  static constexpr int kMaxPanelSteps = 8;  // A 16 KiB panel.
  // Up to here, streams cost less than transposing the weights into a panel.
  static constexpr int kMaxTransposedStreamRows = Isa::kRegisterRows;

  static constexpr int kTicks = 1;
  static constexpr int kDecodeTicks = 1;
  static constexpr int kPrefetchStreams = 2;  // More are slower on Zen 5.

  explicit VectorMultiplier(const Task& task)
      : strip_rows_(EvenStripRows(task.rows, kStrips, kStripRows)) {}

  int strip_rows() const { return strip_rows_; }

  void Multiply(const PanelProduct& product, const PanelSource<Format>& next,
                Prefetcher& prefetcher, Backlog<VectorMultiplier>& backlog) {
    backlog.Clear();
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

}  // namespace jax_moe::cpu

#endif  // JAX_MOE_CPU_KERNEL_MULTIPLIERS_H_
