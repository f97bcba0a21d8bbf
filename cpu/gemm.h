// The unit of work of the CPU's one GEMM core: a matrix product with a row
// source, a weight source and an epilogue. Strides are in elements.

#ifndef JAX_MOE_CPU_GEMM_H_
#define JAX_MOE_CPU_GEMM_H_

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "common/encoding.h"
#include "common/portability.h"
#include "common/problem.h"

namespace jax_moe::cpu {

template <typename Void>
JAX_MOE_INLINE Void* Advance(Void* data, DType dtype, int64_t elements) {
  using Byte =
      std::conditional_t<std::is_const_v<Void>, const std::byte, std::byte>;
  return static_cast<Byte*>(data) + elements * SizeOf(dtype);
}

// Consecutive rows of an array, or with `index` the rows that it lists.
template <typename Void>
struct Rows {
  Void* data;
  DType dtype;
  int64_t stride;
  const int32_t* index = nullptr;

  JAX_MOE_INLINE int64_t Offset(int64_t row, int64_t column) const {
    return (index ? index[row] : row) * stride + column;
  }

  JAX_MOE_INLINE Void* At(int64_t row, int64_t column) const {
    return Advance(data, dtype, Offset(row, column));
  }
};

// One matrix, or a gate and an up matrix that multiply the same rows. They have
// the rows' dtype and are [k, n], or [n, k] when transposed. Quantized ones are
// transposed, and have their stride in bytes.
struct Weights {
  const void* data[2];
  int64_t stride;
  bool transposed;
  Encoding encodings[2] = {};

  JAX_MOE_INLINE bool quantized() const { return encodings[0].quantized(); }

  // Of one weight, beside rows of `dtype`.
  JAX_MOE_INLINE int Bits(DType dtype) const {
    return quantized() ? BitsOf(encodings[0].code) : 8 * SizeOf(dtype);
  }

  JAX_MOE_INLINE int matrices() const { return data[1] ? 2 : 1; }

  JAX_MOE_INLINE int64_t Offset(int64_t k, int64_t column) const {
    return transposed ? column * stride + k : k * stride + column;
  }

  JAX_MOE_INLINE const void* At(int matrix, DType dtype, int64_t k,
                                int64_t column) const {
    if (!quantized()) return Advance(data[matrix], dtype, Offset(k, column));
    return static_cast<const std::byte*>(data[matrix]) +
           Offset(BytesOf(encodings[0].code, k), column);
  }
};

// One matrix of a stack, from `column` on.
inline Weights MatrixOf(const Matrices& stack, Encoding encoding, DType dtype,
                        bool transposed, int64_t matrix, int column = 0) {
  const int64_t offset = matrix * stack.matrix_stride;
  const void* data = static_cast<const std::byte*>(stack.data) +
                     offset * (encoding.quantized() ? 1 : SizeOf(dtype));
  if (encoding.quantized()) {
    encoding.scales = encoding.ScaleAt(matrix * encoding.matrix_stride);
    encoding.first_row += column;
  }
  Weights weights = {
      {data}, stack.row_stride, transposed || encoding.quantized(), {encoding}};
  weights.data[0] = weights.At(0, dtype, 0, column);
  return weights;
}

// out = scale_after * activation(scale_before * sums + bias), where a null
// member skips its step. Scales have one value a row.
struct Epilogue {
  Rows<void> out;
  const float* scale_before = nullptr;
  Bias bias[2] = {};
  const Activation* activation = nullptr;  // Needed with two matrices.
  const float* scale_after = nullptr;
  bool bypass_cache = false;  // For more than kMaxCachedBytes of results.
};

// More than this will not stay in the cores' own caches until it is read.
inline constexpr int kMaxCachedBytes = 8 << 20;

// [m, k] times [k, n].
struct Gemm {
  int64_t m;
  int n;
  int k;
  Rows<const void> rows;
  Weights weights;
  Epilogue epilogue;
  // Rounds the rows to bytes, and multiplies integers. See
  // Kernels::rounds_rows.
  bool round_rows = false;
  int after = -1;  // An earlier gemm of the group that writes `rows`, in order.
  int node = 0;    // That holds the weights; the same as that of `after`.
};

// The kernels work on panels of this many columns: two AMX tiles, and one cache
// line of 16-bit weights or results.
inline constexpr int kPanelColumns = 32;

// Limits of a task, which size a thread's workspace. Sums are counted on whole
// panels and with rows rounded up to kRowMultiple.
inline constexpr int kRowMultiple = 32;
inline constexpr int kMaxTaskRows = 384;
inline constexpr int kMaxTaskSums = 1 << 19;

// A task packs its rows at once if they take no more than this much of a 2 MiB
// L2, with their depth rounded up to the deepest panel's.
inline constexpr int kMaxPackedBytes = 5 << 18;
inline constexpr int kMaxPanelDepth = 512;

// One thread's piece of a product.
struct Task {
  const Gemm* gemm;
  int64_t first_row;
  int rows;
  int first_column;
  int columns;
  int first_k;
  int depth;
  // Where a task that covers only part of k leaves its sums, as
  // [panel][matrix][row][kPanelColumns]. Null when it runs the epilogue.
  float* partial;
  bool previewed;  // By the thread's previous task.
};

// Where a thread's tasks come from.
class TaskQueue {
 public:
  // Takes the thread's next task early, so that the present one can start to
  // fetch its operands. Null if none is left. At most once in a task.
  virtual const Task* Preview() = 0;

 protected:
  ~TaskQueue() = default;
};

}  // namespace jax_moe::cpu

#endif  // JAX_MOE_CPU_GEMM_H_
