// Rows of 16-bit values rounded to 8-bit codes, with a scale a row.

#ifndef JAX_MOE_CUDA_ROW_CODES_H_
#define JAX_MOE_CUDA_ROW_CODES_H_

#include <cstddef>
#include <cstdint>

#include "common/problem.h"

namespace jax_moe::gpu {

class Chain;

// A row keeps its room. Its codes come first, and its scale takes the last four
// bytes. `stride` is in 16-bit values.
JAX_MOE_INLINE const float* RowScale(const void* rows, int64_t stride,
                                     int64_t row) {
  return static_cast<const float*>(rows) + (row + 1) * (stride / 2) - 1;
}

// Rows are dense, and aligned to 16 bytes.
struct RowCoding {
  DType dtype;
  Code code;
  const void* source;
  void* target;
  int64_t rows;
  int width;
};

bool CanEncodeRows(int width);

// Runs beside the previous kernel, which must not write the source.
void EncodeRows(Chain& chain, const RowCoding& coding);

}  // namespace jax_moe::gpu

#endif  // JAX_MOE_CUDA_ROW_CODES_H_
