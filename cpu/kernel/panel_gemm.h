// The GEMM core for all but the fewest rows. From the outside in:
//
//   chunk  a range of k whose packed rows stay in L2
//   block  a rectangle of weights, fetched to L2 during the block before it
//   panel  kPanelColumns columns of a block, decoded into L1
//
// and every row of the task is multiplied by a panel before the next is
// decoded.

#ifndef JAX_MOE_CPU_KERNEL_PANEL_GEMM_H_
#define JAX_MOE_CPU_KERNEL_PANEL_GEMM_H_

#include <cstdint>

#include "cpu/kernel/epilogue.h"
#include "cpu/kernel/multipliers.h"
#include "cpu/kernel/packing.h"
#include "cpu/kernel/prefetcher.h"
#include "cpu/kernel/vector.h"
#include "cpu/product.h"
#include "cpu/workspace.h"

namespace jax_moe::cpu {

template <typename Multiplier>
class PanelGemm {
 public:
  PanelGemm(const Task& task, Workspace& workspace)
      : task_(task),
        weights_(task.product->weights),
        workspace_(workspace),
        matrices_(weights_.matrices()),
        matrix_sums_(RoundUp(task.rows, kRowMultiple) * kPanelColumns) {
    // The panel's depth decides how sums round, so it depends on the product
    // and not on how that was cut into tasks.
    const bool shallow = !weights_.transposed && task.product->m <= kFewRows;
    panel_depth_ = (shallow ? kShallowSteps : Multiplier::kPanelSteps) * kStep;
    const int panel_words = RoundUp(task.rows, Multiplier::kStripRows) *
                            (panel_depth_ / Format::kDepth);
    const int panels = CeilDiv(task.depth, panel_depth_);
    const int chunks = CeilDiv(panels, Max(kChunkWords / panel_words, 1));
    chunk_depth_ = CeilDiv(panels, chunks) * panel_depth_;

    // A block is long in the direction in which the weights are contiguous.
    const int elements =
        (weights_.transposed ? kTransposedBlockBytes : kBlockBytes) /
        sizeof(Element) / matrices_;
    block_depth_ =
        weights_.transposed
            ? Min(chunk_depth_, RoundUp(elements / kPanelColumns, panel_depth_))
            : panel_depth_;
    const int widest = Max(elements / Min(block_depth_, task.depth),
                           weights_.transposed ? 1 : kMinBlockColumns);
    block_columns_ = RoundUp(
        CeilDiv(task.columns, CeilDiv(task.columns, widest)), kPanelColumns);
  }

  void Run() {
    Block block = BlockAt(0, 0);
    if (kWarm) {
      Prefetcher first(workspace_);
      ListWeights(block, first);
      first.Pace(1);
      first.Tick();
    }
    while (block.depth > 0) {
      if (block.column == 0 && block.k % chunk_depth_ == 0) {
        PackRows<Format, Multiplier::kStripRows>(task_, task_.first_k + block.k,
                                                 ChunkDepth(block.k),
                                                 workspace_.rows);
      }
      const Block next = After(block);
      Prefetcher prefetcher(workspace_);
      if (kPrefetchRows) ListNextRows(block, prefetcher);
      if (kPrefetchOut) ListOut(block, prefetcher);
      ListWeights(next, prefetcher);
      prefetcher.Pace(CeilDiv(block.columns, kPanelColumns) * matrices_ *
                      CeilDiv(block.depth, kStep) *
                      (1 + CeilDiv(task_.rows, Multiplier::kRows)));
      MultiplyBlock(block, prefetcher);
      block = next;
    }
  }

 private:
  using Format = typename Multiplier::Format;
  using Isa = typename Format::Isa;
  using Element = typename Format::Element;

  static constexpr int kStep = kStepDepth<Format>;
  static constexpr int kChunkWords = 131072;
  static constexpr int kBlockBytes = 131072;
  static constexpr int kTransposedBlockBytes = 65536;
  static constexpr int kMinBlockColumns = 128;
  static constexpr int kFewRows = 32;
  static constexpr int kShallowSteps = 4;
  static constexpr int kWarm = 1;
  static constexpr int kPrefetchRows = 1;
  static constexpr int kPrefetchOut = 1;

  // Relative to the task. Past the last block, `depth` is not positive.
  struct Block {
    int column;
    int columns;
    int k;
    int depth;
  };

  int ChunkStart(int k) const { return k - k % chunk_depth_; }

  // What is left of the chunk that holds `k`.
  int ChunkDepth(int k) const {
    return Min(chunk_depth_ - k % chunk_depth_, task_.depth - k);
  }

  Block BlockAt(int column, int k) const {
    return {column, Min(block_columns_, task_.columns - column), k,
            Min(block_depth_, ChunkDepth(k))};
  }

  // Down the chunk, then across the columns, then on to the next chunk.
  Block After(const Block& block) const {
    const int k = block.k + block.depth, column = block.column + block.columns;
    if (block.depth < ChunkDepth(block.k)) return BlockAt(block.column, k);
    if (column < task_.columns) return BlockAt(column, ChunkStart(block.k));
    return BlockAt(0, k);
  }

  const Element* WeightsAt(int matrix, int k, int column) const {
    return static_cast<const Element*>(weights_.data[matrix]) +
           weights_.Offset(task_.first_k + k, task_.first_column + column);
  }

  void ListWeights(const Block& block, Prefetcher& prefetcher) const {
    if (block.depth <= 0) return;
    int rows = weights_.transposed ? block.columns : block.depth;
    int length = weights_.transposed ? block.depth : block.columns;
    int64_t stride = weights_.stride;
    if (length == stride && length * sizeof(Element) < 256) {
      length *= rows;
      rows = 1;
    }
    for (int matrix = 0; matrix < matrices_; ++matrix) {
      const Element* first = WeightsAt(matrix, block.k, block.column);
      prefetcher.Add(rows, length * sizeof(Element),
                     [=](int row) { return first + row * stride; });
    }
  }

  // Each block of a chunk fetches its share of the next chunk's rows.
  void ListNextRows(const Block& block, Prefetcher& prefetcher) const {
    const int start = ChunkStart(block.k), depth = ChunkDepth(start);
    const int k = start + depth;
    if (k == task_.depth) return;
    const int64_t area = int64_t{depth} * task_.columns;
    const int64_t done = int64_t{depth} * block.column +
                         int64_t{block.k - start} * block.columns;
    const int first = task_.rows * done / area;
    const int last =
        task_.rows * (done + int64_t{block.depth} * block.columns) / area;
    prefetcher.Add(last - first, ChunkDepth(k) * sizeof(Element), [&](int row) {
      return task_.product->rows.At(task_.first_row + first + row,
                                    task_.first_k + k);
    });
  }

  void ListOut(const Block& block, Prefetcher& prefetcher) const {
    const Block next = After(block);
    const Epilogue& epilogue = task_.product->epilogue;
    if (next.depth <= 0 || next.k + next.depth < task_.depth || task_.partial ||
        epilogue.bypass_cache)
      return;
    const int unit = 128;
    const int first = RoundUp(next.column, unit),
              last =
                  Min(RoundUp(next.column + next.columns, unit), task_.columns);
    if (first >= last) return;
    prefetcher.Add(task_.rows, (last - first) * SizeOf(epilogue.out.dtype),
                   [&](int row) {
                     return static_cast<const void*>(epilogue.out.At(
                         task_.first_row + row, task_.first_column + first));
                   });
  }

  // Sums share memory as soon as they are finished, to stay in the cache.
  float* SumsOf(const Block& block, int column) const {
    const int place = block_depth_ >= task_.depth   ? 0
                      : chunk_depth_ >= task_.depth ? column - block.column
                                                    : column;
    return workspace_.sums + place / kPanelColumns * matrices_ * matrix_sums_;
  }

  void MultiplyBlock(const Block& block, Prefetcher& prefetcher) {
    for (int column = block.column; column < block.column + block.columns;
         column += kPanelColumns) {
      for (int matrix = 0; matrix < matrices_; ++matrix) {
        for (int k = block.k; k < block.k + block.depth; k += panel_depth_) {
          MultiplyPanel(matrix, k, column, SumsOf(block, column), prefetcher);
        }
      }
    }
  }

  void MultiplyPanel(int matrix, int k, int column, float* sums,
                     Prefetcher& prefetcher) {
    const int columns = Min(kPanelColumns, task_.columns - column);
    const int depth = Min(panel_depth_, task_.depth - k);
    (weights_.transposed
         ? DecodePanel<Format, true>
         : DecodePanel<Format, false>)(WeightsAt(matrix, k, column),
                                       weights_.stride, columns, depth,
                                       workspace_.panel, prefetcher);

    constexpr int kStripStep = Multiplier::kStripRows * kStepWords;
    const int start = ChunkStart(k);
    const int strip_words = CeilDiv(ChunkDepth(start), kStep) * kStripStep;
    const uint32_t* packed = workspace_.rows + (k - start) / kStep * kStripStep;
    const bool last = k + depth == task_.depth && matrix == matrices_ - 1;
    const bool fleeting = last && k == 0 && matrices_ == 1;
    for (int row = 0; row < task_.rows; row += Multiplier::kRows) {
      const int rows = Min(Multiplier::kRows, task_.rows - row);
      float* row_sums = sums + (fleeting ? 0 : row * kPanelColumns);
      multiplier_.Multiply(
          {.packed = packed + row / Multiplier::kStripRows * strip_words,
           .strip_words = strip_words,
           .rows = rows,
           .panel = workspace_.panel,
           .columns = columns,
           .words = CeilDiv(depth, Format::kDepth),
           .sums = row_sums + matrix * matrix_sums_,
           .add = k > 0},
          prefetcher);
      if (last) Emit<Isa>(task_, {row, rows, column, row_sums, matrix_sums_});
    }
  }

  const Task& task_;
  const Weights& weights_;
  Workspace& workspace_;
  const int matrices_;
  const int matrix_sums_;  // Floats in the sums of one panel of one matrix.
  int panel_depth_;
  int chunk_depth_;
  int block_depth_;
  int block_columns_;
  Multiplier multiplier_;
};

}  // namespace jax_moe::cpu

#endif  // JAX_MOE_CPU_KERNEL_PANEL_GEMM_H_
