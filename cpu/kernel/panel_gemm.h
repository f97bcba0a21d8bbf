// The GEMM core for all but the fewest rows. It walks a task's blocks, and
// while it multiplies one it fetches the next, even from the next task.

#ifndef JAX_MOE_CPU_KERNEL_PANEL_GEMM_H_
#define JAX_MOE_CPU_KERNEL_PANEL_GEMM_H_

#include <cstdint>

#include "cpu/gemm.h"
#include "cpu/kernel/backlog.h"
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
        multiplier_(task),
        backlog_(task, multiplier_),
        call_rows_(Multiplier::kStrips * multiplier_.strip_rows()),
        matrix_sums_(RoundUp(task.rows, kRowMultiple) * kPanelColumns) {}

  void Run(TaskQueue& queue) {
    if constexpr (!kByColumns) {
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
        Pack(block.k, blocking_.ChunkDepth(block.k));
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
      prefetcher.Pace(
          CeilDiv(block.columns, kPanelColumns) * CeilDiv(block.depth, kStep) *
          ((!kByColumns && weights_.quantized() ? Quantized::kTicks
                                                : Multiplier::kDecodeTicks) +
           Multiplier::kTicks * CeilDiv(task_.rows, call_rows_)));
      MultiplyBlock(block, next, prefetcher);
    }
    backlog_.Clear();
  }

 private:
  using Format = typename Multiplier::Format;
  using Isa = typename Format::Isa;
  static constexpr bool kByColumns = Multiplier::kByColumns;
  static constexpr int kStep = kStepDepth<Format>;
  static constexpr int kStripStep = Multiplier::kStripRows * kStepWords;

  using Quantized = QuantizedPanel<Isa, Format::kDepth>;

  void Pack(int k, int depth) {
    int steps = CeilDiv(depth, kStep);
    if constexpr (kByColumns) {
      steps = Multiplier::Steps(depth);
      multiplier_.Pack(k, depth, workspace_.rows);
    } else {
      PackRows<Format, Multiplier::kStripRows>(task_, multiplier_.strip_rows(),
                                               task_.first_k + k, depth,
                                               workspace_.rows);
    }
    strip_words_ = steps * kStripStep;
  }

  // A decoded panel must fit L1.
  int PanelDepth(const Block& block) const {
    if constexpr (kByColumns) {
      if (Multiplier::kInPlace) return block.depth;
    }
    return blocking_.panel_depth();
  }

  JAX_MOE_INLINE void DecodeIfQuantized(Block panel, Prefetcher& prefetcher) {
    if (!weights_.quantized() || panel.depth <= 0) return;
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
    const bool one_call = task_.rows <= call_rows_;
    for (int column = block.column; column < last_column;
         column += kPanelColumns) {
      const int columns = Min(kPanelColumns, last_column - column);
      if constexpr (kByColumns) {
        multiplier_.Open({block.matrix, column, columns, block.k, block.depth});
      }
      for (int k = block.k, depth; k < last_k; k += depth) {
        depth = Min(PanelDepth(block), last_k - k);
        const bool deeper = k + depth < last_k;
        const PanelProduct product = {
            .packed = workspace_.rows + (k - start) / kStep * kStripStep,
            .strip_words = strip_words_,
            .row = 0,
            .rows = task_.rows,
            .panel = workspace_.panel,
            .columns = columns,
            .words = CeilDiv(depth, Format::kDepth),
            .sums = SumsOf(block, column),
            .add = k > 0,
            .resume = one_call && k > block.k,
            .suspend = one_call && deeper,
            .ends_k = k + depth == task_.depth};
        if constexpr (kByColumns) {
          multiplier_.Decode({block.matrix, column, columns, k, depth},
                             workspace_.panel, prefetcher);
          MultiplyPanel(product, block.matrix, column, {}, prefetcher);
        } else {
          const Block next =
              deeper ? blocking_.PanelAt(block.matrix, k + depth, column)
              : column + kPanelColumns < last_column
                  ? blocking_.PanelAt(block.matrix, block.k,
                                      column + kPanelColumns)
              : next_block.depth > 0
                  ? blocking_.PanelAt(next_block.matrix, next_block.k,
                                      next_block.column)
                  : Block{};
          MultiplyPanel(product, block.matrix, column, blocking_.SourceOf(next),
                        prefetcher);
          DecodeIfQuantized(next, prefetcher);
        }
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
      product.row = row;
      product.rows = Min(call_rows_, all.rows - row);
      product.sums = sums + matrix * matrix_sums_;
      multiplier_.Multiply(product,
                           row + product.rows < all.rows ? kKeep : next,
                           prefetcher, backlog_);
      product.packed += Multiplier::kStrips * all.strip_words;
      if (!all.ends_k) continue;
      backlog_.Set(
          kByColumns ? 2 * CeilDiv(product.rows, Multiplier::kStripRows) : 0,
          {row, finishes ? product.rows : 0, column, sums, matrix_sums_});
    }
  }

  const Task& task_;
  const Weights& weights_;
  Workspace& workspace_;
  const Blocking<Multiplier> blocking_;
  const int matrices_;
  Multiplier multiplier_;
  Backlog<Multiplier> backlog_;
  const int call_rows_;
  const int matrix_sums_;  // Floats in the sums of one panel of one matrix.
  int strip_words_ = 0;    // In the present chunk.
};

}  // namespace jax_moe::cpu

#endif  // JAX_MOE_CPU_KERNEL_PANEL_GEMM_H_
