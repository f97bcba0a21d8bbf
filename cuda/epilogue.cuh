// From a warp's sums to the output. Every kernel ends here.

#ifndef JAX_MOE_CUDA_EPILOGUE_CUH_
#define JAX_MOE_CUDA_EPILOGUE_CUH_

#include <cstddef>
#include <cstdint>

#include "common/activation.h"
#include "cuda/elements.cuh"
#include "cuda/gemm.h"
#include "cuda/tiles.cuh"

namespace jax_moe::gpu {

inline constexpr int kWarpColumns = 16;
inline constexpr int kGroupThreads = 4 * kWarpSize;  // Four warps span a block.

// Where a chunk's values lie when it is a thread's share of 16 columns by 16
// rows, as the tensor cores leave it.
struct FragmentLayout {
  __device__ __forceinline__ static int Column(int i) {
    return Lane() / 4 + (i & 2) * 4;
  }
  __device__ __forceinline__ static int Row(int i) {
    return Lane() % 4 * 2 + (i & 1) + (i & 4) * 2;
  }
};

struct Chunk {
  static constexpr int kSize = 8;

  template <typename Function>
  __device__ __forceinline__ static Chunk Of(Function function) {
    Chunk chunk;
#pragma unroll
    for (int i = 0; i < kSize; ++i) chunk.at[i] = function(i);
    return chunk;
  }

  __device__ __forceinline__ Chunk operator*(const Chunk& other) const {
    return Of([&](int i) { return at[i] * other.at[i]; });
  }
  __device__ __forceinline__ Chunk operator*(float factor) const {
    return Of([&](int i) { return at[i] * factor; });
  }
  __device__ __forceinline__ Chunk operator+(float term) const {
    return Of([&](int i) { return at[i] + term; });
  }

  float at[kSize];
};

struct ChunkMath {
  __device__ __forceinline__ static Chunk Sigmoid(const Chunk& x) {
    return Chunk::Of([&](int i) {
      float y = x.at[i] * -1.4426950409f;
      asm("ex2.approx.ftz.f32 %0, %0; add.f32 %0, %0, 1.0; rcp.approx.ftz.f32 "
          "%0, %0;"
          : "+f"(y));
      return y;
    });
  }
  __device__ __forceinline__ static Chunk NormalCdf(const Chunk& x) {
    return Chunk::Of(
        [&](int i) { return 0.5f + 0.5f * erff(x.at[i] * 0.7071067812f); });
  }
  __device__ __forceinline__ static Chunk AtMost(const Chunk& x, float bound) {
    return Chunk::Of([&](int i) {
      float y = x.at[i];
      asm("min.NaN.f32 %0, %0, %1;" : "+f"(y) : "f"(bound));
      return y;
    });
  }
  __device__ __forceinline__ static Chunk AtLeast(const Chunk& x, float bound) {
    return Chunk::Of([&](int i) {
      float y = x.at[i];
      asm("max.NaN.f32 %0, %0, %1;" : "+f"(y) : "f"(bound));
      return y;
    });
  }
};

// For an activation with no limit. The unit that takes exponentials and
// reciprocals sets the pace, so two columns of a row share one reciprocal.
struct UnlimitedMath : ChunkMath {
  __device__ __forceinline__ static Chunk Sigmoid(const Chunk& x) {
    const Chunk divisors = Chunk::Of([&](int i) {
      float y = x.at[i] * -1.4426950409f;
      asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(y));
      return fminf(y + 1, 0x1p63f);
    });
    return Chunk::Of([&](int i) {
      float y = divisors.at[i & ~2] * divisors.at[i | 2];
      asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(y));
      return y * divisors.at[i ^ 2];
    });
  }
  __device__ __forceinline__ static Chunk AtMost(const Chunk& x, float) {
    return x;
  }
  __device__ __forceinline__ static Chunk AtLeast(const Chunk& x, float) {
    return x;
  }
};

// A warp's sums for two weight blocks: gate and up, or two runs of columns.
template <int kChunks>
struct Sums {
  // Visits the chunks that hold one of `rows` rows. Unrolled, since registers
  // have no run-time index.
  template <typename Function>
  __device__ __forceinline__ static void ForChunks(int rows,
                                                   Function function) {
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      if (chunk * kChunkRows >= rows) break;
      function(chunk);
    }
  }

  Chunk block[2][kChunks];
};

// Where a warp's sums belong.
struct Placement {
  Tile tile;
  TileRows rows;
  int column[2];  // The warp's first, in each block.
};

template <typename Layout, int kChunks>
__device__ __forceinline__ void ApplyFactors(const float* of_rows, int rows,
                                             Sums<kChunks>& sums) {
  sums.ForChunks(rows, [&](int chunk) {
    const Chunk factors = Chunk::Of(
        [&](int i) { return of_rows[chunk * kChunkRows + Layout::Row(i)]; });
    sums.block[0][chunk] = sums.block[0][chunk] * factors;
    sums.block[1][chunk] = sums.block[1][chunk] * factors;
  });
}

// A gated result ends up in block 0.
template <typename Layout, int kChunks>
__device__ __forceinline__ void ApplyTransform(const Transform& transform,
                                               int columns,
                                               const Placement& place,
                                               Sums<kChunks>& sums) {
  const int rows = place.tile.rows;
  if (transform.weights && transform.activated)
    ApplyFactors<Layout>(place.rows.factors, rows, sums);
#pragma unroll
  for (int block = 0; block < 2; ++block) {
    const Bias& bias = transform.bias[block && transform.gated];
    if (!bias.data) continue;
    const Chunk terms = Chunk::Of([&](int i) {
      const int column =
          min(place.column[block] + Layout::Column(i), columns - 1);
      return LoadFloat(bias.data, bias.dtype,
                       int64_t{place.tile.matrix} * columns + column);
    });
    sums.ForChunks(rows, [&](int chunk) {
      Chunk& sum = sums.block[block][chunk];
      sum = Chunk::Of([&](int i) { return sum.at[i] + terms.at[i]; });
    });
  }
  if (transform.weights && !transform.activated)
    ApplyFactors<Layout>(place.rows.factors, rows, sums);
  if (!transform.activated) return;

  const auto gate = [&]<typename Math>(Math, const Activation& activation) {
    sums.ForChunks(rows, [&](int chunk) {
      sums.block[0][chunk] = ActivateGated<Math>(
          activation, sums.block[0][chunk], sums.block[1][chunk]);
    });
  };
  const Activation& f = transform.activation;
  // Straight-line code for the usual kind.
  const bool swiglu = transform.gated && f.kind == ActivationKind::kSilu;
  if (swiglu && f.alpha == 1 && f.limit == INFINITY && f.up_offset == 0) {
    gate(UnlimitedMath(), {ActivationKind::kSilu, 1, INFINITY, -0.0f});
  } else if (swiglu) {
    gate(ChunkMath(), {ActivationKind::kSilu, f.alpha, f.limit, f.up_offset});
  } else if (transform.gated) {
    gate(ChunkMath(), f);
  } else {
    sums.ForChunks(rows, [&](int chunk) {
      sums.block[0][chunk] =
          ActivateUngated<ChunkMath>(f, sums.block[0][chunk]);
      sums.block[1][chunk] =
          ActivateUngated<ChunkMath>(f, sums.block[1][chunk]);
    });
  }
}

template <typename T>
__device__ __forceinline__ T* OutputRow(const Output& output,
                                        const Placement& place, int row) {
  return InGlobal(static_cast<T*>(output.data) + (output.scatter
                                                      ? place.rows.tokens[row]
                                                      : place.tile.row + row) *
                                                     output.stride);
}

// Straight from registers, eight lanes to a run of columns: for floats, which
// then fill a sector, and for tiles of kMaxRows rows too few to be worth
// staging.
template <typename T, int kMaxRows, int kChunks>
__device__ __forceinline__ void StoreDirectly(const Output& output,
                                              const Placement& place,
                                              int blocks,
                                              const Sums<kChunks>& sums) {
  sums.ForChunks(place.tile.rows, [&](int chunk) {
    if (chunk * kChunkRows >= kMaxRows) return;
#pragma unroll
    for (int i : {0, 1, 4, 5}) {
      if (i >= 4 && kMaxRows <= 8) break;
      const int row = chunk * kChunkRows + FragmentLayout::Row(i);
      if (row >= place.tile.rows) continue;
      T* target = OutputRow<T>(output, place, row);
#pragma unroll
      for (int block = 0; block < 2; ++block) {
#pragma unroll
        for (int j : {i, i + 2}) {
          const int column = place.column[block] + FragmentLayout::Column(j);
          if (block < blocks && column < output.columns)
            target[column] = sums.block[block][chunk].at[j];
        }
      }
    }
  });
}

// Rounds one block's sums into `staging`, a swizzled line for each row.
// `Transposer::Store` writes four 8x8 matrices: see FragmentLayout for their
// order.
template <typename T, typename Transposer, int kChunks>
__device__ __forceinline__ void StageBlock(const Chunk (&block)[kChunks],
                                           int rows, std::byte* staging) {
  const int pack = threadIdx.x % kGroupThreads / kWarpSize * 2;
  Sums<kChunks>::ForChunks(rows, [&](int chunk) {
    uint32_t pairs[4];
#pragma unroll
    for (int i = 0; i < 4; ++i)
      pairs[i] =
          RoundPair<T>(block[chunk].at[2 * i], block[chunk].at[2 * i + 1]);
    Transposer::Store(pairs, staging + chunk * kChunkRows * kLineBytes, pack);
  });
}

// Four warps copy the staged rows from `first_row` on, a line to eight lanes.
template <typename T>
__device__ __forceinline__ void CopyStaged(const Output& output,
                                           const Placement& place,
                                           int first_column, int first_row,
                                           const std::byte* staging) {
  const int thread = threadIdx.x % kGroupThreads, pack = thread % 8;
  const int column = first_column + pack * Pack<T>::kSize;
  const int count = output.columns - column;
  const auto copy = [&](auto store) {
#pragma unroll 4
    for (int row = first_row + thread / 8; row < place.tile.rows;
         row += kGroupThreads / 8) {
      store(Pack<T>::Load(staging + Swizzled(row, pack)),
            OutputRow<T>(output, place, row) + column);
    }
  };
  if (count >= Pack<T>::kSize &&
      IsPackAligned(output.data, output.stride * sizeof(T))) {
    copy([](const Pack<T>& values, T* target) { values.Store(target); });
  } else if (count > 0) {
    copy([&](const Pack<T>& values, T* target) {
      values.StoreEach(target, count);
    });
  }
}

}  // namespace jax_moe::gpu

#endif  // JAX_MOE_CUDA_EPILOGUE_CUH_
