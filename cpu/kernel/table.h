// Instantiates the kernel source for one instruction set.

#ifndef JAX_MOE_CPU_KERNEL_TABLE_H_
#define JAX_MOE_CPU_KERNEL_TABLE_H_

#include <type_traits>

#include "cpu/kernel/epilogue.h"
#include "cpu/kernel/formats.h"
#include "cpu/kernel/multipliers.h"
#include "cpu/kernel/panel_gemm.h"
#include "cpu/kernel/quantized_stream.h"
#include "cpu/kernel/row_functions.h"
#include "cpu/kernel/stream_gemm.h"
#include "cpu/kernel/tile_multiplier.h"
#include "cpu/kernel/vector.h"
#include "cpu/kernels.h"

namespace jax_moe::cpu {

template <typename Multiplier>
void MultiplyWith(const Task& task, TaskQueue& queue, Workspace& workspace) {
  if (task.gemm->weights.quantized() &&
      task.gemm->m <= kMaxQuantizedStreamRows) {
    return StreamQuantized<typename Multiplier::Isa>(task, workspace);
  }
  if (task.gemm->m > kMaxStreamRows) {
    return PanelGemm<Multiplier>(task, workspace).Run(queue);
  }
  WithConstant<kMaxStreamRows>(task.rows, [&](auto rows) {
    StreamGemm<typename Multiplier::Format, rows.value>(task, workspace).Run();
  });
}

// Whether tiles can load the weights where they lie. With nothing to decode,
// they outrun the streams from two rows on.
JAX_MOE_INLINE bool ReadsInPlace(const Gemm& gemm) {
  return gemm.weights.transposed && !gemm.weights.quantized() && gemm.m > 1 &&
         gemm.n % kPanelColumns == 0 && gemm.k % (2 * kStepWords) == 0;
}

// An Isa with `Tiles` multiplies bfloat16 on them, and one with `DotPairs` in
// pairs. Everything else is widened to float32.
template <typename Isa>
void Multiply(const Task& task, TaskQueue& queue, Workspace& workspace) {
  WithType(task.gemm->rows.dtype, [&]<typename T>(T) {
    constexpr bool kIsBF16 = std::is_same_v<T, BF16>;
    if constexpr (kIsBF16 && requires { typename Isa::Tiles; }) {
      ReadsInPlace(*task.gemm)
          ? PanelGemm<TileMultiplier<Isa, true>>(task, workspace).Run(queue)
          : MultiplyWith<TileMultiplier<Isa, false>>(task, queue, workspace);
    } else if constexpr (kIsBF16 && requires { &Isa::DotPairs; }) {
      MultiplyWith<VectorMultiplier<Pairs<Isa>>>(task, queue, workspace);
    } else {
      MultiplyWith<VectorMultiplier<Widened<Isa, T>>>(task, queue, workspace);
    }
  });
  if (task.gemm->epilogue.bypass_cache) Isa::Fence();
}

template <typename Isa>
inline constexpr Kernels kKernelsFor = {
    .multiply = Multiply<Isa>,
    .finish_parts = FinishParts<Isa>,
    .add_rows = RowFunctions<Isa>::AddRows,
    .widen = RowFunctions<Isa>::Widen,
    .softmax_norm = RowFunctions<Isa>::Norm,
    .softmax = RowFunctions<Isa>::Softmax,
    .softmax_rows = RowFunctions<Isa>::SoftmaxRows,
    .sum_rows = RowFunctions<Isa>::SumRows};

}  // namespace jax_moe::cpu

#endif  // JAX_MOE_CPU_KERNEL_TABLE_H_
