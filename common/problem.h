// What the handlers ask of a backend. Arrays are dense and row-major, and every
// pointer is to the backend's own memory. Shapes have been checked; the values
// behind the pointers (ids, offsets, the layer) have not.

#ifndef JAX_MOE_COMMON_PROBLEM_H_
#define JAX_MOE_COMMON_PROBLEM_H_

#include <cstdint>
#include <vector>

#include "common/encoding.h"
#include "common/portability.h"

namespace jax_moe {

// Bounds a routing table, which the GPU keeps in shared memory.
inline constexpr int kMaxExperts = 16384;

enum class DType : int32_t { kBF16, kF16, kF32 };

JAX_MOE_INLINE constexpr int SizeOf(DType dtype) {
  return dtype == DType::kF32 ? 4 : 2;
}

// These enums' values are the handlers' integer attributes.
enum class Score : int32_t { kSoftmax, kSigmoid, kSqrtSoftplus };
enum class GroupScore : int32_t { kTop2, kMax };
enum class ActivationKind : int32_t {
  kSilu,
  kGelu,
  kGeluTanh,
  kRelu,
  kRelu2,
  kIdentity
};

struct RouteProblem {
  DType dtype;
  int64_t tokens;
  int experts;
  int top_k;
  Score score;
  bool renormalize;
  float scale;
  int num_groups;  // Divides `experts`.
  int top_groups;  // These hold at least `top_k` experts.
  GroupScore group_score;
  const void* logits;  // [tokens, experts]
  const float* bias;   // [experts], or null.
  int32_t* ids;        // [tokens, top_k]
  float* weights;      // [tokens, top_k]
};

struct Activation {
  ActivationKind kind;
  float alpha;
  float limit;  // Infinity for none.
  float up_offset;
};

// A stack of weight matrices, each [in, out], or [out, in] when the problem is
// transposed. Strides are in elements; they exceed the dense ones when the
// stack is one half of a fused gate-and-up array.
struct Matrices {
  const void* data;
  int64_t matrix_stride;
  int64_t row_stride;
};

// One row of `out` values for each matrix of a stack; null for none.
struct Bias {
  const void* data;
  DType dtype;
};

// All that the size of a layer's scratch may depend on. Executables are cached
// and exported with that size, so it cannot depend on the machine.
struct MoeShape {
  DType dtype;
  int64_t tokens;  // tokens * top_k fits an int32.
  int top_k;
  int experts;
  int hidden;        // Width of x.
  int intermediate;  // Width of the activations.
  int output;        // Width of y.
  bool gated;
};

// What a layer's weights are indexed by: [tokens, top_k], [experts] or [].
enum class WeightsBy : int32_t { kSlot, kExpert, kNothing };

JAX_MOE_INLINE float WeightOf(const float* weights, WeightsBy by, int64_t slot,
                              int expert) {
  return weights[by == WeightsBy::kSlot     ? slot
                 : by == WeightsBy::kExpert ? expert
                                            : 0];
}

struct MoeProblem {
  MoeShape shape;
  bool transposed;
  bool weight_on_input;
  bool full_precision;  // float32 may not be multiplied as TF32.
  Activation activation;
  int layers;
  Matrices gate, up, down;  // layers * experts matrices each.
  Bias gate_bias, up_bias, down_bias;
  const int32_t* expert_offset;  // Null for 0.
  const int32_t* layer;          // Null for 0.
  const void* x;                 // [tokens, hidden]
  const int32_t* ids;            // [tokens, top_k]
  const float* weights;          // Read with WeightOf.
  void* y;                       // [tokens, output]
  WeightsBy weights_by;
  // Quantized matrices are [out, in], whatever `transposed` says. Gate and up
  // are both plain or have the same code.
  Encoding gate_encoding = {}, up_encoding = {}, down_encoding = {};
  // Kernels may round the inputs of quantized matrices to 8 bits, with scales
  // of a token or of blocks of one, where that is faster.
  bool quantize_activations = false;
};

// How the products of `ragged_dot` and `grouped_gemm` are taken.
struct ProductOptions {
  DType dtype;
  DType out_dtype;  // `dtype` or float32.
  bool transposed;
  bool full_precision;
};

// Group g has the next max(group_sizes[g], 0) rows, cut at the last row, and is
// multiplied by matrix g - group_offset. Rows with no matrix become zero.
struct RaggedDotProblem {
  ProductOptions options;
  int rows;
  int in;
  int out;
  int groups;
  int matrices;
  const void* lhs;  // [rows, in]
  Matrices rhs;
  const int32_t* group_sizes;   // [groups]
  const int32_t* group_offset;  // Null for 0.
  void* result;                 // [rows, out]
  Encoding rhs_encoding = {};
};

struct Product {
  const void* lhs;  // [rows, in]
  const void* rhs;  // [in, out], or [out, in] when transposed.
  void* result;     // [rows, out]
  int rows;
  int in;
  int out;
};

struct GroupedGemmProblem {
  ProductOptions options;
  std::vector<Product> products;  // None has a size of zero.
};

enum class Reduction : int32_t { kSoftmax, kSum, kSumOfSquares };

struct RowProblem {
  Reduction reduction;
  DType dtype;
  int64_t rows;
  int64_t length;
  const void* x;  // [rows, length]
  void* y;        // Softmax: as x. Sums: float32 [rows].
};

// The part of the id space that a stack of layers * experts matrices serves.
struct ExpertWindow {
  const int32_t* offset;  // Null for 0.
  const int32_t* layer;   // Null for 0.
  int layers;
  int experts;
};

JAX_MOE_INLINE ExpertWindow WindowOf(const MoeProblem& problem) {
  return {problem.expert_offset, problem.layer, problem.layers,
          problem.shape.experts};
}

// The ids that a call holds, and where their matrices lie in the stacks. A
// layer outside the stacks holds none.
class HeldExperts {
 public:
  JAX_MOE_INLINE explicit HeldExperts(const ExpertWindow& window)
      : offset_(window.offset ? *window.offset : 0) {
    const int layer = window.layer ? *window.layer : 0;
    const bool exists = layer >= 0 && layer < window.layers;
    count_ = exists ? window.experts : 0;
    first_matrix_ = exists ? layer * count_ : 0;
  }

  JAX_MOE_INLINE explicit HeldExperts(const MoeProblem& problem)
      : HeldExperts(WindowOf(problem)) {}

  // The held expert that `id` names, or -1. Negative ids are always padding.
  JAX_MOE_INLINE int Find(int32_t id) const {
    // Wrapping is harmless: a true difference of -2^31 or more, and below 2^32,
    // lands in [0, count_) only if it lies there.
    const uint32_t expert = uint32_t(id) - uint32_t(offset_);
    return id >= 0 && expert < uint32_t(count_) ? static_cast<int>(expert) : -1;
  }

  JAX_MOE_INLINE int Matrix(int expert) const { return first_matrix_ + expert; }

 private:
  int32_t offset_;
  int count_;
  int first_matrix_;
};

}  // namespace jax_moe

#endif  // JAX_MOE_COMMON_PROBLEM_H_
