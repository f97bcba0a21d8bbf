// How one task is cut up to fit the caches. From the outside in:
//
//   chunk  a range of k whose packed rows stay in L2
//   block  a rectangle of one matrix, fetched to L2 during the block before it
//   panel  kPanelColumns columns of a block, decoded unless tiles read it
//          in place, and multiplied by every row of the task

#ifndef JAX_MOE_CPU_KERNEL_BLOCKING_H_
#define JAX_MOE_CPU_KERNEL_BLOCKING_H_

#include <cstdint>

#include "cpu/gemm.h"
#include "cpu/kernel/packing.h"
#include "cpu/kernel/prefetcher.h"
#include "cpu/kernel/vector.h"
#include "cpu/workspace.h"

namespace jax_moe::cpu {

// Relative to its task. Past the last block, `depth` is not positive.
struct Block {
  int matrix;
  int column;
  int columns;
  int k;
  int depth;
};

// Of a block of [n, k] weights, whose panel then fits Workspace::panel.
inline constexpr int kMaxBlockDepth = 4096;

template <typename Multiplier>
class Blocking {
 public:
  using Format = typename Multiplier::Format;
  using Isa = typename Format::Isa;
  using Element = typename Format::Element;
  static constexpr int kStep = kStepDepth<Format>;

  explicit Blocking(const Task& task)
      : task_(task), weights_(task.gemm->weights) {
    // The panel's depth decides how sums round, so it depends on the product
    // and not on how that was cut into tasks.
    int steps = weights_.quantized()  ? kQuantizedMinSteps
                : weights_.transposed ? kTransposedMinSteps
                                      : kMinSteps;
    while (steps < Multiplier::kMaxPanelSteps &&
           steps * kRowsPerStep < task.gemm->m) {
      steps *= 2;
    }
    panel_depth_ = steps * kStep;
    const int panel_words =
        RoundUp(task.rows, Multiplier::kStrips * Multiplier::kStripRows) *
        steps * kStepWords;
    const int panels = CeilDiv(task.depth, panel_depth_);
    const bool at_once = int64_t{panels} * panel_words <= kChunkWords;
    const int chunks =
        at_once ? 1 : CeilDiv(panels, Max(kPartChunkWords / panel_words, 1));
    chunk_depth_ = CeilDiv(panels, chunks) * panel_depth_;

    // A block is long in the direction in which the weights are contiguous.
    const int elements =
        (weights_.transposed || task.rows > kManyRows ? kSmallBlockBytes
                                                      : kBlockBytes) /
        sizeof(Element);
    const int narrowest = weights_.transposed
                              ? kPanelColumns
                              : RoundUp(task.columns, kPanelColumns);
    block_depth_ =
        Min(chunk_depth_,
            Max(elements / narrowest / panel_depth_, 1) * panel_depth_);
    const int panel_elements =
        RoundUp(Min(block_depth_, task.depth), kStep) * kPanelColumns;
    const int wide = CeilDiv(task.columns, kPanelColumns);
    const int blocks = CeilDiv(wide, Max(elements / panel_elements, 1));
    block_columns_ = CeilDiv(wide, blocks) * kPanelColumns;
  }

  int panel_depth() const { return panel_depth_; }
  bool has_one_chunk() const { return chunk_depth_ >= task_.depth; }
  bool has_deep_blocks() const { return block_depth_ >= task_.depth; }

  int ChunkStart(int k) const { return k - k % chunk_depth_; }

  // What is left of the chunk that holds `k`.
  int ChunkDepth(int k) const {
    return Min(chunk_depth_ - k % chunk_depth_, task_.depth - k);
  }

  Block First() const { return BlockAt(0, 0, 0); }

  // To the next matrix, down the chunk, across the columns, to the next chunk.
  Block After(const Block& block) const {
    const auto [matrix, column, columns, k, depth] = block;
    if (matrix + 1 < weights_.matrices()) return BlockAt(matrix + 1, column, k);
    if (depth < ChunkDepth(k)) return BlockAt(0, column, k + depth);
    if (column + columns < task_.columns) {
      return BlockAt(0, column + columns, ChunkStart(k));
    }
    return BlockAt(0, 0, k + depth);
  }

  Block PanelAt(int matrix, int k, int column) const {
    return {matrix, column, Min(kPanelColumns, task_.columns - column), k,
            Min(panel_depth_, task_.depth - k)};
  }

  // Empty for no panel, and for one that QuantizedPanel decodes.
  PanelSource<Format> SourceOf(const Block& panel) const {
    if (panel.depth <= 0 || weights_.quantized()) return {};
    return {WeightsAt(panel.matrix, panel.k, panel.column), weights_.stride,
            weights_.transposed, panel.columns, panel.depth};
  }

  const Element* WeightsAt(int matrix, int k, int column) const {
    return static_cast<const Element*>(
        weights_.At(matrix, task_.gemm->rows.dtype, task_.first_k + k,
                    task_.first_column + column));
  }

  void ListWeights(const Block& block, Prefetcher& prefetcher) const {
    if (weights_.quantized()) return ListQuantized(block, prefetcher);
    int rows = weights_.transposed ? block.columns : block.depth;
    int length = weights_.transposed ? block.depth : block.columns;
    const int64_t stride = weights_.stride;
    // Short rows with nothing between them are fetched as one.
    if (length == stride && length * sizeof(Element) < Prefetcher::kRunBytes) {
      length *= rows;
      rows = 1;
    }
    ListRuns<Isa>(prefetcher, WeightsAt(block.matrix, block.k, block.column),
                  rows, stride * sizeof(Element), length * sizeof(Element));
  }

  // Lists rows [first, last) of the chunk that starts at `k`.
  void ListRows(int k, int first, int last, Prefetcher& prefetcher) const {
    const Rows<const void>& rows = task_.gemm->rows;
    const int64_t row = task_.first_row + first, size = SizeOf(rows.dtype);
    const int64_t start =
        (rows.index ? 0 : row * rows.stride) + task_.first_k + k;
    ListRuns<Isa>(prefetcher, Advance(rows.data, rows.dtype, start),
                  last - first, rows.stride * size, ChunkDepth(k) * size,
                  rows.index ? rows.index + row : nullptr);
  }

  // Each block of a chunk lists its share of the next chunk's rows.
  void ListNextRows(const Block& block, Prefetcher& prefetcher) const {
    const int start = ChunkStart(block.k);
    const int64_t depth = ChunkDepth(start), matrices = weights_.matrices();
    if (start + depth == task_.depth) return;
    const int64_t area = depth * task_.columns * matrices;
    const int64_t from =
        depth * block.column * matrices +
        ((block.k - start) * matrices + block.matrix * block.depth) *
            block.columns;
    const int64_t to = from + int64_t{block.depth} * block.columns;
    ListRows(start + depth, task_.rows * from / area, task_.rows * to / area,
             prefetcher);
  }

 private:
  // A chunk, two blocks and the sums share a 2 MiB L2. A chunk that is only
  // part of k shares it with all of the task's sums and the next chunk's rows.
  static constexpr int kChunkWords = kMaxPackedBytes / 4;
  static constexpr int kPartChunkWords = 1 << 17;
  static constexpr int kBlockBytes = 256 << 10;
  static constexpr int kSmallBlockBytes = 128 << 10;
  static_assert(kSmallBlockBytes <= kMaxBlockDepth * kPanelColumns &&
                kSmallBlockBytes <= sizeof Workspace::panel);
  static_assert(kChunkWords <= Workspace::kRowWords);

  // A deep panel loads and stores each sum less often; a shallow one leaves the
  // blocks of [k, n] weights wide. The more rows, the more the former counts.
  static constexpr int kManyRows = 128;
  static constexpr int kMinSteps = 2;
  static constexpr int kTransposedMinSteps = 4;
  static constexpr int kQuantizedMinSteps =
      Multiplier::kByColumns ? 4 : 8;  // Whole spans of any code.
  static constexpr int kRowsPerStep = 8;

  // A column's first block brings all its scales.
  void ListQuantized(const Block& block, Prefetcher& prefetcher) const {
    const Encoding& encoding = weights_.encodings[block.matrix];
    if (block.k == 0) {
      const int column = task_.first_column + block.column;
      const int64_t first = encoding.ScaleRow(column);
      const int64_t end =
          encoding.ScaleRow(column + block.columns - 1) + encoding.row_stride;
      ListRuns<Isa>(
          prefetcher, encoding.ScaleAt(first), 1, 0,
          Min((end - first) * SizeOf(encoding.scale_type), kSmallBlockBytes));
    }
    const int64_t stride = weights_.stride;
    const int bytes = BytesOf(encoding.code, block.depth);
    // Whole columns follow one another, and are fetched about a page at a time.
    constexpr int kJoinedBytes = 4096;
    int joined = 1;
    while (bytes == stride && joined < kPanelColumns &&
           bytes * joined < kJoinedBytes) {
      joined *= 2;
    }
    ListRuns<Isa>(prefetcher, WeightsAt(block.matrix, block.k, block.column),
                  CeilDiv(block.columns, joined), joined * stride,
                  bytes * joined);
  }

  Block BlockAt(int matrix, int column, int k) const {
    return {matrix, column, Min(block_columns_, task_.columns - column), k,
            Min(block_depth_, ChunkDepth(k))};
  }

  const Task& task_;
  const Weights& weights_;
  int panel_depth_;
  int chunk_depth_;
  int block_depth_;
  int block_columns_;
};

}  // namespace jax_moe::cpu

#endif  // JAX_MOE_CPU_KERNEL_BLOCKING_H_
