#include <algorithm>
#include <bit>
#include <cstdint>
#include <functional>
#include <stdexcept>
#include <vector>

#include "cuda/elements.cuh"
#include "cuda/launch.cuh"
#include "cuda/mma/plan.h"

namespace jax_moe::gpu::mma {
namespace {

// What the choice of tiles depends on.
struct Extent {
  int rows;             // A typical group's.
  int depth;            // The largest.
  int columns;          // The largest.
  uintptr_t alignment;  // Its lowest bit divides the start and end of every row
                        // of weights.
  std::function<int(int rows, int columns)>
      count_tiles;  // At most, for tiles of that size.
};

Extent ExtentOf(const Gemm& gemm) {
  uintptr_t alignment = gemm.output.columns * SizeOf(gemm.dtype);
  for (int i = 0; i <= gemm.transform.gated; ++i)
    alignment |= reinterpret_cast<uintptr_t>(gemm.weights[i].data);
  return {RowsPerGroup(gemm.groups), gemm.depth, gemm.output.columns, alignment,
          [&gemm](int rows, int columns) {
            return MaxTiles(gemm,
                            TilingOf(rows, columns, 1, gemm.output.columns));
          }};
}

int StagedColumns(const Gemm& gemm) {
  return 2 * kBlockColumns >> gemm.transform.gated;
}

// Thin tiles read the weights again for every 16 rows.
bool IsThin(const Device& device, const Gemm& gemm, const Extent& extent) {
  if (gemm.dtype == DType::kF32 && gemm.full_precision) return false;
  const int side = std::min(extent.depth, extent.columns);
  return side <= 32 || (side <= 128 && extent.rows <= 2 * kChunkRows) ||
         extent.count_tiles(Short::kMaxRows, StagedColumns(gemm)) <=
             device.sms / 2;
}

struct Choice {
  Tiling tiling;
  int width;  // Of thin tiles, as are the slices; else zero.
  int slices;
};

Tiling WithPasses(const Device& device, const Extent& extent, int rows,
                  int columns, int steps) {
  return TilingOf(
      rows, columns,
      PassesPerTile(steps, extent.count_tiles(rows, columns), 2 * device.sms),
      extent.columns);
}

// Starts with the widest loads and no sharing of depth, and narrows the tiles
// until they fill the card.
Choice ChooseThin(const Device& device, const Gemm& gemm,
                  const Extent& extent) {
  const unsigned bytes = SizeOf(gemm.dtype),
                 warps = kThinWarps >> gemm.transform.gated;
  const unsigned widest =
      (gemm.transposed ? kPackBytes
                       : 1 << std::countr_zero(extent.alignment | kPackBytes)) /
      bytes;
  const unsigned octets = std::bit_ceil<unsigned>(CeilDiv(extent.columns, 8));
  unsigned width = std::min(widest, octets),
           teams = std::min(warps, octets / width);
  const unsigned steps = CeilDiv(extent.depth, 4 * kPackBytes / bytes);
  while (teams * width > 1 &&
         2 * extent.count_tiles(kChunkRows, 8 * teams * width) <=
             2 * device.sms) {
    const bool deep_enough =
        steps >= 2 * (warps / teams) * ThinBatchSteps(width);
    if (teams > 1 && deep_enough) {
      teams /= 2;
    } else if (width > 1) {
      width /= 2;
    } else {
      break;
    }
  }
  const int slices = warps / teams;
  return {WithPasses(device, extent, kChunkRows, 8 * teams * width,
                     2 * CeilDiv(steps, slices)),
          static_cast<int>(width), slices};
}

int StagedSteps(const Gemm& gemm, const Extent& extent) {
  return CeilDiv(extent.depth, kLineBytes / SizeOf(gemm.dtype));
}

Choice Choose(const Device& device, const Gemm& gemm, const Extent& extent) {
  // Rows are addressed with 32-bit strides; gate and up may share a row.
  if (std::max(extent.depth, extent.columns) >= 1 << 29)
    throw std::invalid_argument("a matrix has 2^29 rows or columns, or more");
  if (IsThin(device, gemm, extent)) return ChooseThin(device, gemm, extent);
  const int columns = StagedColumns(gemm);
  const bool tall = extent.rows > 24 &&
                    extent.count_tiles(Tall::kMaxRows, columns) >= device.sms;
  return {WithPasses(device, extent, tall ? Tall::kMaxRows : Short::kMaxRows,
                     columns, StagedSteps(gemm, extent))};
}

void Launch(Chain& chain, Plan& plan, const Extent& extent,
            const Choice& choice, int64_t useful_blocks) {
  plan.tiling = choice.tiling, plan.slices = choice.slices;
  // Enough for the hardware to balance the load; more would each repeat the
  // walk over the groups.
  const int64_t blocks =
      std::min<int64_t>(useful_blocks, 32 * chain.device().sms);
  // A shallow product leaves stages unused, and their room to more blocks.
  const auto grid = [&]<typename Size>(Size) {
    return Grid{blocks, kGroupThreads,
                std::min(StagedSteps(plan.gemm, extent), Size::kStages) *
                    Size::kStageBytes};
  };
  WithElement(plan.gemm.dtype, [&]<typename T>(T) {
    if (choice.width)
      return LaunchThin<T>(chain, {blocks, kThinWarps * kWarpSize}, plan,
                           choice.width);
    if (choice.tiling.rows == Short::kMaxRows)
      return LaunchStaged<T, Short>(chain, grid(Short()), plan);
    if constexpr (sizeof(T) == 2) {
      if (ChooseKernel(chain.device()).kernel == kWgmma)
        return LaunchStagedOnWgmma<T>(chain, grid(Tall()), plan);
    }
    LaunchStaged<T, Tall>(chain, grid(Tall()), plan);
  });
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

bool IsThin(const Device& device, const Gemm& gemm) {
  return IsThin(device, gemm, ExtentOf(gemm));
}

void Run(Chain& chain, const Gemm& gemm) {
  const Extent extent = ExtentOf(gemm);
  const Choice choice = Choose(chain.device(), gemm, extent);
  Plan plan = {.gemm = gemm, .max_tiles = MaxTiles(gemm, choice.tiling)};
  Launch(chain, plan, extent, choice, UsefulBlocks(gemm, choice.tiling));
}

void RunProducts(Chain& chain, const GroupedGemmProblem& problem,
                 ListedProduct* scratch) {
  const ProductOptions& options = problem.options;
  std::vector<ListedProduct> list;
  const auto number_tiles = [&](int rows, int columns) {
    int64_t tiles = 0;
    for (auto& [product, first_tile] : list) {
      first_tile = tiles;
      tiles += CeilDiv(int64_t{product.rows}, rows) *
               CeilDiv(int64_t{product.out}, columns);
    }
    return CheckedCount(tiles);
  };
  Extent extent = {.count_tiles = number_tiles};
  int64_t rows = 0;
  for (const Product& product : problem.products) {
    list.push_back({product});
    rows += product.rows;
    extent.depth = std::max(extent.depth, product.in);
    extent.columns = std::max(extent.columns, product.out);
    extent.alignment |= reinterpret_cast<uintptr_t>(product.rhs) |
                        uintptr_t(product.out) * SizeOf(options.dtype);
  }
  extent.rows = rows / list.size();
  // The longest tiles start first.
  std::ranges::stable_sort(
      list, std::greater(),
      [](const ListedProduct& entry) { return entry.product.in; });
  Plan plan = {
      .gemm = {.dtype = options.dtype,
               .transposed = options.transposed,
               .full_precision = options.full_precision,
               .output = {.is_float = options.out_dtype == DType::kF32}}};
  const Choice choice = Choose(chain.device(), plan.gemm, extent);
  plan.max_tiles = number_tiles(choice.tiling.rows, choice.tiling.columns);
  PlaceList(chain, list, scratch, plan);
  Launch(chain, plan, extent, choice, plan.max_tiles);
}

}  // namespace jax_moe::gpu::mma
