// The GEMM core for all but the fewest rows. It walks a task's blocks, and
// while it multiplies one it fetches the next, even from the next task.

#ifndef JAX_MOE_CPU_KERNEL_PANEL_GEMM_H_
#define JAX_MOE_CPU_KERNEL_PANEL_GEMM_H_

#include <cstdint>

#include "cpu/gemm.h"
#include "cpu/kernel/blocking.h"
#include "cpu/kernel/epilogue.h"
#include "cpu/kernel/multipliers.h"
#include "cpu/kernel/packing.h"
#include "cpu/kernel/prefetcher.h"
#include "cpu/kernel/quantized_panel.h"
#include "cpu/kernel/vector.h"
#include "cpu/workspace.h"

namespace jax_moe::cpu {

template <typename Multiplier>
class PanelGemm {
 public:
  PanelGemm(const Task& task, Workspace& workspace)
      : task_(task),
        weights_(task.gemm->weights),
        workspace_(workspace),
        blocking_(task),
        matrices_(weights_.matrices()),
        multiplier_(task.rows),
        call_rows_(Multiplier::kStrips * multiplier_.strip_rows()),
        matrix_sums_(RoundUp(task.rows, kRowMultiple) * kPanelColumns) {}

  void Run(TaskQueue& queue) {
    if constexpr (!kInPlace) {
      Prefetcher opening(workspace_, Multiplier::kPrefetchStreams);
      if (!task_.previewed) blocking_.ListWeights(blocking_.First(), opening);
      opening.Pace(1);
      const Block first = blocking_.PanelAt(0, 0, 0);
      blocking_.SourceOf(first).DecodeFrom(0, workspace_.panel, opening);
      DecodeIfQuantized(first, opening);
    }

    for (Block block = blocking_.First(), next; block.depth > 0; block = next) {
      if (block.matrix == 0 && block.column == 0 &&
          block.k == blocking_.ChunkStart(block.k)) {
        PackRows<Format, Multiplier::kStripRows, kInPlace>(
            task_, multiplier_.strip_rows(), task_.first_k + block.k,
            blocking_.ChunkDepth(block.k), workspace_.rows);
      }
      next = blocking_.After(block);
      Prefetcher prefetcher(workspace_, Multiplier::kPrefetchStreams);
      if (next.depth > 0) {
        blocking_.ListNextRows(block, prefetcher);
        blocking_.ListWeights(next, prefetcher);
      } else if (const Task* coming = queue.Preview()) {
        const Blocking<Multiplier> blocking(*coming);
        blocking.ListRows(0, 0, coming->rows, prefetcher);
        blocking.ListWeights(blocking.First(), prefetcher);
      }
      prefetcher.Pace(CeilDiv(block.columns, kPanelColumns) *
                      CeilDiv(block.depth, kStep) *
                      ((weights_.quantized() ? Quantized::kTicks
                                             : Multiplier::kDecodeTicks) +
                       Multiplier::kTicks * CeilDiv(task_.rows, call_rows_)));
      MultiplyBlock(block, next, prefetcher);
    }
  }

 private:
  using Format = typename Multiplier::Format;
  using Isa = typename Format::Isa;
  static constexpr bool kInPlace = Multiplier::kInPlace;
  static constexpr int kStep = kStepDepth<Format>;

  using Quantized = QuantizedPanel<Isa, Format::kDepth>;

  JAX_MOE_INLINE void DecodeIfQuantized(Block panel, Prefetcher& prefetcher) {
    if (kInPlace || !weights_.quantized() || panel.depth <= 0) return;
    panel.column += task_.first_column;
    Quantized::Decode(*task_.gemm, panel, workspace_.panel, prefetcher);
  }

  // Finished sums give their place to the next, which keeps it in the cache.
  float* SumsOf(const Block& block, int column) const {
    const int place = blocking_.has_deep_blocks() && matrices_ == 1 ? 0
                      : blocking_.has_one_chunk() ? column - block.column
                                                  : column;
    return workspace_.sums + place / kPanelColumns * matrices_ * matrix_sums_;
  }

  void MultiplyBlock(const Block& block, const Block& next_block,
                     Prefetcher& prefetcher) {
    const int last_column = block.column + block.columns;
    const int last_k = block.k + block.depth;
    const int start = blocking_.ChunkStart(block.k);
    constexpr int kStripStep = Multiplier::kStripRows * kStepWords;
    const int strip_words =
        CeilDiv(blocking_.ChunkDepth(start), kStep) * kStripStep;
    const bool one_call = task_.rows <= call_rows_;
    for (int column = block.column; column < last_column;
         column += kPanelColumns) {
      for (int k = block.k, depth; k < last_k; k += depth) {
        depth =
            kInPlace ? block.depth : Min(blocking_.panel_depth(), last_k - k);
        const bool deeper = k + depth < last_k;
        const Block next =
            deeper ? blocking_.PanelAt(block.matrix, k + depth, column)
            : column + kPanelColumns < last_column
                ? blocking_.PanelAt(block.matrix, block.k,
                                    column + kPanelColumns)
            : next_block.depth > 0
                ? blocking_.PanelAt(next_block.matrix, next_block.k,
                                    next_block.column)
                : Block{};

        MultiplyPanel(
            {.packed = workspace_.rows + (k - start) / kStep * kStripStep,
             .strip_words = strip_words,
             .rows = task_.rows,
             .panel = workspace_.panel,
             .weights = blocking_.WeightsAt(block.matrix, k, column),
             .weight_stride = weights_.stride,
             .columns = Min(kPanelColumns, last_column - column),
             .words = CeilDiv(depth, Format::kDepth),
             .sums = SumsOf(block, column),
             .add = k > 0,
             .resume = one_call && k > block.k,
             .suspend = one_call && deeper,
             .ends_k = k + depth == task_.depth},
            block.matrix, column, blocking_.SourceOf(next), prefetcher);
        DecodeIfQuantized(next, prefetcher);
      }
    }
  }

  // Multiplies every row by the decoded panel, and replaces that with `next`.
  JAX_MOE_INLINE void MultiplyPanel(const PanelProduct& all, int matrix,
                                    int column, const PanelSource<Format>& next,
                                    Prefetcher& prefetcher) {
    static constexpr PanelSource<Format> kKeep = {};
    const bool finishes = all.ends_k && matrix == matrices_ - 1;
    // Sums that are finished in one call can all use the same place.
    const bool fleeting = finishes && !all.add && matrices_ == 1;
    PanelProduct product = all;
    for (int row = 0; row < all.rows; row += call_rows_) {
      float* sums = all.sums + (fleeting ? 0 : row) * kPanelColumns;

      product.rows = Min(call_rows_, all.rows - row);
      product.sums = sums + matrix * matrix_sums_;
      multiplier_.Multiply(
          product, row + product.rows < all.rows ? kKeep : next, prefetcher);
      product.packed += Multiplier::kStrips * all.strip_words;
      if (finishes)
        Emit<Isa>(task_, {row, product.rows, column, sums, matrix_sums_});
    }
  }

  const Task& task_;
  const Weights& weights_;
  Workspace& workspace_;
  const Blocking<Multiplier> blocking_;
  const int matrices_;
  Multiplier multiplier_;
  const int call_rows_;
  const int matrix_sums_;  // Floats in the sums of one panel of one matrix.
};

}  // namespace jax_moe::cpu

#endif  // JAX_MOE_CPU_KERNEL_PANEL_GEMM_H_
