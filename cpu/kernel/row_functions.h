// Reductions and other passes over whole rows; see cpu/kernels.h.

#ifndef JAX_MOE_CPU_KERNEL_ROW_FUNCTIONS_H_
#define JAX_MOE_CPU_KERNEL_ROW_FUNCTIONS_H_

#include <cfloat>
#include <cstdint>
#include <type_traits>

#include "common/routing.h"
#include "cpu/gemm.h"
#include "cpu/kernel/math.h"
#include "cpu/kernel/prefetcher.h"
#include "cpu/kernel/vector.h"

namespace jax_moe::cpu {

template <typename Isa>
class RowFunctions {
 public:
  static void AddRows(const Rows<const void>& rows, int count, int columns,
                      void* out) {
    WithType(rows.dtype, [&]<typename T>(T) {
      const Rows<const void> from = rows;
      ForEachStep<kStep>(
          columns, [&](int column, auto left) JAX_MOE_INLINE_LAMBDA {
            Floats sums[kChains] = {};
            for (int row = 0; row < count; ++row) {
              const T* values =
                  static_cast<const T*>(from.data) + from.Offset(row, column);
              JAX_MOE_UNROLL
              for (int v = 0; v < kChains; ++v) {
                sums[v] += Load<Isa>(values + v * kLanes, left - v * kLanes);
              }
            }
            JAX_MOE_UNROLL
            for (int v = 0; v < kChains; ++v) {
              Store<Isa>(static_cast<T*>(out) + column + v * kLanes, sums[v],
                         left - v * kLanes);
            }
          });
    });
  }

  static void Widen(const void* row, DType dtype, int64_t size, float* out) {
    WithType(dtype, [&]<typename T>(T) {
      Map(static_cast<const T*>(row), size, out, [](Floats x) { return x; });
    });
  }

  static SoftmaxNorm Norm(const void* row, DType dtype, int64_t size) {
    return WithType(dtype, [&]<typename T>(T) {
      const T* values = static_cast<const T*>(row);
      const float max = MaxOf(values, size);
      // The next row arrives while the exponentials are taken.
      const int64_t ahead = Max<int64_t>(size * sizeof(T), kAheadBytes);
      return SoftmaxNorm{max, SumOf(values, size, ahead, [=](Floats x) {
                           return Math<Isa>::Exp(x - max);
                         })};
    });
  }

  static void Softmax(const void* row, DType dtype, int64_t size,
                      SoftmaxNorm norm, void* out) {
    const float max = norm.max, scale = 1 / norm.sum;
    WithType(dtype, [&]<typename T>(T) {
      Map(static_cast<const T*>(row), size, static_cast<T*>(out),
          [=](Floats x) { return Math<Isa>::Exp(x - max) * scale; });
    });
  }

  static float Sum(const void* row, DType dtype, int64_t size, bool squared) {
    return WithType(dtype, [&]<typename T>(T) {
      const T* values = static_cast<const T*>(row);
      return squared
                 ? SumOf(values, size, kAheadBytes,
                         [](Floats x) { return x * x; })
                 : SumOf(values, size, kAheadBytes, [](Floats x) { return x; });
    });
  }

 private:
  using Floats = typename Isa::Floats;
  static constexpr int kLanes = Isa::kLanes;
  static constexpr int kChains = 4;  // Hides the latency of an addition.
  static constexpr int kStep = kChains * kLanes;
  static constexpr int kAheadBytes = 4096;

  template <typename T, typename Out, typename Function>
  static JAX_MOE_INLINE void Map(const T* values, int64_t size, Out* out,
                                 Function function) {
    ForEachStep<kLanes>(size, [&](int64_t at, auto left) JAX_MOE_INLINE_LAMBDA {
      Store<Isa>(out + at, function(Load<Isa>(values + at, left)), left);
    });
  }

  // Joins term(value) over the row, lane by lane, and prefetches `ahead` bytes
  // further on.
  template <typename T, typename Term, typename Join>
  static JAX_MOE_INLINE Floats Reduce(const T* values, int64_t size,
                                      int64_t ahead, float identity, Term term,
                                      Join join) {
    Floats chains[kChains], lanes;
    for (Floats& chain : chains) chain = identity - Floats{};
    for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
    ForEachStep<kStep>(size, [&](int64_t at, auto left) JAX_MOE_INLINE_LAMBDA {
      JAX_MOE_UNROLL
      for (int v = 0; v < kChains; ++v) {
        if (!(left > v * kLanes)) break;
        if (v * kLanes * sizeof(T) % kLineBytes == 0)
          PrefetchToL2(values + at + v * kLanes, ahead);
        Floats x = term(Load<Isa>(values + at + v * kLanes, left - v * kLanes));
        if constexpr (!std::is_same_v<decltype(left), Plenty>) {
          x = lanes < float(left - v * kLanes) ? x : identity - Floats{};
        }
        chains[v] = join(chains[v], x);
      }
    });
    return join(join(chains[0], chains[1]), join(chains[2], chains[3]));
  }

  // Passes over a NaN, which then shows in the sum of exponentials. Starts from
  // the lowest finite float, so that a run of -inf adds zero to that sum.
  template <typename T>
  static JAX_MOE_INLINE float MaxOf(const T* values, int64_t size) {
    const Floats lanes = Reduce(
        values, size, kAheadBytes, -FLT_MAX, [](Floats x) { return x; },
        [](Floats max, Floats x) { return x > max ? x : max; });
    float max = lanes[0];
    for (int lane = 1; lane < kLanes; ++lane)
      max = Max<float>(max, lanes[lane]);
    return max;
  }

  template <typename T, typename Term>
  static JAX_MOE_INLINE float SumOf(const T* values, int64_t size,
                                    int64_t ahead, Term term) {
    return Isa::AddLanes(Reduce(values, size, ahead, 0, term,
                                [](Floats a, Floats b) { return a + b; }));
  }
};

}  // namespace jax_moe::cpu

#endif  // JAX_MOE_CPU_KERNEL_ROW_FUNCTIONS_H_
