// The grouped GEMM that every operation is a use of.
//
// The weights take the tensor cores' fixed, 64-wide side and the rows take the
// side whose width is free, so a tile is as tall as its group needs, in steps
// of 16 rows, and its height is chosen on the device.

#ifndef JAX_MOE_CUDA_GEMM_H_
#define JAX_MOE_CUDA_GEMM_H_

#include <cstdint>

#include "common/problem.h"
#include "cutlass/fast_math.h"

namespace jax_moe::gpu {

class Chain;
struct Device;

// Which rows meet which matrix. A slot is one of a token's `top_k` choices.
struct Groups {
  ExpertWindow window;  // From a group's number to its matrix.
  int count;
  int rows;
  // Group g has the next sizes[g] rows. Null when nothing was sorted: then row
  // i is slot i and a group of its own, whose number is ids[i].
  const int32_t* sizes;
  const int32_t* ids;
  const int32_t* row_slot;  // Null when rows are not slots, or not sorted.
  const int32_t* slot_row;  // Its inverse; -1 for a slot that no expert holds.
  cutlass::FastDivmod top_k;
};

// Codes of a GEMM's results share a scale in runs of this many.
inline constexpr int kCodeRun = 128;

struct RowSource {
  const void* data;
  int64_t stride;  // In values of the dtype, even for codes.
  bool gather;     // A row is read from its token's place.
  // In the weights' code: gathered rows by EncodeRows, and others by a GEMM.
  bool encoded;
  const float* scales;  // That GEMM's.
};

// What happens to the sums before they are stored.
struct Transform {
  bool gated;  // There are two matrices, gate and up, and one result.
  bool activated;
  Activation activation;
  Bias bias[2];
  // Null, or a factor for each slot: on the sums when `activated`, where it
  // stands for a factor on the input, and otherwise on the biased sums.
  const float* weights;
  WeightsBy weights_by;
};

struct Output {
  void* data;
  int64_t stride;
  int columns;
  bool is_float;    // Whatever the operands are.
  bool scatter;     // A row is written to its token's place.
  bool clear_rest;  // The rows that no group writes become zero.
  // Null, or the results are codes, and these their scales: [runs, rows]. Only
  // for encoded rows.
  float* scales;
};

// A second product, of a GEMM's results, that each tile takes as soon as it has
// them.
struct Sequel {
  Matrices weights;
  bool transposed;
  const float* factors;  // As `Transform::weights`, which is then null.
  // No data for no sequel. Where a row's results span several tiles, each block
  // of kBlockColumns gives a float32 part of the sums: [rows, blocks, stride].
  Output output;
};

struct Gemm {
  JAX_MOE_INLINE bool quantized() const { return encodings[0].quantized(); }

  // Of the unit that the weights' strides are in.
  JAX_MOE_INLINE int WeightUnitBytes() const {
    return quantized() ? 1 : SizeOf(dtype);
  }

  DType dtype;
  bool transposed;
  bool full_precision;
  int depth;
  Groups groups;
  RowSource rows;
  Matrices weights[2];
  Encoding encodings[2];  // Quantized weights count as transposed.
  Transform transform;
  Output output;
  Sequel sequel;
  // The previous kernel wrote `groups`. Otherwise weights are fetched while it
  // runs, and only the rows wait for it.
  bool await_groups;
  // Zero when `groups` is ready; blocks claim tiles by counting it up. Null
  // deals the tiles out in turn.
  int32_t* tile_counter;
};

// A tile is multiplied in one or more passes, side by side. Several passes
// share the cost of finding the tile and listing its rows.
struct Tiling {
  // The product is exact: rows / 16 is below 2^27 and the divisor below 2^4.
  JAX_MOE_INLINE unsigned RowTiles(unsigned group_rows) const {
    return uint64_t{(group_rows + rows - 1) / 16 * 2} * inverse_chunks >> 32;
  }

  int rows;  // The most in a tile; a multiple of 16.
  int pass_columns;
  int columns;
  cutlass::FastDivmod column_tiles;
  uint32_t inverse_chunks;  // 2^31 / (rows / 16), rounded up.
};

inline Tiling TilingOf(int rows, int pass_columns, int passes, int columns) {
  return {rows, pass_columns, pass_columns * passes,
          CeilDiv(columns, pass_columns * passes),
          CeilDiv(1u << 31, rows / 16)};
}

// For passes of `steps` steps each, `count` in all, on `blocks` blocks at a
// time.
int PassesPerTile(int steps, int64_t count, int64_t blocks);

// The mean height of a group, were every group in use.
int RowsPerGroup(const Groups& groups);

// No grouping has more tiles than this.
int MaxTiles(const Gemm& gemm, const Tiling& tiling);

// As many blocks as could find work, counting rows to clear.
int64_t UsefulBlocks(const Gemm& gemm, const Tiling& tiling);

// Whether a GEMM of one-row groups may leave parts of a sequel with these
// weights.
bool CanLeaveParts(const Device& device, const Gemm& gemm,
                   const Matrices& weights);

// Whether the GEMM would be faster on encoded rows, and could take them.
bool PrefersEncodedRows(const Device& device, const Gemm& gemm);

void RunGemm(Chain& chain, const Gemm& gemm);

// The rows of `second` are the results of `first`.
void RunGemms(Chain& chain, Gemm first, const Gemm& second);

}  // namespace jax_moe::gpu

#endif  // JAX_MOE_CUDA_GEMM_H_
