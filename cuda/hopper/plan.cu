#include <cuda.h>
#include <cudaTypedefs.h>

#include <algorithm>
#include <cstdint>
#include <stdexcept>
#include <string>

#include "cuda/elements.cuh"
#include "cuda/epilogue.cuh"
#include "cuda/hopper/pipeline.cuh"
#include "cuda/hopper/plan.h"
#include "cuda/launch.cuh"

namespace jax_moe::gpu::hopper {
namespace {

constexpr int kElementBytes = 2;

// Boxes of `lines` swizzled lines, from one matrix or a stack. Reads beyond the
// edges give zeros, and writes there are dropped.
CUtensorMap MapLines(const Matrices& matrices, int64_t stack, int64_t rows,
                     int64_t columns, int lines) {
  // Through the runtime, so that the module imports where there is no driver.
  static const auto encode = [] {
    void* function = nullptr;
    Check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function,
                                           12000, cudaEnableDefault),
          "finding the TMA encoder");
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
  }();
  const cuuint64_t sizes[] = {cuuint64_t(columns), cuuint64_t(rows),
                              cuuint64_t(stack)};
  const cuuint64_t strides[] = {
      cuuint64_t(matrices.row_stride) * kElementBytes,
      cuuint64_t(matrices.matrix_stride) * kElementBytes};
  const cuuint32_t box[] = {kLineBytes / kElementBytes, cuuint32_t(lines), 1},
                   steps[] = {1, 1, 1};
  CUtensorMap map;
  const CUresult status = encode(
      &map, CU_TENSOR_MAP_DATA_TYPE_UINT16, stack ? 3 : 2,
      const_cast<void*>(matrices.data), sizes, strides, box, steps,
      CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
      CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS)
    throw std::runtime_error("encoding a TMA map: driver error " +
                             std::to_string(status));
  return map;
}

void MapOperands(Plan& plan) {
  const Gemm& gemm = plan.gemm;
  const Output& output = gemm.output;
  const int stack = gemm.groups.window.layers * gemm.groups.window.experts;
  const auto map_weights = [&](const Matrices& weights, int depth,
                               int columns) {
    return gemm.transposed
               ? MapLines(weights, stack, columns, depth, kBlockColumns)
               : MapLines(weights, stack, depth, columns, kStepDepth);
  };
  for (int i = 0; i <= gemm.transform.gated; ++i)
    plan.weight_maps[i] =
        map_weights(gemm.weights[i], gemm.depth, output.columns);
  if (gemm.sequel.output.data)
    plan.sequel_map = map_weights(gemm.sequel.weights, output.columns,
                                  gemm.sequel.output.columns);
  if (!gemm.rows.gather)
    plan.row_map = MapLines({gemm.rows.data, 0, gemm.rows.stride}, 0,
                            gemm.groups.rows, gemm.depth, plan.row_box);
  plan.store_by_tma = !output.is_float && !output.scatter &&
                      gemm.groups.sizes &&
                      IsPackAligned(output.data, output.stride * kElementBytes);
  if (plan.store_by_tma)
    plan.output_map = MapLines({output.data, 0, output.stride}, 0,
                               gemm.groups.rows, output.columns, kChunkRows);
}

int PassColumns(const Gemm& gemm, int weight_blocks) {
  return weight_blocks * kBlockColumns >> gemm.transform.gated;
}

// The sums that one block of a cluster sends.
int SplitBytes(const Groups& groups) {
  return CeilDiv(groups.sizes ? std::min(groups.rows, kChunkRows) : 1, 2) *
         kRowPairBytes;
}

// A block's share of the start of a stack that is likely to be read whole.
int OpeningBytes(const Gemm& gemm, int blocks) {
  // What an SM reads while the slots are sorted.
  constexpr int kMost = 64 << 10;
  if (RowsPerGroup(gemm.groups) < 3 || !gemm.rows.gather) return 0;
  const int64_t share = gemm.groups.window.experts *
                        gemm.weights[0].matrix_stride * kElementBytes / blocks;
  return std::min<int64_t>(share, kMost) / kPrefetchUnit * kPrefetchUnit;
}

// As many stages as fit.
template <typename Size>
Layout LayoutOf(const Device& device, const Gemm& gemm, int weight_blocks,
                int rows, int splits) {
  constexpr int kReservedBytes = 1024;  // The driver's, in each block.
  const int budget =
      (device.shared_bytes + kReservedBytes) / Size::kBlocksPerSm -
      kReservedBytes;
  // The second block's products are then of the bytes that follow the first,
  // and are not stored.
  if (Size::kConsumers == 1 && !gemm.transform.gated &&
      gemm.output.columns <= kBlockColumns)
    weight_blocks = 1;
  const int stage = weight_blocks * kBlockBytes + rows * kLineBytes;
  const int staging =
      weight_blocks == 1 ? kBlockBytes : Size::kConsumers * rows * kLineBytes;
  const int sums = splits > 1 ? splits * SplitBytes(gemm.groups) : 0;
  const int slot =
      rows * (sizeof(int) + (gemm.transform.weights ? sizeof(float) : 0));
  const int stages = std::min<int>(
      (budget - staging - sums - kTileSlots * slot - sizeof(Control)) / stage,
      kMaxStages);
  const int rows_offset = stages * stage + staging + sums;
  return {.stages = stages,
          .weight_blocks = weight_blocks,
          .stage_bytes = stage,
          .staging_offset = stages * stage,
          .sums_offset = stages * stage + staging,
          .rows_offset = rows_offset,
          .slot_bytes = slot,
          .control_offset = rows_offset + kTileSlots * slot};
}

// Too few tiles cannot draw the memory's bandwidth: split their depth.
int SplitsOf(const Device& device, const Gemm& gemm, int64_t tiles, int steps) {
  constexpr int kMaxCluster = 8, kMinSteps = 8, kMaxSumsBytes = 32 << 10;
  const int most =
      std::min(kMaxCluster, kMaxSumsBytes / SplitBytes(gemm.groups));
  int splits = 1;
  while (2 * splits <= most && 2 * splits * tiles <= device.sms &&
         steps >= 2 * splits * kMinSteps)
    splits *= 2;
  // A long tile of few columns leaves its SM waiting, so a second block helps.
  const bool slender = !gemm.transform.gated &&
                       gemm.output.columns <= 2 * kBlockColumns &&
                       steps >= 8 * kMinSteps;
  if (splits == 1 && slender && tiles <= device.sms) return 2;
  return splits;
}

template <typename Size>
void RunAs(Chain& chain, const Gemm& gemm, int rows, bool take_turns) {
  const Device& device = chain.device();
  const int weight_blocks = take_turns ? 2 : 2 * Size::kConsumers,
            steps = CeilDiv(gemm.depth, kStepDepth);
  const auto tiling = [&](int passes) {
    return TilingOf(rows, PassColumns(gemm, weight_blocks), passes,
                    gemm.output.columns);
  };
  const int passes = MaxTiles(gemm, tiling(1));
  // The first of a layer's two GEMMs leaves room for the second to start,
  // unless its own tiles are few enough to run at once.
  const bool leave_room =
      gemm.transform.gated &&
      (passes > 2 * device.sms || RowsPerGroup(gemm.groups) > 2);
  const int blocks =
      std::min(Size::kBlocksPerSm, leave_room ? 1 : 2) * device.sms;
  const int splits = Size::kConsumers == 1 && rows == kChunkRows
                         ? SplitsOf(device, gemm, passes, steps)
                         : 1;
  Plan plan = {
      .gemm = gemm,
      .tiling = tiling(PassesPerTile(steps, passes, blocks)),
      .layout = LayoutOf<Size>(device, gemm, weight_blocks, rows, splits),
      .row_box = rows % 32 == 0 ? 32 : kChunkRows,
      .splits = splits,
      .read_once = RowsPerGroup(gemm.groups) <= rows / 2,
      .take_turns = take_turns};
  if (passes <= blocks) plan.gemm.tile_counter = nullptr;
  // Early enough to hide the claim, and late enough that the last tiles go to
  // the blocks that are free.
  constexpr int kClaimLead = 4;
  plan.claim_step =
      plan.gemm.tile_counter ? std::max(steps - kClaimLead, 0) : -1;
  MapOperands(plan);
  const Grid grid = {
      .blocks = std::min<int64_t>(UsefulBlocks(gemm, plan.tiling),
                                  blocks / plan.splits) *
                plan.splits,
      .threads = (1 + Size::kConsumers) * kGroupThreads,
      .shared_bytes = plan.layout.control_offset + int{sizeof(Control)},
      .cluster = plan.splits};
  plan.opening_bytes = OpeningBytes(gemm, grid.blocks);
  if (gemm.dtype == DType::kF16) return Launch<__half, Size>(chain, grid, plan);
  Launch<__nv_bfloat16, Size>(chain, grid, plan);
}

}  // namespace

bool CanMap(const Matrices& matrices) {
  return IsPackAligned(
      matrices.data,
      (matrices.row_stride | matrices.matrix_stride) * kElementBytes);
}

bool Supports(const Gemm& gemm) {
  return SizeOf(gemm.dtype) == kElementBytes &&
         CanMap({gemm.rows.data, 0, gemm.rows.stride}) &&
         CanMap(gemm.weights[0]) &&
         (!gemm.transform.gated || CanMap(gemm.weights[1]));
}

void Run(Chain& chain, const Gemm& gemm) {
  const int height = RowsPerGroup(gemm.groups),
            wide_columns = PassColumns(gemm, 4);
  const auto count_tiles = [&](int rows, int weight_blocks) {
    return MaxTiles(gemm, TilingOf(rows, PassColumns(gemm, weight_blocks), 1,
                                   gemm.output.columns));
  };
  const int64_t wide_tiles = count_tiles(128, 4);
  if (height >= 8 &&
      wide_tiles >= (height >= 24 ? 1 : 4) * chain.device().sms &&
      gemm.output.columns > wide_columns / 2) {
    // With a short depth the stores weigh most. Gathering for one consumer at a
    // time would be too slow.
    const bool take_turns = !gemm.rows.gather && gemm.depth <= 1536;
    // 128 rows leave room for a fourth stage, which weights from memory need.
    // But where the groups just fill the card, splitting one would add a whole
    // wave.
    const bool one_wave = height >= 56 && height <= 100 &&
                          int64_t{gemm.groups.count} *
                                  CeilDiv(gemm.output.columns, wide_columns) <=
                              chain.device().sms;
    const bool tallest = take_turns ? height > 64 : height > 256 || one_wave;
    const int rows = tallest ? Wide::kMaxRows : height > 20 ? 128 : 64;
    return RunAs<Wide>(chain, gemm, rows, take_turns);
  }
  int rows =
      RoundUp(std::min({3 * height, gemm.groups.top_k.div(gemm.groups.rows),
                        Narrow::kMaxRows}),
              kChunkRows);
  // Shorter tiles put idle SMs to work.
  while (rows > kChunkRows &&
         count_tiles(rows - kChunkRows, 2) <=
             (gemm.output.columns <= kBlockColumns && !gemm.transform.gated
                  ? 2
                  : 1) *
                 chain.device().sms)
    rows -= kChunkRows;
  RunAs<Narrow>(chain, gemm, rows, false);
}

}  // namespace jax_moe::gpu::hopper
