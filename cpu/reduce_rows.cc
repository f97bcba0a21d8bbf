// softmax and row_sum. A long row is cut into pieces of a fixed length, which
// spreads a few rows over the threads and bounds each piece's rounding error.

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <span>

#include "common/arena.h"
#include "common/problem.h"
#include "common/routing.h"
#include "cpu/backend.h"
#include "cpu/dispatch.h"
#include "cpu/gemm.h"
#include "cpu/pages.h"
#include "cpu/thread_pool.h"

namespace jax_moe::cpu {
namespace {

// The passes of a softmax over one piece find it in L1 or L2.
constexpr int64_t kPieceLength = 16384;

// Enough to keep the threads busy with whole rows, whose softmax reads each
// value from memory once and takes its exponential once.
constexpr int kManyRows = 32;

// The pieces whose results wait in scratch for the rest of their row.
int64_t SavedPieces(int64_t rows, int64_t length) {
  return length > kPieceLength ? rows * CeilDiv(length, kPieceLength) : 0;
}

SoftmaxNorm Join(std::span<const SoftmaxNorm> pieces) {
  SoftmaxNorm row = {-INFINITY, 0};
  for (const SoftmaxNorm& piece : pieces) {
    row.max = std::max(row.max, piece.max);
  }
  for (const SoftmaxNorm& piece : pieces) {
    row.sum += piece.sum * std::exp(piece.max - row.max);
  }
  return row;
}

class Reducer {
 public:
  explicit Reducer(const RowProblem& problem)
      : problem_(problem),
        kernels_(*ChosenKernels().kernels),
        pieces_(CeilDiv(problem.length, kPieceLength)) {}

  void Softmax(SoftmaxNorm* norms) const {
    const int64_t rows = problem_.rows, length = problem_.length;
    const int64_t bytes = rows * length * SizeOf(problem_.dtype);
    FaultIn({{problem_.y, bytes}});
    if (pieces_ > 1 && (length > kMaxSoftmaxSize || rows < kManyRows)) {
      return SoftmaxInPieces(norms);
    }
    ParallelForRows(Stage::kRows, rows, length * SizeOf(problem_.dtype),
                    [&](int64_t first, int64_t last, Workspace& workspace) {
                      kernels_.softmax_rows(X(first * length), problem_.dtype,
                                            last - first, length,
                                            Y(first * length),
                                            bytes > kMaxCachedBytes, workspace);
                    });
  }

  void Sum(bool squared, float* piece_sums) const {
    float* y = static_cast<float*>(problem_.y);
    float* sums = pieces_ == 1 ? y : piece_sums;
    ForEachRun([&](const Run& run) {
      kernels_.sum_rows(X(run.offset), problem_.dtype, run.count, run.size,
                        squared, sums + run.first);
    });
    if (pieces_ == 1) return;
    kernels_.sum_rows(sums, DType::kF32, problem_.rows, pieces_, false, y);
  }

 private:
  // Pieces of one size that follow one another.
  struct Run {
    int64_t first;
    int64_t count;
    int64_t size;
    int64_t offset;
  };

  const void* X(int64_t offset) const {
    return Advance(problem_.x, problem_.dtype, offset);
  }

  void* Y(int64_t offset) const {
    return Advance(problem_.y, problem_.dtype, offset);
  }

  void SoftmaxInPieces(SoftmaxNorm* norms) const {
    ForEachPiece([&](int64_t piece, int64_t offset, int64_t size) {
      norms[piece] = kernels_.softmax_norm(X(offset), problem_.dtype, size);
    });
    for (int64_t row = 0; row < problem_.rows; ++row) {
      const std::span<SoftmaxNorm> of_row(norms + row * pieces_, pieces_);
      std::ranges::fill(of_row, Join(of_row));
    }
    ForEachPiece([&](int64_t piece, int64_t offset, int64_t size) {
      kernels_.softmax(X(offset), problem_.dtype, size, norms[piece],
                       Y(offset));
    });
  }

  template <typename Body>
  void ForEachRun(Body body) const {
    const int64_t length = problem_.length;
    const int64_t size = std::min(kPieceLength, length);
    const auto range = [&](int64_t first, int64_t last, Workspace&) {
      if (length % size == 0) {
        return body({first, last - first, size, first * size});
      }
      for (int64_t count; first < last; first += count) {
        const int64_t start = first % pieces_ * size, left = length - start;
        count = std::clamp<int64_t>(left / size, 1, last - first);
        body({first, count, std::min(size, left),
              first / pieces_ * length + start});
      }
    };
    ParallelForRows(Stage::kRows, problem_.rows * pieces_,
                    size * SizeOf(problem_.dtype), range);
  }

  template <typename Body>
  void ForEachPiece(Body body) const {
    ForEachRun([&](const Run& run) {
      for (int64_t i = 0; i < run.count; ++i) {
        body(run.first + i, run.offset + i * run.size, run.size);
      }
    });
  }

  const RowProblem& problem_;
  const Kernels& kernels_;
  const int64_t pieces_;  // In each row.
};

}  // namespace

size_t Backend::ReduceRowsScratchBytes(int64_t rows, int64_t length) {
  return Arena::BytesFor<SoftmaxNorm>(SavedPieces(rows, length));
}

void Backend::ReduceRows(const RowProblem& problem, void* scratch) {
  const Reducer reducer(problem);
  Arena arena(scratch);
  const int64_t pieces = SavedPieces(problem.rows, problem.length);
  if (problem.reduction == Reduction::kSoftmax) {
    reducer.Softmax(arena.Take<SoftmaxNorm>(pieces));
    RestAfter(problem.rows);
  } else {
    reducer.Sum(problem.reduction == Reduction::kSumOfSquares,
                arena.Take<float>(pieces));
  }
}

}  // namespace jax_moe::cpu
