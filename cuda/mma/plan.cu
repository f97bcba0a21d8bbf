#include <algorithm>
#include <cstdint>
#include <functional>
#include <vector>

#include "cuda/elements.cuh"
#include "cuda/launch.cuh"
#include "cuda/mma/plan.h"

namespace jax_moe::gpu::mma {
namespace {

// What the choice of tile size depends on.
struct Extent {
  int rows;     // A typical group's.
  int depth;    // The largest.
  int columns;  // The largest.
};

template <typename Size>
Tiling TilingOf(bool gated, int columns) {
  const int tile_columns = (gated ? 1 : 2) * Size::kColumns;
  return {Size::kMaxRows, tile_columns, CeilDiv(columns, tile_columns)};
}

// Calls `function` with the tile size. `count_tiles` gives the tiles for a
// size.
template <typename CountTiles, typename Function>
void WithSize(const Device& device, const Extent& extent,
              CountTiles count_tiles, Function function) {
  const bool narrow = extent.columns <= 2 * Deep::kColumns;
  if (extent.depth >= 256 && (narrow || count_tiles(Short()) < device.sms))
    return function(Deep());
  if (extent.rows <= 24 || count_tiles(Tall()) < device.sms)
    return function(Short());
  function(Tall());
}

template <typename Size>
void Finish(Chain& chain, const Plan& plan, int depth, int64_t blocks) {
  // A shallow product leaves stages unused, and their room to more blocks.
  const int steps = CeilDiv(int64_t{depth} * SizeOf(plan.gemm.dtype),
                            Size::kSlices * kLineBytes);
  // Enough for the hardware to balance the load; more would each repeat the
  // walk over the groups.
  const int64_t most = 32 * chain.device().sms;
  const Grid grid = {std::min(blocks, most), kGroupThreads,
                     std::min(steps, Size::kStages) * Size::kStageBytes};
  WithElement(plan.gemm.dtype,
              [&]<typename T>(T) { Launch<T, Size>(chain, grid, plan); });
}

// Kernel parameters are the one way for host data to enter a captured graph
// with no allocation. They may take up 32,764 bytes.
struct ListPiece {
  static constexpr int kCapacity = 32'000 / sizeof(ListedProduct);
  ListedProduct entries[kCapacity];
};

__global__ void StoreList(const __grid_constant__ ListPiece piece, int count,
                          ListedProduct* target) {
  AdmitSuccessor();
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) target[i] = piece.entries[i];
  AwaitPredecessor();
}

void PlaceList(Chain& chain, const std::vector<ListedProduct>& list,
               ListedProduct* scratch, Plan& plan) {
  plan.products = list.size();
  if (plan.products <= kInlineProducts) {
    std::ranges::copy(list, plan.inline_list);
    return;
  }
  for (int first = 0; first < plan.products; first += ListPiece::kCapacity) {
    const int count = std::min(plan.products - first, ListPiece::kCapacity);
    ListPiece piece;
    std::copy_n(&list[first], count, piece.entries);
    chain.Launch<StoreList>({CeilDiv(count, kWarpSize), kWarpSize}, piece,
                            count, scratch + first);
  }
  plan.list = scratch;
  plan.gemm.await_groups = true;
}

}  // namespace

void Run(Chain& chain, const Gemm& gemm) {
  const auto tiling_of = [&]<typename Size>(Size) {
    return TilingOf<Size>(gemm.transform.gated, gemm.output.columns);
  };
  const auto count_tiles = [&](auto size) {
    return MaxTiles(gemm, tiling_of(size));
  };
  WithSize(chain.device(),
           {RowsPerGroup(gemm.groups), gemm.depth, gemm.output.columns},
           count_tiles, [&]<typename Size>(Size size) {
             Finish<Size>(chain, {.gemm = gemm, .tiling = tiling_of(size)},
                          gemm.depth, UsefulBlocks(gemm, tiling_of(size)));
           });
}

}  // namespace jax_moe::gpu::mma

namespace jax_moe::gpu {

void RunProducts(Chain& chain, const GroupedGemmProblem& problem,
                 ListedProduct* scratch) {
  std::vector<ListedProduct> list;
  mma::Extent extent = {};
  int64_t rows = 0;
  for (const Product& product : problem.products) {
    list.push_back({product});
    rows += product.rows;
    extent.depth = std::max(extent.depth, product.in);
    extent.columns = std::max(extent.columns, product.out);
  }
  extent.rows = rows / list.size();
  // The longest tiles start first.
  std::ranges::stable_sort(
      list, std::greater(),
      [](const ListedProduct& entry) { return entry.product.in; });
  const auto number_tiles = [&]<typename Size>(Size) {
    int64_t tiles = 0;
    for (auto& [product, first_tile] : list) {
      first_tile = tiles;
      tiles += CeilDiv(int64_t{product.rows}, Size::kMaxRows) *
               mma::TilingOf<Size>(false, product.out).column_tiles;
    }
    return CheckedCount(tiles);
  };
  const ProductOptions& options = problem.options;
  mma::WithSize(
      chain.device(), extent, number_tiles, [&]<typename Size>(Size size) {
        mma::Plan plan = {
            .gemm = {.dtype = options.dtype,
                     .transposed = options.transposed,
                     .full_precision = options.full_precision,
                     .output = {.is_float = options.out_dtype == DType::kF32}},
            .tiling = mma::TilingOf<Size>(false, extent.columns),
            .product_tiles = number_tiles(size)};
        mma::PlaceList(chain, list, scratch, plan);
        mma::Finish<Size>(chain, plan, extent.depth, plan.product_tiles);
      });
}

}  // namespace jax_moe::gpu
