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
#include "cpu/kernels.h"
#include "cpu/workspace.h"

namespace jax_moe::cpu {

template <typename Isa>
class RowFunctions {
 public:
  static void AddRows(const Rows<const void>& rows, int count, int coming,
                      int columns, void* out) {
    WithType(rows.dtype, [&]<typename T>(T) {
      const Rows<const void> from = rows;
      ForEachStep<kStep>(columns, [&](int column,
                                      auto left) JAX_MOE_INLINE_LAMBDA {
        for (int row = count; row < count + coming; ++row) {
          JAX_MOE_UNROLL
          for (size_t at = 0; at < kStep * sizeof(T); at += kLineBytes) {
            PrefetchToL2(from.data, from.Offset(row, column) * sizeof(T) + at);
          }
        }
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
        for (int v = 0; v < kChains; v += 2) {
          StorePair<Isa>(static_cast<T*>(out) + column + v * kLanes, sums[v],
                         sums[v + 1], left - v * kLanes, false);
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
      Floats max[1], sum[1];
      Exponentiate(Streams<T, 1>{static_cast<const T*>(row), size, 0}, max, sum,
                   [](int, int64_t, Floats) {});
      return SoftmaxNorm{max[0][0], sum[0][0]};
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

  static void SoftmaxRows(const void* rows, DType dtype, int64_t count,
                          int size, void* out, bool bypass_cache,
                          Workspace& workspace) {
    const int most_streams = size <= kMaxStreamedSoftmax ? kStreams : 1;
    WithType(dtype, [&]<typename T>(T) {
      const bool uncached = bypass_cache &&
                            size * sizeof(T) % kLineBytes == 0 &&
                            reinterpret_cast<uintptr_t>(out) % kLineBytes == 0;
      ForEachRow(static_cast<const T*>(rows), count, size, most_streams,
                 [&](auto streams, int64_t row, int64_t) JAX_MOE_INLINE_LAMBDA {
                   Normalize(streams, static_cast<T*>(out) + row * size,
                             uncached, workspace.sums);
                 });
    });
    if (bypass_cache) Isa::Fence();
  }

  static void SumRows(const void* rows, DType dtype, int64_t count,
                      int64_t size, bool squared, float* out) {
    const auto sum = [&]<typename T>(T, auto term) {
      ForEachRow(static_cast<const T*>(rows), count, size, kStreams,
                 [&]<int kRows>(Streams<T, kRows> streams, int64_t row,
                                int64_t spacing) JAX_MOE_INLINE_LAMBDA {
                   Floats sums[kRows];
                   Reduce(streams, kAheadBytes, Adding{}, sums, term);
                   JAX_MOE_UNROLL
                   for (int i = 0; i < kRows; ++i) {
                     out[row + i * spacing] = sums[i][0];
                   }
                 });
    };
    WithType(dtype, [&](auto type) {
      squared ? sum(type, [](int, int64_t, Floats x) { return x * x; })
              : sum(type, [](int, int64_t, Floats x) { return x; });
    });
  }

 private:
  using Floats = typename Isa::Floats;
  static constexpr int kLanes = Isa::kLanes;
  static constexpr int kChains = 4;  // Hides the latency of an addition.
  static constexpr int kStep = kChains * kLanes;

  // Rows are taken this many at a time, from distant places: memory serves
  // several streams faster than one, and short rows hide each other's latency.
  static constexpr int kStreams = 4;
  static constexpr int kMaxStreamedSoftmax = 16384;
  static_assert(kStreams * kMaxStreamedSoftmax <= kMaxSoftmaxSize &&
                kMaxSoftmaxSize <= kMaxTaskSums);

  template <typename T, int kRows>
  struct Streams {
    const T* first;
    int64_t size;
    int64_t stride;
  };

  struct Adding {
    static constexpr float kIdentity = 0;
    JAX_MOE_INLINE Floats operator()(Floats a, Floats b) const { return a + b; }
  };

  // Passes over a NaN, which then shows in the sum of exponentials. Starts from
  // the lowest finite float, so that a run of -inf adds zero to that sum.
  struct Maximizing {
    static constexpr float kIdentity = -FLT_MAX;
    JAX_MOE_INLINE Floats operator()(Floats max, Floats x) const {
      return x > max ? x : max;
    }
  };

  // Calls body(streams, their first row, the rows from one to the next).
  template <typename T, typename Body>
  static JAX_MOE_INLINE void ForEachRow(const T* rows, int64_t count,
                                        int64_t size, int most_streams,
                                        Body body) {
    // An odd spacing spreads the streams over the cache's sets.
    const int64_t most = most_streams < kStreams ? 0 : count / kStreams;
    const int64_t spacing = most > 64 ? (most - 1) | 1 : most;
    for (int64_t row = 0; row < spacing; ++row) {
      body(Streams<T, kStreams>{rows + row * size, size, spacing * size}, row,
           spacing);
    }
    for (int64_t row = spacing * kStreams; row < count; ++row) {
      body(Streams<T, 1>{rows + row * size, size, 0}, row, 0);
    }
  }

  template <typename T, typename Out, typename Function>
  static JAX_MOE_INLINE void Map(const T* values, int64_t size, Out* out,
                                 Function function) {
    ForEachStep<kLanes>(size, [&](int64_t at, auto left) JAX_MOE_INLINE_LAMBDA {
      Store<Isa>(out + at, function(Load<Isa>(values + at, left)), left);
    });
  }

  // Joins term(row, offset, values) over each row, into every lane of its
  // result. Prefetches `ahead` bytes further on, unless that is zero.
  template <typename T, int kRows, typename Join, typename Term>
  static JAX_MOE_INLINE void Reduce(Streams<T, kRows> rows, int64_t ahead,
                                    Join join, Floats (&results)[kRows],
                                    Term term) {
    const Floats identity = Join::kIdentity - Floats{};
    Floats chains[kRows][2], lanes;
    JAX_MOE_UNROLL
    for (auto& pair : chains) pair[0] = pair[1] = identity;
    for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
    ForEachStep<2 * kLanes>(
        rows.size, [&](int64_t step, auto left) JAX_MOE_INLINE_LAMBDA {
          JAX_MOE_UNROLL
          for (int v = 0; v < 2; ++v) {
            if (!(left > v * kLanes)) break;
            const int64_t at = step + v * kLanes;
            JAX_MOE_UNROLL
            for (int row = 0; row < kRows; ++row) {
              const T* from = rows.first + row * rows.stride + at;
              if (ahead && v * kLanes * sizeof(T) % kLineBytes == 0) {
                PrefetchToL2(from, ahead);
              }
              Floats x = term(row, at, Load<Isa>(from, left - v * kLanes));
              if constexpr (!std::is_same_v<decltype(left), Plenty>) {
                x = lanes < float(left - v * kLanes) ? x : identity;
              }
              chains[row][v] = join(chains[row][v], x);
            }
          }
        });
    JAX_MOE_UNROLL
    for (int row = 0; row < kRows; ++row) {
      results[row] = JoinLanes<Isa>(join(chains[row][0], chains[row][1]), join);
    }
  }

  // Finds each row's norm, and calls keep(row, offset, exponentials).
  template <typename T, int kRows, typename Keep>
  static JAX_MOE_INLINE void Exponentiate(Streams<T, kRows> rows,
                                          Floats (&max)[kRows],
                                          Floats (&sum)[kRows], Keep keep) {
    Reduce(rows, 0, Maximizing{}, max,
           [](int, int64_t, Floats x) { return x; });
    // The next rows arrive while the exponentials are taken.
    Reduce(rows, Max<int64_t>(rows.size * sizeof(T), kAheadBytes), Adding{},
           sum, [&](int row, int64_t at, Floats x) JAX_MOE_INLINE_LAMBDA {
             const Floats power = Math<Isa>::Exp(x - max[row]);
             keep(row, at, power);
             return power;
           });
  }

  template <typename T, int kRows>
  static JAX_MOE_INLINE void Normalize(Streams<T, kRows> rows, T* out,
                                       bool uncached, float* powers) {
    Floats max[kRows], sum[kRows];
    Exponentiate(rows, max, sum, [=](int row, int64_t at, Floats power) {
      Store<Isa>(powers + at * kRows + row * kLanes, power);
    });
    JAX_MOE_UNROLL
    for (int row = 0; row < kRows; ++row, out += rows.stride) {
      const Floats scale = Isa::Reciprocal(sum[row]);
      const auto at = [&](int64_t offset) JAX_MOE_INLINE_LAMBDA {
        return Load<Isa>(powers + offset * kRows + row * kLanes) * scale;
      };
      ForEachStep<2 * kLanes>(rows.size, [&](int64_t step,
                                             auto left) JAX_MOE_INLINE_LAMBDA {
        StorePair<Isa>(out + step, at(step), at(step + kLanes), left, uncached);
      });
    }
  }
};

}  // namespace jax_moe::cpu

#endif  // JAX_MOE_CPU_KERNEL_ROW_FUNCTIONS_H_
