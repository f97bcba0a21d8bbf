// Cuts the groups into tiles, on the device.

#ifndef JAX_MOE_CUDA_TILES_CUH_
#define JAX_MOE_CUDA_TILES_CUH_

#include <cstddef>
#include <cstdint>

#include "common/problem.h"
#include "cuda/gemm.h"
#include "cuda/warp.cuh"

namespace jax_moe::gpu {

inline constexpr int kChunkRows = 16;     // Tiles grow by this many rows.
inline constexpr int kBlockColumns = 64;  // Output columns of one weight block.
inline constexpr int kLineBytes = 128;  // One row of a block in shared memory.
inline constexpr int kBlockBytes = kBlockColumns * kLineBytes;

inline constexpr int kSwizzleBytes = 8 * kLineBytes;  // Its period.

// Where 16-byte pack `pack` of a line lies, under TMA's 128-byte swizzle.
__device__ __forceinline__ int Swizzled(int line, int pack) {
  return line * kLineBytes + ((pack ^ (line & 7)) << 4);
}

struct alignas(16) Tile {
  int matrix;
  int row;
  int rows;  // Zero for a tile with nothing to do.
  int column;
};

inline constexpr int kListedRun = 4;

// A tile's rows, in shared memory. The last is repeated to the end of its run.
struct TileRows {
  int* tokens;
  float* factors;
};

// The row that holds `slot`, or -1.
__device__ __forceinline__ int RowOfSlot(const Groups& groups,
                                         const HeldExperts& held, int slot) {
  if (groups.sizes) return groups.slot_row[slot];
  return held.Find(groups.ids[slot]) >= 0 ? slot : -1;
}

// Cuts `rows` rows into tiles of even height and returns tile `index` of them.
// Tiles that run together form a near-square panel, so they share both weights
// and rows in L2.
__device__ __forceinline__ Tile TileOfGroup(const Tiling& tiling,
                                            unsigned column_tiles,
                                            unsigned rows, unsigned index) {
  constexpr unsigned kPanelRowTiles = 12;
  if (rows <= tiling.rows)
    return {0, 0, static_cast<int>(rows),
            static_cast<int>(index * tiling.columns)};
  const unsigned row_tiles = tiling.RowTiles(rows);
  const unsigned panel =
      index / (kPanelRowTiles * column_tiles) * kPanelRowTiles;
  const unsigned height = min(kPanelRowTiles, row_tiles - panel);
  index -= panel * column_tiles;
  const unsigned row_tile = panel + index % height;
  const unsigned chunks = CeilDiv(rows, kChunkRows);
  const unsigned each = chunks / row_tiles, taller = chunks % row_tiles;
  const unsigned row = (row_tile * each + min(row_tile, taller)) * kChunkRows;
  return {.row = static_cast<int>(row),
          .rows = static_cast<int>(
              min((each + (row_tile < taller)) * kChunkRows, rows - row)),
          .column = static_cast<int>(index / height * tiling.columns)};
}

// Finds tiles by number, with no table: a whole warp walks the group sizes, up
// to 256 at a time, and keeps its place between calls.
class TileCursor {
 public:
  // A group, and the rows and row tiles before it.
  struct Place {
    unsigned group, row, row_tile;
  };

  __device__ __forceinline__ TileCursor(const Groups& groups,
                                        const Tiling& tiling, Place start = {})
      : place(start), groups_(groups), tiling_(tiling), held_(groups.window) {}

  // False past the last tile. `index` never falls from one call to the next.
  __device__ __forceinline__ bool Find(unsigned index, Tile& tile) {
    const unsigned row_tile = tiling_.column_tiles.div(index);
    if (!groups_.sizes) {
      if (row_tile >= groups_.rows) return false;
      expert_ = held_.Find(groups_.ids[row_tile]);
      tile = {held_.Matrix(expert_), static_cast<int>(row_tile), expert_ >= 0,
              static_cast<int>(index - row_tile * tiling_.column_tiles) *
                  tiling_.columns};
      return true;
    }
    if (groups_.count <= kWarpSize) return Walk<1>(index, row_tile, tile);
    return Walk<8>(index, row_tile, tile);
  }

  // Fills in the rows of the tile just found, as far as `gemm` needs them.
  // Tokens are counted in steps of `token_step`.
  __device__ __forceinline__ void ListRows(const Gemm& gemm, const Tile& tile,
                                           const TileRows& rows,
                                           unsigned token_step = 1) const {
    const Transform& transform = gemm.transform;
    const float* factors =
        transform.weights ? transform.weights : gemm.sequel.factors;
    if (!gemm.rows.gather && !gemm.output.scatter && !factors) return;
#pragma unroll 2
    for (int i = Lane(); i < RoundUp<unsigned>(tile.rows, kListedRun);
         i += kWarpSize) {
      const unsigned slot =
          groups_.sizes ? groups_.row_slot[tile.row + min(i, tile.rows - 1)]
                        : tile.row;
      rows.tokens[i] = groups_.top_k.div(slot) * token_step;
      if (factors)
        rows.factors[i] =
            WeightOf(factors, transform.weights_by, slot, expert_);
    }
  }

  Place place;

 private:
  // Each lane takes a run of kRun groups. Sums of rows stop at the last row.
  template <int kRun>
  __device__ __forceinline__ bool Walk(unsigned index, unsigned row_tile,
                                       Tile& tile) {
    const unsigned last = groups_.rows;
    const auto add_rows = [last](unsigned a, unsigned b) {
      return min(a + b, last);
    };
    for (; place.group < groups_.count; place.group += kRun * kWarpSize) {
      const unsigned first = place.group + Lane() * kRun;
      unsigned sizes[kRun], rows = 0;
#pragma unroll
      for (int i = 0; i < kRun; ++i)
        sizes[i] =
            first + i < groups_.count ? max(groups_.sizes[first + i], 0) : 0;
#pragma unroll
      for (int i = 0; i < kRun; ++i) rows = add_rows(rows, sizes[i]);
      const unsigned end = add_rows(place.row, ScanLanes(rows, add_rows));
      const unsigned previous = __shfl_up_sync(kAllLanes, end, 1),
                     begin = Lane() ? previous : place.row;
      const auto tiles_of = [&](int i) {
        return held_.Find(first + i) >= 0 ? tiling_.RowTiles(sizes[i]) : 0;
      };
      unsigned tiles = 0;
#pragma unroll
      for (unsigned i = 0, row = begin; i < kRun; row += sizes[i++]) {
        sizes[i] = min(sizes[i], last - row);
        tiles += tiles_of(i);
      }
      const unsigned tiles_end = place.row_tile + ScanLanes(tiles, Sum());
      const unsigned past = __ballot_sync(kAllLanes, row_tile < tiles_end);
      if (!past) {
        place.row = FromLane(kWarpSize - 1, end),
        place.row_tile = FromLane(kWarpSize - 1, tiles_end);
        continue;
      }
      // The last group of the run that starts at or before the tile.
      unsigned group = first, size = sizes[0], row = begin,
               before = tiles_end - tiles;
#pragma unroll
      for (unsigned i = 1, next = before; i < kRun; ++i) {
        next += tiles_of(i - 1);
        if (next <= row_tile)
          group = first + i, row += size, size = sizes[i], before = next;
      }
      const int owner = __ffs(past) - 1;
      tile =
          TileOfGroup(tiling_, tiling_.column_tiles, FromLane(owner, size),
                      index - FromLane(owner, before) * tiling_.column_tiles);
      tile.row += FromLane(owner, row);
      expert_ = held_.Find(FromLane(owner, group));
      tile.matrix = held_.Matrix(expert_);
      return true;
    }
    return false;
  }

  const Groups& groups_;
  const Tiling& tiling_;
  const HeldExperts held_;
  int expert_ = 0;
};

}  // namespace jax_moe::gpu

#endif  // JAX_MOE_CUDA_TILES_CUH_
