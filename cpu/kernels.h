// The functions that are compiled once per instruction set. Everything else in
// the backend is compiled for the baseline and reaches them through this table.

#ifndef JAX_MOE_CPU_KERNELS_H_
#define JAX_MOE_CPU_KERNELS_H_

#include <cstdint>

#include "common/problem.h"
#include "common/routing.h"
#include "cpu/gemm.h"
#include "cpu/workspace.h"

namespace jax_moe::cpu {

// A row's exponentials then take half of a 2 MiB L2.
inline constexpr int kMaxSoftmaxSize = 1 << 18;

struct Kernels {
  // Whether `multiply` takes this product with `round_rows`, and gains by it.
  bool (*rounds_rows)(const Gemm& gemm);

  void (*multiply)(const Task& task, TaskQueue& queue, Workspace& workspace);

  // Adds up `parts` partial sums that lie `stride` floats apart, starting at
  // `task.partial`, and runs the epilogue on them.
  void (*finish_parts)(const Task& task, int parts, int64_t stride);

  // out = the sum of the first `count` of `rows`, in their order. Fetches the
  // `coming` rows after those.
  void (*add_rows)(const Rows<const void>& rows, int count, int coming,
                   int columns, void* out);

  // Functions of one row of `size` values.
  void (*widen)(const void* row, DType dtype, int64_t size, float* out);
  SoftmaxNorm (*softmax_norm)(const void* row, DType dtype, int64_t size);
  void (*softmax)(const void* row, DType dtype, int64_t size, SoftmaxNorm norm,
                  void* out);

  // Functions of `count` rows of `size` values that follow one another. A row's
  // result does not depend on the others. A softmax needs a `size` of at most
  // kMaxSoftmaxSize.
  void (*softmax_rows)(const void* rows, DType dtype, int64_t count, int size,
                       void* out, bool bypass_cache, Workspace& workspace);
  void (*sum_rows)(const void* rows, DType dtype, int64_t count, int64_t size,
                   bool squared, float* out);
};

extern const Kernels kPortableKernels;
extern const Kernels kAmxModelKernels;
#ifdef __x86_64__
extern const Kernels kAvx2Kernels;
extern const Kernels kAvx512Kernels;
extern const Kernels kAvx512Bf16Kernels;
extern const Kernels kAmxKernels;
#endif

}  // namespace jax_moe::cpu

#endif  // JAX_MOE_CPU_KERNELS_H_
