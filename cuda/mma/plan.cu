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

// With a side up to this long, reading the weights again for every 16 rows
// costs no more than the rows do.
constexpr int kMaxNarrowSide = 16;

// What the choice of tiles depends on.
struct Extent {
  int rows;     // A typical group's.
  int depth;    // The largest.
  int columns;  // The largest.
  // Its lowest bit divides the start and end of every row of [depth, columns]
  // weights and of results.
  uintptr_t alignment;
  // At most, for tiles of that size.
  std::function<int(int rows, int columns)> count_tiles;
};

Extent ExtentOf(const Gemm& gemm) {
  uintptr_t alignment =
      (gemm.output.columns | gemm.output.stride) * SizeOf(gemm.dtype) |
      reinterpret_cast<uintptr_t>(gemm.output.data);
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

bool MayBeThin(const Gemm& gemm) {
  return !gemm.quantized() &&
         (gemm.dtype != DType::kF32 || !gemm.full_precision);
}

// Shallow tiles store whole packs, with a factor at most to apply.
bool IsShallow(const Gemm& gemm, const Extent& extent) {
  return extent.depth <= kMaxShallowDepth && SizeOf(gemm.dtype) == 2 &&
         !gemm.quantized() && !gemm.output.is_float &&
         !gemm.transform.activated && !gemm.transform.bias[0].data &&
         extent.alignment % kPackBytes == 0;
}

enum class Kind { kStaged, kThin, kShallow };

struct Choice {
  Kind kind;
  Tiling tiling;
  int width;  // Of thin tiles, as are the slices.
  int slices;
};

// Finding a tile takes as long as a few shallow passes, so tiles are as large
// as still fills the card.
Choice ChooseShallow(const Device& device, const Extent& extent) {
  const int blocks = kShallowBlocksPerSm * device.sms;
  int rows = kMaxShallowRows, passes = 1;
  while (rows > kChunkRows &&
         extent.count_tiles(rows / 2, kShallowColumns) <= blocks)
    rows /= 2;
  while (passes * kShallowColumns < extent.columns &&
         extent.count_tiles(rows, passes * kShallowColumns) > blocks)
    passes *= 2;
  return {Kind::kShallow,
          TilingOf(rows, kShallowColumns, passes, extent.columns)};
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
  unsigned width = std::min({widest, octets, 8u}),
           teams = std::min(warps, octets / width);
  const unsigned steps = CeilDiv(extent.depth, 4 * kPackBytes / bytes);
  // A sequel needs all of a row's results.
  if (gemm.sequel.output.data)
    return {Kind::kThin, TilingOf(kChunkRows, 8 * octets, 1, extent.columns),
            static_cast<int>(width), static_cast<int>(warps / teams)};
  while (teams * width > 1 &&
         extent.count_tiles(kChunkRows, 8 * teams * width) <= device.sms) {
    const bool deep_enough =
        steps >= 2 * (warps / teams) * ThinBatchSteps(width);
    // A warp's loads along fewer columns would use half of each sector.
    const bool wasteful =
        !gemm.transposed && 8 * width * bytes <= 32 &&
        extent.count_tiles(kChunkRows, 8 * teams * width) > device.sms / 2;
    if (teams > 1 && deep_enough) {
      teams /= 2;
    } else if (width > 1 && !wasteful) {
      width /= 2;
    } else {
      break;
    }
  }
  const int slices = warps / teams;
  const int64_t waves = extent.count_tiles(kChunkRows, 8 * teams * width) /
                        (kThinBlocksPerSm * device.sms);
  // Passes of few steps share the cost of finding a tile.
  const int passes = std::bit_ceil<uint64_t>(
      std::clamp<int64_t>(waves, 1, CeilDiv(8 * slices, steps)));
  return {Kind::kThin,
          TilingOf(kChunkRows, 8 * teams * width, passes, extent.columns),
          static_cast<int>(width), slices};
}

int StagedSteps(const Gemm& gemm, const Extent& extent) {
  return CeilDiv(extent.depth, kLineBytes / SizeOf(gemm.dtype));
}

Choice Choose(const Device& device, const Gemm& gemm, const Extent& extent) {
  // Rows are addressed with 32-bit strides; gate and up may share a row.
  if (std::max(extent.depth, extent.columns) >= 1 << 29)
    throw std::invalid_argument("a matrix has 2^29 rows or columns, or more");
  const int columns = StagedColumns(gemm);
  const bool few_tiles =
      extent.count_tiles(Short::kMaxRows, columns) <= device.sms / 2;
  if (IsShallow(gemm, extent) && !gemm.sequel.output.data)
    return ChooseShallow(device, extent);
  // Thin tiles read the weights again for every 16 rows.
  if (MayBeThin(gemm) &&
      (few_tiles || std::min(extent.depth, extent.columns) <= kMaxShallowDepth))
    return ChooseThin(device, gemm, extent);
  const bool coded = gemm.quantized() && SizeOf(gemm.dtype) == 2;
  // Coded tiles would decode the padding of a row's last byte, which may
  // overflow.
  const bool padded =
      coded && BitsOf(gemm.encodings[0].code) == 4 && extent.depth % 2;
  const bool tall =
      padded || (extent.rows > 24 &&
                 extent.count_tiles(Tall::kMaxRows, columns) >= device.sms);
  const int rows = tall    ? Tall::kMaxRows
                   : coded ? Coded::kMaxRows
                           : Short::kMaxRows;
  const int passes =
      PassesPerTile(StagedSteps(gemm, extent),
                    extent.count_tiles(rows, columns), 2 * device.sms);
  return {Kind::kStaged, TilingOf(rows, columns, passes, extent.columns)};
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
    if (choice.kind == Kind::kThin)
      return LaunchThin<T>(chain, {blocks, kThinWarps * kWarpSize}, plan,
                           choice.width);
    if constexpr (sizeof(T) == 2) {
      if (choice.kind == Kind::kShallow)
        return LaunchShallow<T>(chain, {blocks, kGroupThreads}, plan);
    }
    if (choice.tiling.rows <= Short::kMaxRows)
      return LaunchStaged<T, Short>(chain, grid(Short()), plan);
    if constexpr (sizeof(T) == 2) {
      if (ChooseKernel(chain.device()).kernel == kWgmma &&
          !plan.gemm.quantized())
        return LaunchStagedOnWgmma<T>(chain, grid(Tall()), plan);
    }
    LaunchStaged<T, Tall>(chain, grid(Tall()), plan);
  });
}

// Kernel parameters are the one way for host data to enter a captured graph
// with no allocation. A launch takes longer the more there are.
struct ListPiece {
  static constexpr int kCapacity = 256;
  ListedProduct entries[kCapacity];
};

// A word a thread: a warp reads its parameters one address at a time.
__global__ void StoreList(const __grid_constant__ ListPiece piece, int words,
                          uint64_t* target) {
  AdmitSuccessor();
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < words) target[i] = reinterpret_cast<const uint64_t*>(&piece)[i];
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
    const int words = count * sizeof(ListedProduct) / sizeof(uint64_t);
    ListPiece piece;
    std::copy_n(&list[first], count, piece.entries);
    chain.Launch<StoreList>({CeilDiv(words, kWarpSize), kWarpSize}, piece,
                            words,
                            reinterpret_cast<uint64_t*>(scratch + first));
  }
  plan.list = scratch;
  plan.gemm.await_groups = true;
}

}  // namespace

bool IsSkinny(const Device& device, const Gemm& gemm) {
  if (gemm.sequel.output.scatter) return true;
  const Extent extent = ExtentOf(gemm);
  const bool many_tiles =
      extent.count_tiles(kChunkRows, extent.columns) >= device.sms / 2;
  if (IsShallow(gemm, extent))
    return extent.depth <= kMaxNarrowSide || !many_tiles;
  return extent.columns <= kMaxNarrowSide && many_tiles;
}

bool IsShallowSequel(const Device& device, const Gemm& second) {
  const Extent extent = ExtentOf(second);
  // A second launch spreads over the card. The deeper it is, the more that
  // gains.
  const int enough_tiles =
      std::min(std::max(4 * extent.depth, 16), device.sms / 2);
  return second.output.scatter && IsShallow(second, extent) &&
         extent.count_tiles(kChunkRows, extent.columns) >= enough_tiles;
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
                        reinterpret_cast<uintptr_t>(product.result) |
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
