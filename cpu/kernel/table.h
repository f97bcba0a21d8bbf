// Instantiates the kernel source for one instruction set.

#ifndef JAX_MOE_CPU_KERNEL_TABLE_H_
#define JAX_MOE_CPU_KERNEL_TABLE_H_

#include <type_traits>

#include "cpu/kernel/column_multiplier.h"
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
  using Format = typename Multiplier::StreamFormat;
  constexpr int kMaxRows = Multiplier::kMaxTransposedStreamRows;
  if (task.gemm->m > kMaxRows || !GainsByStreams<Format>(*task.gemm)) {
    return PanelGemm<Multiplier>(task, workspace).Run(queue);
  }
  WithConstant<kMaxRows>(task.rows, [&](auto rows) {
    StreamGemm<Format, rows.value>(task, workspace).Run();
  });
}

template <typename Decoder, template <typename> typename Unit>
void MultiplyColumns(const Task& task, TaskQueue& queue, Workspace& workspace) {
  PanelGemm<ColumnMultiplier<Decoder, Unit>>(task, workspace).Run(queue);
}

template <typename Isa, template <typename> typename Unit>
void MultiplyBytes(const Task& task, TaskQueue& queue, Workspace& workspace) {
  const Code code = task.gemm->weights.encodings[0].code;
  if (task.gemm->m <= Unit<Quads<Isa>>::kMaxByteStreamRows) {
    return StreamQuantized<Isa>(task, workspace);
  }
  (code == Code::kInt8 ? MultiplyColumns<CopiedColumns<Quads<Isa>>, Unit>
   : code == Code::kInt4
       ? MultiplyColumns<NibblesToBytes<Isa, Code::kInt4>, Unit>
       : MultiplyColumns<NibblesToBytes<Isa, Code::kE2M1>, Unit>)(task, queue,
                                                                  workspace);
}

// With nothing to transpose, tiles outrun the streams from very few rows on.
template <typename Isa>
void MultiplyOnTiles(const Task& task, TaskQueue& queue, Workspace& workspace) {
  const Weights& weights = task.gemm->weights;
  const Code code = weights.encodings[0].code;
  constexpr int kMinTileRows = 2, kMinDecodedRows = 3;
  if (!weights.transposed ||
      task.gemm->m < (weights.quantized() ? kMinDecodedRows : kMinTileRows)) {
    return MultiplyWith<TileMultiplier<Isa>>(task, queue, workspace);
  }
  (!weights.quantized()  ? MultiplyColumns<CopiedColumns<Pairs<Isa>>, TileUnit>
   : code == Code::kInt8 ? MultiplyColumns<Int8ToPairs<Isa>, TileUnit>
   : code == Code::kE4M3 ? MultiplyColumns<E4M3ToPairs<Isa>, TileUnit>
   : code == Code::kInt4
       ? MultiplyColumns<NibblesToPairs<Isa, Code::kInt4>, TileUnit>
       : MultiplyColumns<NibblesToPairs<Isa, Code::kE2M1>,
                         TileUnit>)(task, queue, workspace);
}

// An Isa with `Tiles` multiplies bfloat16 on them, and one with `DotPairs` in
// pairs. Everything else is widened to float32.
template <typename Isa>
void MultiplyFloats(const Task& task, TaskQueue& queue, Workspace& workspace) {
  WithType(task.gemm->rows.dtype, [&]<typename T>(T) {
    constexpr bool kIsBF16 = std::is_same_v<T, BF16>;
    if constexpr (kIsBF16 && requires { typename Isa::Tiles; }) {
      MultiplyOnTiles<Isa>(task, queue, workspace);
    } else if constexpr (kIsBF16 && requires { &Isa::DotPairs; }) {
      MultiplyWith<VectorMultiplier<Pairs<Isa>>>(task, queue, workspace);
    } else {
      MultiplyWith<VectorMultiplier<Widened<Isa, T>>>(task, queue, workspace);
    }
  });
}

// e4m3 has no exact bytes, and deeper sums could overflow 32 bits. Without a
// full dot product of bytes, the only gain is in decoding 4-bit streams.
template <typename Isa>
bool RoundsRows(const Gemm& gemm) {
  const Code code = gemm.weights.encodings[0].code;
  return MultipliesBytes<Isa> && gemm.weights.quantized() &&
         code != Code::kE4M3 && gemm.k <= 1 << 16 &&
         (Isa::kDotsAnyBytes ||
          (BitsOf(code) == 4 && gemm.m <= kMaxQuantizedStreamRows));
}

template <typename Isa>
void Multiply(const Task& task, TaskQueue& queue, Workspace& workspace) {
  if (!task.gemm->round_rows) {
    MultiplyFloats<Isa>(task, queue, workspace);
  } else if constexpr (requires { typename Isa::Tiles; }) {
    MultiplyBytes<Isa, TileUnit>(task, queue, workspace);
  } else if constexpr (Isa::kDotsAnyBytes) {
    MultiplyBytes<Isa, ByteVectorUnit>(task, queue, workspace);
  } else {
    StreamQuantized<Isa>(task, workspace);
  }
  if (task.gemm->epilogue.bypass_cache) Isa::Fence();
}

template <typename Isa>
inline constexpr Kernels kKernelsFor = {
    .rounds_rows = RoundsRows<Isa>,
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
