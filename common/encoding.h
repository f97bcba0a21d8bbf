// How quantized weights are stored. A matrix is [out, in] codes, and a weight
// is its code's value times the scale of its block. Last blocks may be partial.

#ifndef JAX_MOE_COMMON_ENCODING_H_
#define JAX_MOE_COMMON_ENCODING_H_

#include <cstdint>

#include "common/portability.h"

namespace jax_moe {

// The values are the handlers' integer attributes. 4-bit codes lie two in a
// byte, the low half first, and each row starts on a byte.
enum class Code : int32_t {
  kInt8,
  kE4M3,  // No infinities; NaN has all seven low bits set.
  kInt4,  // The value plus 8.
  kE2M1
};

JAX_MOE_INLINE constexpr int BitsOf(Code code) {
  return code == Code::kInt8 || code == Code::kE4M3 ? 8 : 4;
}

JAX_MOE_INLINE constexpr int64_t BytesOf(Code code, int64_t count) {
  return CeilDiv(count * BitsOf(code), 8);
}

// The first three are DType's. An E8M0 byte b is 2^(b - 127), or NaN for 255.
enum class ScaleType : int32_t { kBF16, kF16, kF32, kE8M0 };

JAX_MOE_INLINE constexpr int SizeOf(ScaleType type) {
  return type == ScaleType::kF32 ? 4 : type == ScaleType::kE8M0 ? 1 : 2;
}

// The shift of a block that spans any row.
inline constexpr int kWholeRowShift = 31;

// Goes with a stack of matrices, whose strides are then in bytes.
struct Encoding {
  JAX_MOE_INLINE bool quantized() const { return scales != nullptr; }

  // The index of the first scale of one of the first matrix's `out` rows.
  JAX_MOE_INLINE int64_t ScaleRow(int64_t row) const {
    return ((first_row + row) >> out_shift) * row_stride;
  }

  JAX_MOE_INLINE const void* ScaleAt(int64_t index) const {
    return static_cast<const char*>(scales) + index * SizeOf(scale_type);
  }

  const void* scales;  // Null for plain weights.
  Code code;
  ScaleType scale_type;
  // A block is 2^out_shift by 2^in_shift, and at least 32 long; with 8-bit
  // codes, at least 64.
  int out_shift;
  int in_shift;
  int64_t matrix_stride;  // In scales.
  int64_t row_stride;
  int64_t first_row;  // Where the matrices start in those that have the scales.
};

}  // namespace jax_moe

#endif  // JAX_MOE_COMMON_ENCODING_H_
