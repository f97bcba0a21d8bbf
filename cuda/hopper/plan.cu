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
  const CUresult status =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, stack ? 3 : 2,
             const_cast<void*>(matrices.data), sizes, strides, box, steps,
             CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CUtensorMapL2promotion(CU_TENSOR_MAP_L2_PROMOTION_L2_128B),
             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS)
    throw std::runtime_error("encoding a TMA map: driver error " +
                             std::to_string(status));
  return map;
}

void MapOperands(Plan& plan) {
  const Gemm& gemm = plan.gemm;
  const Output& output = gemm.output;
  const int stack = gemm.groups.window.layers * gemm.groups.window.experts;
  for (int i = 0; i <= gemm.transform.gated; ++i) {
    plan.weight_maps[i] = gemm.transposed
                              ? MapLines(gemm.weights[i], stack, output.columns,
                                         gemm.depth, kBlockColumns)
                              : MapLines(gemm.weights[i], stack, gemm.depth,
                                         output.columns, kStepDepth);
  }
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

// As many stages as fit.
template <typename Size>
Layout LayoutOf(const Device& device, const Gemm& gemm, int weight_blocks,
                int rows) {
  constexpr int kReservedBytes = 1024;  // The driver's, in each block.
  const int budget =
      (device.shared_bytes + kReservedBytes) / Size::kBlocksPerSm -
      kReservedBytes;
  const int stage = weight_blocks * kBlockBytes + rows * kLineBytes;
  const int staging = Size::kConsumers * rows * kLineBytes;
  const int slot =
      rows * (sizeof(int) + (gemm.transform.weights ? sizeof(float) : 0));
  const int stages = std::min<int>(
      (budget - staging - kTileSlots * slot - sizeof(Control)) / stage,
      kMaxStages);
  return {.stages = stages,
          .stage_bytes = stage,
          .staging_offset = stages * stage,
          .rows_offset = stages * stage + staging,
          .slot_bytes = slot,
          .control_offset = stages * stage + staging + kTileSlots * slot};
}

// Too few tiles cannot draw the memory's bandwidth: split their depth.
int SplitsOf(const Device& device, int64_t tiles, int steps) {
  constexpr int kMaxCluster = 8, kMinSteps = 8;
  int splits = 1;
  while (splits < kMaxCluster && 2 * splits * tiles <= device.sms &&
         steps >= 2 * splits * kMinSteps)
    splits *= 2;
  return splits;
}

template <typename Size>
void RunAs(Chain& chain, const Gemm& gemm, int rows, bool take_turns) {
  const Device& device = chain.device();
  const int weight_blocks = take_turns ? 2 : 2 * Size::kConsumers,
            steps = CeilDiv(gemm.depth, kStepDepth);
  // The first of a layer's two GEMMs leaves room for the second to start.
  const int blocks =
      std::min(Size::kBlocksPerSm, gemm.transform.gated ? 1 : 2) * device.sms;
  const auto tiling = [&](int passes) {
    return TilingOf(rows, PassColumns(gemm, weight_blocks), passes,
                    gemm.output.columns);
  };
  const int passes = MaxTiles(gemm, tiling(1));
  Plan plan = {
      .gemm = gemm,
      .tiling = tiling(PassesPerTile(steps, passes, blocks)),
      .layout = LayoutOf<Size>(device, gemm, weight_blocks, rows),
      .row_box = rows % 32 == 0 ? 32 : kChunkRows,
      .splits = Size::kConsumers == 1 ? SplitsOf(device, passes, steps) : 1,
      .lookahead = 0,
      .read_once = RowsPerGroup(gemm.groups) <= rows / 2 == 1,
      .take_turns = take_turns};
  if (passes <= blocks) plan.gemm.tile_counter = nullptr;
  MapOperands(plan);
  const Grid grid = {
      .blocks = std::min<int64_t>(UsefulBlocks(gemm, plan.tiling),
                                  blocks / plan.splits) *
                plan.splits,
      .threads = (1 + Size::kConsumers) * kGroupThreads,
      .shared_bytes = plan.layout.control_offset + int{sizeof(Control)},
      .cluster = plan.splits};
  if (gemm.dtype == DType::kF16) return Launch<__half, Size>(chain, grid, plan);
  Launch<__nv_bfloat16, Size>(chain, grid, plan);
}

}  // namespace

bool Supports(const Gemm& gemm) {
  const auto aligned = [](const Matrices& m) {
    return IsPackAligned(m.data,
                         (m.row_stride | m.matrix_stride) * kElementBytes);
  };
  return SizeOf(gemm.dtype) == kElementBytes &&
         aligned({gemm.rows.data, 0, gemm.rows.stride}) &&
         aligned(gemm.weights[0]) &&
         (!gemm.transform.gated || aligned(gemm.weights[1]));
}

void Run(Chain& chain, const Gemm& gemm) {
  const int height = RowsPerGroup(gemm.groups),
            wide_columns = PassColumns(gemm, 4);
  const int64_t wide_tiles =
      MaxTiles(gemm, TilingOf(128, wide_columns, 1, gemm.output.columns));
  if (height >= 8 && wide_tiles >= (height > 40 ? 1 : 4) * chain.device().sms &&
      gemm.output.columns > wide_columns / 2) {
    // With a short depth the stores weigh most. Gathering for one consumer at a
    // time would be too slow.
    const bool take_turns = !gemm.rows.gather && gemm.depth <= 1024;
    // 128 rows leave room for a fourth stage, which weights from memory need.
    const int rows = height <= 20                        ? 64
                     : height <= (take_turns ? 64 : 256) ? 128
                                                         : Wide::kMaxRows;
    return RunAs<Wide>(chain, gemm, rows, take_turns);
  }
  const int tallest = std::min(
      {3 * height, gemm.groups.rows / gemm.groups.top_k, Narrow::kMaxRows});
  RunAs<Narrow>(chain, gemm, RoundUp(tallest, kChunkRows), false);
}

}  // namespace jax_moe::gpu::hopper
