// Finished sums on their way to the epilogue. Vector instructions cost little
// while tiles are busy, so the next call of a multiplier works these off, a
// piece after each of its steps.

#ifndef JAX_MOE_CPU_KERNEL_BACKLOG_H_
#define JAX_MOE_CPU_KERNEL_BACKLOG_H_

#include "cpu/gemm.h"
#include "cpu/kernel/epilogue.h"
#include "cpu/kernel/vector.h"

namespace jax_moe::cpu {

template <typename Multiplier>
class Backlog {
 public:
  Backlog(const Task& task, const Multiplier& multiplier)
      : task_(task), multiplier_(multiplier) {}

  // Takes `pieces` calls of the multiplier's Finish, and then `sums`, which may
  // have no rows. The backlog must be clear.
  JAX_MOE_INLINE void Set(int pieces, const PanelSums& sums) {
    pieces_ = pieces;
    sums_ = sums;
  }

  JAX_MOE_INLINE void Tick() {
    if (pieces_ | sums_.rows) Work(kPieceRows);
  }

  // Before sums are stored.
  JAX_MOE_INLINE void Clear() {
    while (pieces_ | sums_.rows) Work(kRowMultiple);
  }

 private:
  static constexpr int kPieceRows = 4;

  __attribute__((noinline)) void Work(int most_rows) {
    if constexpr (Multiplier::kByColumns) {
      if (pieces_ > 0) return multiplier_.Finish(--pieces_);
    }
    PanelSums piece = sums_;
    piece.rows = Min(piece.rows, most_rows);
    sums_.row += piece.rows;
    sums_.rows -= piece.rows;
    sums_.sums += piece.rows * kPanelColumns;
    Emit<typename Multiplier::Isa>(task_, piece);
  }

  const Task& task_;
  const Multiplier& multiplier_;
  int pieces_ = 0;
  PanelSums sums_ = {};
};

}  // namespace jax_moe::cpu

#endif  // JAX_MOE_CPU_KERNEL_BACKLOG_H_
