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

// The pieces whose results wait in scratch for the rest of their row.
int64_t SavedPieces(int64_t rows, int64_t length) {
  return length > kPieceLength ? rows * CeilDiv(length, kPieceLength) : 0;
}

SoftmaxNorm Join(std::span<const SoftmaxNorm> pieces) {
  SoftmaxNorm row = {-INFINITY, 0};
  for (const SoftmaxNorm& piece : pieces)
    row.max = std::max(row.max, piece.max);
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
    FaultIn({{problem_.y,
              problem_.rows * problem_.length * SizeOf(problem_.dtype)}});
    const auto norm_of = [&](const Piece& piece) {
      return kernels_.softmax_norm(piece.x, problem_.dtype, piece.size);
    };
    const auto normalize = [&](const Piece& piece, SoftmaxNorm norm) {
      kernels_.softmax(piece.x, problem_.dtype, piece.size, norm,
                       Advance(problem_.y, problem_.dtype, piece.offset));
    };
    if (pieces_ == 1) {
      return ForEach([&](const Piece& row) { normalize(row, norm_of(row)); });
    }
    ForEach([&](const Piece& piece) { norms[piece.index] = norm_of(piece); });
    for (int64_t row = 0; row < problem_.rows; ++row) {
      const std::span<SoftmaxNorm> of_row(norms + row * pieces_, pieces_);
      std::ranges::fill(of_row, Join(of_row));
    }
    ForEach([&](const Piece& piece) { normalize(piece, norms[piece.index]); });
  }

  void Sum(bool squared, float* piece_sums) const {
    float* y = static_cast<float*>(problem_.y);
    float* sums = pieces_ == 1 ? y : piece_sums;
    ForEach([&](const Piece& piece) {
      sums[piece.index] =
          kernels_.sum(piece.x, problem_.dtype, piece.size, squared);
    });
    for (int64_t row = 0; pieces_ > 1 && row < problem_.rows; ++row) {
      y[row] = kernels_.sum(sums + row * pieces_, DType::kF32, pieces_, false);
    }
  }

 private:
  struct Piece {
    int64_t index;
    int64_t offset;
    int64_t size;
    const void* x;
  };

  template <typename Body>
  void ForEach(Body body) const {
    const int64_t length = problem_.length;
    const auto range = [&](int64_t first, int64_t last) {
      int64_t row = first / pieces_, start = first % pieces_ * kPieceLength;
      for (int64_t index = first; index < last; ++index) {
        const int64_t offset = row * length + start;
        body({index, offset, std::min(kPieceLength, length - start),
              Advance(problem_.x, problem_.dtype, offset)});
        if ((start += kPieceLength) >= length) start = 0, ++row;
      }
    };
    ParallelForRows(Stage::kRows, problem_.rows * pieces_,
                    std::min(kPieceLength, length) * SizeOf(problem_.dtype),
                    range);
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
  } else {
    reducer.Sum(problem.reduction == Reduction::kSumOfSquares,
                arena.Take<float>(pieces));
  }
}

}  // namespace jax_moe::cpu
