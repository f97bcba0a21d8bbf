#include <cuda.h>
#include <cudaTypedefs.h>

#include <algorithm>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <utility>

#include "cuda/codes.cuh"
#include "cuda/elements.cuh"
#include "cuda/epilogue.cuh"
#include "cuda/hopper/pipeline.cuh"
#include "cuda/hopper/plan.h"
#include "cuda/launch.cuh"

namespace jax_moe::gpu::hopper {
namespace {

constexpr int kElementBytes = 2;

// What TMA moves at once.
struct Box {
  int lines;
  int element_bytes = kElementBytes;
  int line_bytes = kLineBytes;
};

// Boxes of swizzled lines, from one matrix or a stack. Reads beyond the
// edges give zeros, and writes there are dropped.
CUtensorMap MapLines(const Matrices& matrices, int64_t stack, int64_t rows,
                     int64_t columns, Box box) {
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
      cuuint64_t(matrices.row_stride) * box.element_bytes,
      cuuint64_t(matrices.matrix_stride) * box.element_bytes};
  const cuuint32_t extent[] = {cuuint32_t(box.line_bytes / box.element_bytes),
                               cuuint32_t(box.lines), 1},
                   steps[] = {1, 1, 1};
  CUtensorMap map;
  const CUresult status = encode(
      &map,
      box.element_bytes == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                             : CU_TENSOR_MAP_DATA_TYPE_UINT16,
      stack ? 3 : 2, const_cast<void*>(matrices.data), sizes, strides, extent,
      steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
      box.line_bytes == kLineBytes ? CU_TENSOR_MAP_SWIZZLE_128B
                                   : CU_TENSOR_MAP_SWIZZLE_64B,
      CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS)
    throw std::runtime_error("encoding a TMA map: driver error " +
                             std::to_string(status));
  return map;
}

template <typename Config>
void MapOperands(Plan& plan) {
  const Gemm& gemm = plan.gemm;
  const Output& output = gemm.output;
  const int stack = gemm.groups.window.layers * gemm.groups.window.experts;
  const auto map_weights = [&](const Matrices& weights, int depth,
                               int columns) {
    if (Config::kScaled)
      return MapLines(weights, stack, columns, BytesOf(Config::kCode, depth),
                      {kBlockColumns, 1, Config::kWeightLineBytes});
    return gemm.transposed
               ? MapLines(weights, stack, columns, depth, {kBlockColumns})
               : MapLines(weights, stack, depth, columns, {Config::kStepDepth});
  };
  for (int i = 0; i <= gemm.transform.gated; ++i)
    plan.weight_maps[i] =
        map_weights(gemm.weights[i], gemm.depth, output.columns);
  if (gemm.sequel.output.data)
    plan.sequel_map = map_weights(gemm.sequel.weights, output.columns,
                                  gemm.sequel.output.columns);
  constexpr int kRowBytes = Config::kRowBits / 8;
  if (!gemm.rows.gather)
    plan.row_map = MapLines(
        {gemm.rows.data, 0, gemm.rows.stride * kElementBytes / kRowBytes}, 0,
        gemm.groups.rows, gemm.depth, {plan.row_box, kRowBytes});
  plan.store_by_tma = !output.is_float && !output.scatter && !output.scales &&
                      gemm.groups.sizes &&
                      IsPackAligned(output.data, output.stride * kElementBytes);
  if (plan.store_by_tma)
    plan.output_map = MapLines({output.data, 0, output.stride}, 0,
                               gemm.groups.rows, output.columns, {kChunkRows});
}

int64_t RowPacks(const Gemm& gemm) {
  return gemm.rows.stride * kElementBytes / kPackBytes;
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
                        gemm.weights[0].matrix_stride * gemm.WeightUnitBytes() /
                        blocks;
  return std::min<int64_t>(share, kMost) / kPrefetchUnit * kPrefetchUnit;
}

// As many stages as fit.
template <typename Config>
Layout LayoutOf(const Device& device, const Gemm& gemm, int weight_blocks,
                int rows, int splits) {
  constexpr int kReservedBytes = 1024;  // The driver's, in each block.
  const int budget =
      (device.shared_bytes + kReservedBytes) / Config::kBlocksPerSm -
      kReservedBytes;
  // The second block's products are then of the bytes that follow the first,
  // and are not stored.
  if (Config::kConsumers == 1 && !Config::kScaled && !gemm.transform.gated &&
      gemm.output.columns <= kBlockColumns)
    weight_blocks = 1;
  const int scales_offset = weight_blocks * Config::kWeightBlockBytes +
                            rows * Config::kRowLines * kLineBytes;
  const int stage =
      RoundUp<int>(scales_offset + weight_blocks * Config::kBlockScaleBytes +
                       gemm.rows.encoded * Config::kConsumers *
                           Config::kMaxRows * sizeof(float),
                   kSwizzleBytes);
  const int staging =
      weight_blocks == 1 ? kBlockBytes : Config::kConsumers * rows * kLineBytes;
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
          .scales_offset = scales_offset,
          .staging_offset = stages * stage,
          .sums_offset = stages * stage + staging,
          .rows_offset = rows_offset,
          .slot_bytes = slot,
          .control_offset = rows_offset + kTileSlots * slot};
}

// Too few tiles cannot draw the memory's bandwidth: split their depth.
int SplitsOf(const Device& device, const Gemm& gemm, int64_t tiles, int steps) {
  constexpr int kMaxCluster = 8, kMaxSumsBytes = 32 << 10;
  // Steps of codes take longer than their loads.
  const int min_steps = gemm.quantized() ? 2 : 8;
  const int most =
      std::min(kMaxCluster, kMaxSumsBytes / SplitBytes(gemm.groups));
  int splits = 1;
  // Long runs of them also gain by a second block on each SM.
  const auto room = [&] {
    return device.sms * (gemm.quantized() && steps >= 16 * splits ? 2 : 1);
  };
  while (2 * splits <= most && 2 * splits * tiles <= room() &&
         steps >= 2 * splits * min_steps)
    splits *= 2;
  // A long tile of few columns leaves its SM waiting, so a second block helps.
  const bool slender = !gemm.transform.gated &&
                       gemm.output.columns <= 2 * kBlockColumns &&
                       steps >= 8 * min_steps;
  if (splits == 1 && slender && tiles <= device.sms) return 2;
  return splits;
}

template <typename Config>
void RunAs(Chain& chain, const Gemm& gemm, int rows, bool take_turns) {
  const Device& device = chain.device();
  const int weight_blocks = take_turns ? 2 : 2 * Config::kConsumers,
            steps = CeilDiv(gemm.depth, Config::kStepDepth);
  const auto tiling = [&](int passes) {
    return TilingOf(rows, PassColumns(gemm, weight_blocks), passes,
                    gemm.output.columns);
  };
  const int passes = MaxTiles(gemm, tiling(1));
  // The first of a layer's two GEMMs leaves room for the second to start,
  // unless its own tiles are few enough to run at once.
  const bool leave_room =
      !Config::kScaled && gemm.transform.gated &&
      (passes > 2 * device.sms || RowsPerGroup(gemm.groups) > 2);
  const int blocks =
      std::min(Config::kBlocksPerSm, leave_room ? 1 : 2) * device.sms;
  const int splits = Config::kConsumers == 1 && rows == kChunkRows
                         ? SplitsOf(device, gemm, passes, steps)
                         : 1;
  Plan plan = {
      .gemm = gemm,
      .tiling = tiling(PassesPerTile(steps, passes, blocks)),
      .layout = LayoutOf<Config>(device, gemm, weight_blocks, rows, splits),
      .token_step = gemm.rows.gather ? unsigned(RowPacks(gemm)) : 1,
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
  MapOperands<Config>(plan);
  const Grid grid = {
      .blocks = std::min<int64_t>(UsefulBlocks(gemm, plan.tiling),
                                  blocks / plan.splits) *
                plan.splits,
      .threads = Config::kThreads,
      .shared_bytes = plan.layout.control_offset + int{sizeof(Control)},
      .cluster = plan.splits};
  plan.opening_bytes = OpeningBytes(gemm, grid.blocks);
  if (gemm.dtype == DType::kF16)
    return Launch<__half, Config>(chain, grid, plan);
  Launch<__nv_bfloat16, Config>(chain, grid, plan);
}

int CountTiles(const Gemm& gemm, int rows, int weight_blocks) {
  return MaxTiles(gemm, TilingOf(rows, PassColumns(gemm, weight_blocks), 1,
                                 gemm.output.columns));
}

bool IsWide(const Device& device, const Gemm& gemm) {
  const int height = RowsPerGroup(gemm.groups);
  return height >= (gemm.quantized() ? 16 : 8) &&
         CountTiles(gemm, 128, 4) >= (height >= 24 ? 1 : 4) * device.sms &&
         gemm.output.columns > PassColumns(gemm, 2);
}

template <typename Config>
void RunWide(Chain& chain, const Gemm& gemm) {
  const int height = RowsPerGroup(gemm.groups);
  // With a short depth the stores weigh most. Gathering for one consumer at a
  // time would be too slow, as would one consumer's decoding for few rows, or
  // its scaling of sums.
  const bool take_turns = !gemm.rows.gather && gemm.depth <= 1536 &&
                          Config::kOperands != Operands::kBytes &&
                          (!Config::kScaled || height > 64);
  // 128 rows leave room for a fourth stage, which weights from memory need.
  // But where the groups just fill the card, splitting one would add a whole
  // wave.
  const bool one_wave =
      height >= 56 && height <= 100 &&
      int64_t{gemm.groups.count} *
              CeilDiv(gemm.output.columns, PassColumns(gemm, 4)) <=
          chain.device().sms;
  const bool tallest = take_turns ? height > 64 : height > 256 || one_wave;
  const int rows = tallest ? Config::kMaxRows : height > 20 ? 128 : 64;
  RunAs<Config>(chain, gemm, std::min(rows, Config::kMaxRows), take_turns);
}

template <typename Config>
void RunNarrow(Chain& chain, const Gemm& gemm) {
  const Groups& groups = gemm.groups;
  const int tokens = groups.top_k.div(groups.rows);
  // A router may send most tokens to a few experts. Plain weights lose little
  // by leaving room for that.
  const int crowded = groups.sizes && groups.top_k > 1 && !Config::kScaled
                          ? std::min(tokens / 2, 2 * kChunkRows)
                          : 0;
  int rows = RoundUp(std::min({std::max(3 * RowsPerGroup(groups), crowded),
                               tokens, Config::kMaxRows}),
                     kChunkRows);
  // Shorter tiles put idle SMs to work.
  const bool one_block =
      gemm.output.columns <= kBlockColumns && !gemm.transform.gated;
  while (rows > kChunkRows && CountTiles(gemm, rows - kChunkRows, 2) <=
                                  (1 + one_block) * chain.device().sms)
    rows -= kChunkRows;
  RunAs<Config>(chain, gemm, rows, false);
}

template <Operands kOperands, Code kCode = Code::kInt8>
void RunOn(Chain& chain, const Gemm& gemm) {
  if (IsWide(chain.device(), gemm))
    return RunWide<Config<kWide, kOperands, kCode>>(chain, gemm);
  RunNarrow<Config<kNarrow, kOperands, kCode>>(chain, gemm);
}

// A 4-bit row must not end in padding, and scales are indexed in 32 bits.
bool CanDecode(const Gemm& gemm) {
  const Encoding &first = gemm.encodings[0],
                 &last = gemm.encodings[gemm.transform.gated];
  const bool by_column =
      first.code == Code::kE4M3 || (first.out_shift | last.out_shift) == 0;
  return gemm.depth % 2 == 0 && by_column &&
         first.scale_type == last.scale_type &&
         first.in_shift == last.in_shift &&
         std::in_range<uint32_t>(
             std::max(first.matrix_stride, last.matrix_stride) *
             SizeOf(first.scale_type));
}

}  // namespace

bool CanMap(const Matrices& matrices, int unit_bytes) {
  return IsPackAligned(
      matrices.data,
      (matrices.row_stride | matrices.matrix_stride) * unit_bytes);
}

bool Supports(const Gemm& gemm) {
  return SizeOf(gemm.dtype) == kElementBytes &&
         CanMap({gemm.rows.data, 0, gemm.rows.stride}, kElementBytes) &&
         (!gemm.rows.gather ||
          std::in_range<uint32_t>(gemm.groups.top_k.div(gemm.groups.rows) *
                                  RowPacks(gemm))) &&
         CanMap(gemm.weights[0], gemm.WeightUnitBytes()) &&
         CanMap(gemm.weights[gemm.transform.gated], gemm.WeightUnitBytes()) &&
         (!gemm.quantized() || CanDecode(gemm));
}

bool GainsByEncodedRows(const Device& device, const Gemm& gemm) {
  // Adjacent rows have a scale for each step, which must be able to take in the
  // weights' for a consumer's columns.
  const Encoding& encoding = gemm.encodings[0];
  const bool takes_scales =
      gemm.rows.gather || encoding.in_shift == kWholeRowShift ||
      (encoding.out_shift >= 7 && encoding.first_row == 0);
  return takes_scales && RowsPerGroup(gemm.groups) >= 24 &&
         IsWide(device, gemm);
}

void Run(Chain& chain, const Gemm& gemm) {
  if (!gemm.quantized()) return RunOn<Operands::kPlain>(chain, gemm);
  const Code code = gemm.encodings[0].code;
  if (gemm.rows.encoded && code == Code::kInt8)
    return RunWide<Config<kWide, Operands::kBytes, Code::kInt8>>(chain, gemm);
  if (gemm.rows.encoded)
    return RunWide<Config<kWide, Operands::kBytes, Code::kE4M3>>(chain, gemm);
  WithCode(code, [&]<Code kCode>(std::integral_constant<Code, kCode>) {
    RunOn<Operands::kDecoded, kCode>(chain, gemm);
  });
}

}  // namespace jax_moe::gpu::hopper
