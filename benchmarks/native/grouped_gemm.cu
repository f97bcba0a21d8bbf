// The baselines for lists of products: cublasGemmGroupedBatchedEx and CUTLASS's
// GemmGrouped, on row-major bfloat16. Each call does the least set-up that it
// can: one upload of its tables, with no allocation or synchronization.

#include <cublas_v2.h>

#include <algorithm>
#include <cstdint>
#include <vector>

#include "cutlass/epilogue/thread/linear_combination.h"
#include "cutlass/gemm/device/gemm_grouped.h"
#include "cutlass/gemm/kernel/default_gemm_grouped.h"

namespace {

using cutlass::gemm::GemmCoord;
using cutlass::gemm::GemmShape;
using Element = cutlass::bfloat16_t;

enum Method : int { kCublas, kCutlass16x32x64, kCutlass32x128x32 };

// `pointers` has every left operand, then every right one, then every result.
struct Products {
  int count;
  const GemmCoord* sizes;
  Element* const* pointers;
};

// Gathers a call's tables and sends them to the device together.
class Upload {
 public:
  template <typename T>
  T* Add(const T* values, size_t count) {
    const auto* bytes = reinterpret_cast<const char*>(values);
    T* address = reinterpret_cast<T*>(Device() + host_.size());
    host_.insert(host_.end(), bytes, bytes + count * sizeof(T));
    return address;
  }

  bool Send() const {
    return host_.size() <= kCapacity &&
           cudaMemcpyAsync(Device(), host_.data(), host_.size(),
                           cudaMemcpyHostToDevice) == cudaSuccess;
  }

 private:
  static constexpr size_t kCapacity = 1 << 20;

  static char* Device() {
    static char* device = nullptr;
    if (!device) cudaMalloc(&device, kCapacity);
    return device;
  }

  std::vector<char> host_;
};

int RunCublas(const Products& products) {
  static cublasHandle_t handle = nullptr;
  if (!handle) cublasCreate(&handle);
  const int count = products.count;
  std::vector<int> m(count), n(count), k(count);
  for (int i = 0; i < count; ++i) {
    const GemmCoord size = products.sizes[i];
    m[i] = size.m(), n[i] = size.n(), k[i] = size.k();
  }
  const std::vector<cublasOperation_t> plain(count, CUBLAS_OP_N);
  const std::vector<float> alpha(count, 1), beta(count, 0);
  const std::vector<int> group_size(count, 1);
  Upload upload;
  auto lhs = reinterpret_cast<void**>(upload.Add(products.pointers, 3 * count));
  if (!upload.Send()) return -1;
  // cuBLAS is column-major, so it is asked for the transposed product.
  return cublasGemmGroupedBatchedEx(
      handle, plain.data(), plain.data(), n.data(), m.data(), k.data(),
      alpha.data(), lhs + count, CUDA_R_16BF, n.data(), lhs, CUDA_R_16BF,
      k.data(), beta.data(), lhs + 2 * count, CUDA_R_16BF, n.data(), count,
      group_size.data(), CUBLAS_COMPUTE_32F);
}

// Rows aligned to one element cannot use cp.async, and so have two stages.
template <typename Tile, typename Warp, int kAlignment>
using CutlassGemm = cutlass::gemm::device::GemmGrouped<
    typename cutlass::gemm::kernel::DefaultGemmGrouped<
        Element, cutlass::layout::RowMajor, cutlass::ComplexTransform::kNone,
        kAlignment, Element, cutlass::layout::RowMajor,
        cutlass::ComplexTransform::kNone, kAlignment, Element,
        cutlass::layout::RowMajor, float, cutlass::arch::OpClassTensorOp,
        cutlass::arch::Sm80, Tile, Warp, GemmShape<16, 8, 16>,
        cutlass::epilogue::thread::LinearCombination<
            Element, std::min(kAlignment, 4), float, float>,
        cutlass::gemm::threadblock::GemmBatchedIdentityThreadblockSwizzle,
        kAlignment == 1 ? 2 : 4>::GemmKernel>;

template <typename Gemm>
int RunCutlass(const Products& products) {
  static const int resident_blocks = Gemm::sufficient();
  const int count = products.count;
  std::vector<int64_t> strides(2 * count);
  for (int i = 0; i < count; ++i) {
    strides[i] = products.sizes[i].k();
    strides[count + i] = products.sizes[i].n();
  }
  Upload upload;
  Element** lhs = upload.Add(products.pointers, 3 * count);
  int64_t* k = upload.Add(strides.data(), strides.size());
  GemmCoord* sizes = upload.Add(products.sizes, count);
  if (!upload.Send()) return -1;
  Element **rhs = lhs + count, **result = rhs + count;
  int64_t* n = k + count;
  const int tiles =
      Gemm::BaseKernel::ProblemVisitor::group_tile_count(products.sizes, count);
  const typename Gemm::Arguments arguments(
      sizes, count, std::min(tiles, resident_blocks), {1.0f, 0.0f}, lhs, rhs,
      result, result, k, n, n, n);
  return static_cast<int>(Gemm()(arguments, nullptr));
}

template <typename Tile, typename Warp>
int RunCutlassWithTile(const Products& products) {
  const bool aligned = std::all_of(
      products.sizes, products.sizes + products.count,
      [](GemmCoord size) { return size.n() % 8 == 0 && size.k() % 8 == 0; });
  return aligned ? RunCutlass<CutlassGemm<Tile, Warp, 8>>(products)
                 : RunCutlass<CutlassGemm<Tile, Warp, 1>>(products);
}

}  // namespace

// Runs on the default stream. `sizes` has each product's M, N and K. Returns 0,
// or the library's status.
extern "C" int GroupedGemm(Method method, int count, const GemmCoord* sizes,
                           Element* const* pointers) {
  static_assert(sizeof(GemmCoord) == 3 * sizeof(int));
  const Products products = {count, sizes, pointers};
  if (method == kCublas) return RunCublas(products);
  if (method == kCutlass16x32x64) {
    // One warp: CUTLASS misreads a row-major B from warps under 32 columns
    // wide.
    return RunCutlassWithTile<GemmShape<16, 32, 64>, GemmShape<16, 32, 64>>(
        products);
  }
  return RunCutlassWithTile<GemmShape<32, 128, 32>, GemmShape<32, 32, 32>>(
      products);
}
