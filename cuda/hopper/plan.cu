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
             CUtensorMapL2promotion(CU_TENSOR_MAP_L2_PROMOTION_L2_256B),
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
  plan.store_by_tma =
      !output.is_float && !output.scatter && gemm.groups.sizes &&
      IsPackAligned(output.data, output.stride * kElementBytes) && 1;
  if (plan.store_by_tma)
    plan.output_map = MapLines({output.data, 0, output.stride}, 0,
                               gemm.groups.rows, output.columns, kChunkRows);
}

template <typename Size>
Tiling TilingOf(const Gemm& gemm, int rows) {
  const int columns =
      Size::kConsumers * kBlockColumns * (gemm.transform.gated ? 1 : 2);
  return {rows, columns, CeilDiv(gemm.output.columns, columns)};
}

// As many stages as fit.
template <typename Size>
Layout LayoutOf(const Device& device, int rows, int staging_blocks) {
  constexpr int kReservedBytes = 1024;  // The driver's, in each block.
  const int budget =
      (device.shared_bytes + kReservedBytes) / Size::kBlocksPerSm -
      kReservedBytes;
  const int stage = 2 * Size::kConsumers * kBlockBytes + rows * kLineBytes;
  const int staging = Size::kConsumers * staging_blocks * rows * kLineBytes;
  const int lists = Size::kTileSlots * rows * (sizeof(int) + sizeof(float));
  const int stages = std::min<int>(
      (budget - staging - lists - sizeof(Control<Size>)) / stage, kMaxStages);
  return {.stages = stages,
          .stage_bytes = stage,
          .staging_blocks = staging_blocks,
          .staging_offset = stages * stage,
          .rows_offset = stages * stage + staging,
          .control_offset = stages * stage + staging + lists};
}

template <typename Size>
void Finish(Chain& chain, Plan& plan, int64_t resident_blocks) {
  const int64_t tiles = MaxTiles(plan.gemm, plan.tiling);
  if (tiles <= resident_blocks || plan.splits > 1 || !plan.gemm.groups.sizes ||
      0)
    plan.gemm.tile_counter = nullptr;
  plan.row_box = plan.tiling.rows % 32 == 0 ? 32 : kChunkRows;
  plan.fence = 1;
  MapOperands(plan);
  const Grid grid = {
      .blocks = std::min(UsefulBlocks(plan.gemm, plan.tiling),
                         resident_blocks / plan.splits) *
                plan.splits,
      .threads = (1 + Size::kConsumers) * kGroupThreads,
      .shared_bytes = plan.layout.control_offset + int{sizeof(Control<Size>)},
      .cluster = plan.splits};
  if (plan.gemm.dtype == DType::kF16)
    return Launch<__half, Size>(chain, grid, plan);
  Launch<__nv_bfloat16, Size>(chain, grid, plan);
}

void RunWide(Chain& chain, const Gemm& gemm) {
  const bool act = gemm.transform.activated;
  // With a short depth the epilogue weighs most: stage the whole tile at once.
  const bool shallow = !gemm.transform.gated && gemm.depth <= 1024;
  const int rows = shallow ? 128 : Wide::kMaxRows;
  Plan plan = {.gemm = gemm,
               .tiling = TilingOf<Wide>(gemm, rows),
               .layout = LayoutOf<Wide>(chain.device(), rows,
                                        act       ? 1
                                        : shallow ? 2
                                                  : 1),
               .splits = 1,
               .read_once = bool(RowsPerGroup(gemm.groups) <= rows / 2)};
  Finish<Wide>(chain, plan, chain.device().sms);
}

void RunNarrow(Chain& chain, const Gemm& gemm) {
  const bool act = gemm.transform.activated;
  const int sms = chain.device().sms;
  const int rows =
      std::min(RoundUp(std::min(3 * RowsPerGroup(gemm.groups),
                                gemm.groups.rows / gemm.groups.top_k),
                       kChunkRows),
               Narrow::kMaxRows);
  Plan plan = {.gemm = gemm,
               .tiling = TilingOf<Narrow>(gemm, rows),
               .layout = LayoutOf<Narrow>(chain.device(), rows, 1),
               .splits = 1,
               .read_once = bool(RowsPerGroup(gemm.groups) <= rows / 2)};
  // Too few tiles cannot draw the memory's bandwidth: split their depth.
  constexpr int kMaxCluster = 8, kMinSteps = 4;
  const int64_t tiles = MaxTiles(gemm, plan.tiling);
  while (plan.splits < kMaxCluster && tiles * plan.splits * 2 <= sms &&
         gemm.depth >= plan.splits * 2 * kMinSteps * kStepDepth)
    plan.splits *= 2;
  Finish<Narrow>(chain, plan, Narrow::kBlocksPerSm * sms);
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
  const Tiling wide = TilingOf<Wide>(gemm, 128);
  const bool fills_card =
      CeilDiv(gemm.groups.rows, wide.rows) * int64_t{wide.column_tiles} >=
      chain.device().sms;
  if (RowsPerGroup(gemm.groups) > 40 && fills_card &&
      gemm.output.columns > wide.columns / 2)
    return RunWide(chain, gemm);
  RunNarrow(chain, gemm);
}

}  // namespace jax_moe::gpu::hopper
