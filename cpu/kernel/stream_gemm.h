// The GEMM core for so few rows that only memory bandwidth counts. Weights are
// decoded straight into registers, from several distant places at once because
// memory serves several streams faster than one.

#ifndef JAX_MOE_CPU_KERNEL_STREAM_GEMM_H_
#define JAX_MOE_CPU_KERNEL_STREAM_GEMM_H_

#include <cstdint>
#include <cstring>

#include "cpu/gemm.h"
#include "cpu/kernel/epilogue.h"
#include "cpu/kernel/packing.h"
#include "cpu/kernel/prefetcher.h"
#include "cpu/kernel/vector.h"
#include "cpu/workspace.h"

namespace jax_moe::cpu {

inline constexpr int kMaxStreamRows = 4;
inline constexpr int kChunkDepth = 1 << 15;  // Of the rows, packed at once.

// Streams of [n, k] weights need no transposition, which pays for more rows,
// but they read all the rows again for every few columns.
template <typename Format>
JAX_MOE_INLINE bool GainsByStreams(const Gemm& gemm) {
  constexpr int kMaxRowsInL2 = 6, kL1Words = (48 << 10) / 4;
  if (gemm.weights.quantized()) return false;  // Those have their own streams.
  if (!gemm.weights.transposed) return gemm.m <= kMaxStreamRows;
  return gemm.m <= kMaxRowsInL2 || gemm.m * gemm.k <= kL1Words * Format::kDepth;
}

// All of a task's sums, from zero, as [panel][matrix][row][kPanelColumns].
template <typename Isa>
class StreamSums {
 public:
  JAX_MOE_INLINE StreamSums(const Task& task, Workspace& workspace)
      : task_(task),
        sums_(workspace.sums),
        rows_(task.rows),
        column_sums_(task.gemm->weights.matrices() * task.rows) {
    memset(sums_, 0,
           RoundUp(task.columns, kPanelColumns) * column_sums_ * sizeof(float));
  }

  JAX_MOE_INLINE float& At(int matrix, int row, unsigned column) const {
    const unsigned lane = column % kPanelColumns;
    return sums_[(column - lane) * column_sums_ +
                 (matrix * rows_ + row) * kPanelColumns + lane];
  }

  JAX_MOE_INLINE void Emit() const {
    for (int column = 0; column < task_.columns; column += kPanelColumns) {
      cpu::Emit<Isa>(
          task_, {0, rows_, column, &At(0, 0, column), rows_ * kPanelColumns});
    }
  }

 private:
  const Task& task_;
  float* const sums_;
  const int rows_;
  const int column_sums_;
};

// More than kMaxStreamRows rows need [n, k] weights.
template <typename Format, int kRows>
class StreamGemm {
 public:
  StreamGemm(const Task& task, Workspace& workspace)
      : task_(task),
        weights_(task.gemm->weights),
        packed_(workspace.rows),
        sums_(task, workspace) {}

  void Run() {
    if constexpr (kRows > kMaxStreamRows) {
      StreamChunks();
    } else {
      IsNarrow() ? StreamNarrow() : StreamChunks();
    }
    sums_.Emit();
  }

 private:
  using Isa = typename Format::Isa;
  using Element = typename Format::Element;
  using Floats = typename Isa::Floats;
  using Words = typename Isa::Words;

  static_assert(kRows * kChunkDepth <= Workspace::kRowWords);
  static constexpr int kLineElements = kLineBytes / sizeof(Element);
  static constexpr int kDepthStreams = 4;
  // As many as leave the dot products in registers.
  static constexpr int kColumnStreams =
      kRows * 4 <= 2 * Isa::kRegisterRows ? 4 : 2;

  JAX_MOE_INLINE const Element* WeightsAt(int matrix, int k) const {
    return static_cast<const Element*>(weights_.data[matrix]) +
           weights_.Offset(task_.first_k + k, task_.first_column);
  }

  void StreamChunks() {
    for (int k = 0, depth; k < task_.depth; k += depth) {
      depth = Min(kChunkDepth, task_.depth - k);
      PackRows<Format, kRows>(task_, kRows, task_.first_k + k, depth, packed_);
      if (weights_.transposed) {
        StreamColumns(k, depth);
      } else if constexpr (kRows <= kMaxStreamRows) {
        StreamDepth(k, depth);
      }
    }
  }

  bool IsNarrow() const {
    return !weights_.transposed && weights_.matrices() == 1 &&
           weights_.stride == task_.columns && task_.columns <= Isa::kLanes;
  }

  // Weights are [k, n], dense and no wider than a vector, which then takes as
  // many values of k as fit. Lanes beyond those are left out of the sums.
  void StreamNarrow() {
    const int columns = task_.columns, depth = task_.depth;
    const int fitting = Isa::kLanes / columns;
    const Element* const weights = WeightsAt(0, 0);
    Words k_of_lane;
    for (int lane = 0; lane < Isa::kLanes; ++lane) {
      k_of_lane[lane] = lane / columns;
    }
    for (int row = 0; row < kRows; ++row) {
      const auto* values = static_cast<const Element*>(
          task_.gemm->rows.At(task_.first_row + row, task_.first_k));
      const auto terms = [&](int64_t k, auto values_left,
                             auto weights_left) JAX_MOE_INLINE_LAMBDA {
        PrefetchToL2(weights + k * columns, kAheadBytes);
        return Isa::Permute(Load<Isa>(values + k, values_left), k_of_lane) *
               Load<Isa>(weights + k * columns, weights_left);
      };
      Floats sums[kDepthStreams] = {};
      const int share =
          Max(depth - Isa::kLanes, 0) / (fitting * kDepthStreams) * fitting;
      for (int k = 0; k < share; k += fitting) {
        JAX_MOE_UNROLL
        for (int stream = 0; stream < kDepthStreams; ++stream) {
          sums[stream] += terms(k + stream * share, Plenty{}, Plenty{});
        }
      }
      Floats total = {};
      for (int k = share * kDepthStreams; k < depth; k += fitting) {
        total += terms(k, depth - k, (depth - k) * columns);
      }
      JAX_MOE_UNROLL
      for (const Floats& sum : sums) total += sum;
      for (int lane = 0; lane < fitting * columns; ++lane) {
        sums_.At(0, row, lane % columns) += total[lane];
      }
    }
  }

  // Weights are [n, k]: a stream is a range of columns, and each is a dot
  // product with each row.
  void StreamColumns(int k, int depth) {
    const int share = task_.columns / kColumnStreams;
    for (int matrix = 0; matrix < weights_.matrices(); ++matrix) {
      const Element* from = WeightsAt(matrix, k);
      for (int column = 0; column < share; ++column) {
        DotColumns<kColumnStreams>(from, depth, matrix, column, share);
      }
      for (int column = share * kColumnStreams; column < task_.columns;
           ++column) {
        DotColumns<1>(from, depth, matrix, column, 0);
      }
    }
  }

  template <int kStreams>
  JAX_MOE_INLINE void DotColumns(const Element* from, int depth, int matrix,
                                 int first, int spacing) {
    from += first * weights_.stride;
    const int64_t stream_stride = spacing * weights_.stride;
    const uint32_t* packed = packed_;
    // A group of rows has its totals in one vector.
    constexpr int kGroups = CeilDiv(kRows * kStreams, Isa::kLanes);
    constexpr int kGroup = CeilDiv(kRows, kGroups);
    Floats dots[kGroups * kGroup * kStreams] = {};  // [row][stream]
    ForEachStep<kStepDepth<Format>>(
        depth, [&](int k, auto left) JAX_MOE_INLINE_LAMBDA {
          JAX_MOE_UNROLL
          for (int word = 0; word < kStepWords; word += Isa::kLanes) {
            const int at = word * Format::kDepth;
            Words weights[kStreams];
            JAX_MOE_UNROLL
            for (int stream = 0; stream < kStreams; ++stream) {
              const Element* source = from + stream * stream_stride + k + at;
              if (word == 0) PrefetchToL2(source, kAheadBytes);
              weights[stream] =
                  Isa::InRegister(Format::AlongDepth(source, left - at));
            }
            JAX_MOE_UNROLL
            for (int row = 0; row < kRows; ++row) {
              const Words values = Isa::InRegister(LoadBits<Isa, Words>(
                  packed + row * kStepWords + word, Plenty{}));
              JAX_MOE_UNROLL
              for (int stream = 0; stream < kStreams; ++stream) {
                Floats& dot = dots[row * kStreams + stream];
                dot = Format::MulAdd(dot, values, weights[stream]);
              }
            }
          }
          packed += kRows * kStepWords;
        });
    Floats totals[kGroups];
    JAX_MOE_UNROLL
    for (int i = 0; i < kGroups; ++i) {
      totals[i] =
          AddLanesOfEach<Isa, kGroup * kStreams>(dots + i * kGroup * kStreams);
    }
    JAX_MOE_UNROLL
    for (int stream = 0; stream < kStreams; ++stream) {
      float* const to = &sums_.At(matrix, 0, first + stream * spacing);
      JAX_MOE_UNROLL
      for (int row = 0; row < kRows; ++row) {
        to[row * kPanelColumns] +=
            totals[row / kGroup][row % kGroup * kStreams + stream];
      }
    }
  }

  // Weights are [k, n]: a stream is a range of k, and each word of it adds a
  // multiple of its weights to each row's sums. The matrices take turns, since
  // fused gate and up matrices share their rows.
  void StreamDepth(int k, int depth) {
    const int word_bytes = task_.columns * Format::kDepth * sizeof(Element);
    const int64_t ahead = CeilDiv(kAheadBytes, word_bytes) * Format::kDepth *
                          weights_.stride * sizeof(Element);
    const int share = depth / Format::kDepth / kDepthStreams;
    const int matrices = weights_.matrices();
    const Element* from[2] = {WeightsAt(0, k), WeightsAt(matrices - 1, k)};
    for (int word = 0; word < share; ++word) {
      for (int matrix = 0; matrix < matrices; ++matrix) {
        AddWords<kDepthStreams>(from[matrix], word, share, Plenty{}, ahead,
                                &sums_.At(matrix, 0, 0));
      }
    }
    for (int word = share * kDepthStreams; word * Format::kDepth < depth;
         ++word) {
      for (int matrix = 0; matrix < matrices; ++matrix) {
        AddWords<1>(from[matrix], word, 0, depth - word * Format::kDepth, ahead,
                    &sums_.At(matrix, 0, 0));
      }
    }
  }

  template <int kStreams, typename Depth>
  JAX_MOE_INLINE void AddWords(const Element* from, int first, int spacing,
                               Depth depth, int64_t ahead, float* sums) {
    const int64_t stride = weights_.stride;
    const int column_sums = weights_.matrices() * kRows;
    const Element* sources[kStreams];
    Words values[kStreams][kRows];
    JAX_MOE_UNROLL
    for (int stream = 0; stream < kStreams; ++stream) {
      const unsigned word = first + stream * spacing, lane = word % kStepWords;
      sources[stream] = from + word * Format::kDepth * stride;
      JAX_MOE_UNROLL
      for (int row = 0; row < kRows; ++row) {
        values[stream][row] =
            Words{} + packed_[(word - lane) * kRows + row * kStepWords + lane];
      }
    }
    ForEachStep<kPanelColumns>(
        task_.columns, [&](int column, auto left) JAX_MOE_INLINE_LAMBDA {
          JAX_MOE_UNROLL
          for (int at = 0; at < kPanelColumns; at += 2 * Isa::kLanes) {
            if (!(left > at)) break;
            Floats added[kRows][2] = {};
            JAX_MOE_UNROLL
            for (int stream = 0; stream < kStreams; ++stream) {
              const Element* source = sources[stream] + column + at;
              for (int k = 0; k < Format::kDepth; ++k) {
                for (int i = 0; i < 2 * Isa::kLanes; i += Isa::kLanes) {
                  if ((at + i) % kLineElements != 0) continue;
                  PrefetchToL2(source,
                               ahead + (k * stride + i) * sizeof(Element));
                }
              }
              Words weights[2];
              Format::AlongColumns(source, stride, left - at, depth, weights);
              JAX_MOE_UNROLL
              for (int i = 0; i < 2 * kRows; ++i) {
                Floats& sum = added[i / 2][i % 2];
                sum =
                    Format::MulAdd(sum, values[stream][i / 2], weights[i % 2]);
              }
            }
            JAX_MOE_UNROLL
            for (int i = 0; i < 2 * kRows; ++i) {
              float* to = sums + column * column_sums + i / 2 * kPanelColumns +
                          at + i % 2 * Isa::kLanes;
              Store<Isa>(to, Load<Isa>(to) + added[i / 2][i % 2]);
            }
          }
        });
  }

  const Task& task_;
  const Weights& weights_;
  uint32_t* const packed_;
  const StreamSums<Isa> sums_;
};

}  // namespace jax_moe::cpu

#endif  // JAX_MOE_CPU_KERNEL_STREAM_GEMM_H_
