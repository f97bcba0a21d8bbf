// What becomes of finished sums.

#ifndef JAX_MOE_CPU_KERNEL_EPILOGUE_H_
#define JAX_MOE_CPU_KERNEL_EPILOGUE_H_

#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "common/activation.h"
#include "cpu/gemm.h"
#include "cpu/kernel/math.h"
#include "cpu/kernel/prefetcher.h"
#include "cpu/kernel/vector.h"

namespace jax_moe::cpu {

// Some rows of one panel. `row` and `column` count from the task's first.
struct PanelSums {
  int row;
  int rows;
  int column;
  const float* sums;  // [row][kPanelColumns]
  int matrix_stride;  // From the gate's sums to the up matrix's.
};

template <typename Isa>
JAX_MOE_INLINE typename Isa::Floats LoadBias(const Bias& bias, int column,
                                             int left) {
  if (!bias.data) return typename Isa::Floats{};
  return WithType(bias.dtype, [&]<typename T>(T) JAX_MOE_INLINE_LAMBDA {
    return Load<Isa>(static_cast<const T*>(bias.data) + column, left);
  });
}

// The two commonest epilogues skip the steps that they do not need.
enum class Steps { kScaleAfter, kSwiGlu, kAll };

JAX_MOE_INLINE Steps StepsOf(const Gemm& gemm) {
  const Epilogue& epilogue = gemm.epilogue;
  if (epilogue.scale_before || epilogue.bias[0].data) return Steps::kAll;
  if (!epilogue.activation) return Steps::kScaleAfter;
  const auto [kind, alpha, limit, up_offset] = *epilogue.activation;
  return gemm.weights.matrices() == 2 && !epilogue.bias[1].data &&
                 !epilogue.scale_after && kind == ActivationKind::kSilu &&
                 alpha == 1 && limit == INFINITY && up_offset == 0
             ? Steps::kSwiGlu
             : Steps::kAll;
}

template <typename Isa, typename Out, Steps kSteps, typename Columns>
void RunEpilogue(const Task& task, const PanelSums& panel, Columns columns) {
  using Floats = typename Isa::Floats;
  constexpr int kVectors = kPanelColumns / Isa::kLanes;
  // Copies, which the compiler knows that the stores leave alone.
  const Epilogue epilogue = task.gemm->epilogue;
  const auto [first, rows, offset, all_sums, matrix_stride] = panel;
  const int64_t first_row = task.first_row + first;
  const int column = task.first_column + offset;
  const int matrices = task.gemm->weights.matrices();
  const Activation activation =
      epilogue.activation ? *epilogue.activation : Activation{};

  Floats bias[2][kVectors];
  for (int matrix = 0; kSteps == Steps::kAll && matrix < 2; ++matrix) {
    for (int v = 0; v < kVectors; ++v) {
      const int at = column + v * Isa::kLanes;
      bias[matrix][v] =
          LoadBias<Isa>(epilogue.bias[matrix], at, task.gemm->n - at);
    }
  }

  for (int i = 0; i < rows; ++i) {
    const int64_t row = first_row + i;
    const float before = epilogue.scale_before ? epilogue.scale_before[row] : 1;
    const float after = epilogue.scale_after ? epilogue.scale_after[row] : 1;
    Out* out =
        static_cast<Out*>(epilogue.out.data) + epilogue.out.Offset(row, column);
    const bool uncached = std::is_same_v<Columns, Plenty> &&
                          epilogue.bypass_cache &&
                          reinterpret_cast<uintptr_t>(out) % kLineBytes == 0;
    const auto finish = [&](int v) JAX_MOE_INLINE_LAMBDA {
      const float* sums = all_sums + i * kPanelColumns + v * Isa::kLanes;
      Floats value = Load<Isa>(sums);
      if constexpr (kSteps == Steps::kSwiGlu) {
        return Nonlinearity<Math<Isa>>(ActivationKind::kSilu, 1, value) *
               Load<Isa>(sums + matrix_stride);
      } else if constexpr (kSteps == Steps::kAll) {
        value = value * before + bias[0][v];
        if (matrices == 2) {
          const Floats up =
              Load<Isa>(sums + matrix_stride) * before + bias[1][v];
          value = ActivateGated<Math<Isa>>(activation, value, up);
        } else if (epilogue.activation) {
          value = ActivateUngated<Math<Isa>>(activation, value);
        }
      }
      return value * after;
    };
    for (int v = 0; v < kVectors && columns > v * Isa::kLanes; v += 2) {
      StorePair<Isa>(out + v * Isa::kLanes, finish(v), finish(v + 1),
                     columns - v * Isa::kLanes, uncached);
    }
  }
}

template <typename Isa>
void RunEpilogue(const Task& task, const PanelSums& panel) {
  const int columns = task.columns - panel.column;
  const Steps steps = StepsOf(*task.gemm);
  WithType(task.gemm->epilogue.out.dtype, [&]<typename Out>(Out) {
    if (columns < kPanelColumns) {
      RunEpilogue<Isa, Out, Steps::kAll>(task, panel, columns);
    } else if (steps == Steps::kScaleAfter) {
      RunEpilogue<Isa, Out, Steps::kScaleAfter>(task, panel, Plenty{});
    } else if (steps == Steps::kSwiGlu) {
      RunEpilogue<Isa, Out, Steps::kSwiGlu>(task, panel, Plenty{});
    } else {
      RunEpilogue<Isa, Out, Steps::kAll>(task, panel, Plenty{});
    }
  });
}

// Runs the epilogue, or sets the sums aside if the task has only part of k.
template <typename Isa>
void Emit(const Task& task, const PanelSums& panel) {
  if (!task.partial) return RunEpilogue<Isa>(task, panel);
  const int matrices = task.gemm->weights.matrices();
  for (int matrix = 0; matrix < matrices; ++matrix) {
    memcpy(task.partial + panel.column * matrices * task.rows +
               (matrix * task.rows + panel.row) * kPanelColumns,
           panel.sums + matrix * panel.matrix_stride,
           panel.rows * kPanelColumns * sizeof(float));
  }
}

template <typename Isa>
void FinishParts(const Task& task, int parts, int64_t stride) {
  const int matrix_stride = task.rows * kPanelColumns;
  const int panel_size = task.gemm->weights.matrices() * matrix_stride;
  float* sums = task.partial;
  for (int column = 0; column < task.columns; column += kPanelColumns) {
    for (int at = 0; at < panel_size; at += Isa::kLanes) {
      auto total = Load<Isa>(sums + at);
      for (int part = 1; part < parts; ++part) {
        total += Load<Isa>(sums + part * stride + at);
      }
      Store<Isa>(sums + at, total);
    }
    RunEpilogue<Isa>(task, {0, task.rows, column, sums, matrix_stride});
    sums += panel_size;
  }
  if (task.gemm->epilogue.bypass_cache) Isa::Fence();
}

}  // namespace jax_moe::cpu

#endif  // JAX_MOE_CPU_KERNEL_EPILOGUE_H_
