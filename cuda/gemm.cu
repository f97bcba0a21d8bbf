#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>

#include "cuda/device.h"
#include "cuda/elements.cuh"
#include "cuda/gemm.h"
#include "cuda/hopper/plan.h"
#include "cuda/launch.cuh"
#include "cuda/mma/plan.h"

namespace jax_moe::gpu {
namespace {

bool RunsOnTma(const Device& device, const Gemm& gemm) {
  return ChooseKernel(device).kernel == kWgmma && hopper::Supports(gemm) &&
         (gemm.quantized() || !mma::IsSkinny(device, gemm));
}

}  // namespace

int RowsPerGroup(const Groups& groups) {
  return groups.sizes ? CeilDiv(int64_t{groups.rows}, groups.count) : 1;
}

int PassesPerTile(int steps, int64_t count, int64_t blocks) {
  constexpr int kWorthFinding = 16;  // Steps.
  constexpr int kTilesPerBlock = 4;  // To even out the load.
  const int64_t passes = std::min<int64_t>(kWorthFinding / steps,
                                           count / (kTilesPerBlock * blocks));
  return std::bit_floor<uint64_t>(std::max<int64_t>(passes, 1));
}

int MaxTiles(const Gemm& gemm, const Tiling& tiling) {
  const Groups& groups = gemm.groups;
  const int64_t used =
      groups.sizes
          ? std::min({groups.count, groups.window.experts, groups.rows})
          : groups.rows;
  return CheckedCount((used + (groups.rows - used) / tiling.rows) *
                      tiling.column_tiles);
}

int64_t UsefulBlocks(const Gemm& gemm, const Tiling& tiling) {
  constexpr int kClearedPerBlock = 1 << 15;
  const int64_t cleared =
      gemm.output.clear_rest ? gemm.groups.rows * gemm.output.stride : 0;
  return std::max<int64_t>(MaxTiles(gemm, tiling), cleared / kClearedPerBlock);
}

bool CanLeaveParts(const Device& device, const Gemm& gemm,
                   const Matrices& weights) {
  return RunsOnTma(device, gemm) && gemm.transform.gated &&
         hopper::CanMap(weights, SizeOf(gemm.dtype));
}

bool PrefersEncodedRows(const Device& device, const Gemm& gemm) {
  return gemm.quantized() && BitsOf(gemm.encodings[0].code) == 8 &&
         gemm.depth % kPackBytes == 0 && RunsOnTma(device, gemm) &&
         hopper::GainsByEncodedRows(device, gemm);
}

void RunGemm(Chain& chain, const Gemm& request) {
  Gemm gemm = request;
  gemm.transposed |= gemm.quantized();
  // An identity is no activation, unless it is what puts the weights first.
  Transform& transform = gemm.transform;
  if (!transform.gated && !transform.weights &&
      transform.activation.kind == ActivationKind::kIdentity &&
      std::isinf(transform.activation.limit))
    transform.activated = false;
  // One column lies the same way in both orientations, and loads wider as a
  // row.
  if (!gemm.transposed && gemm.weights[0].row_stride == 1) {
    gemm.transposed = true;
    for (Matrices& matrices : gemm.weights) matrices.row_stride = gemm.depth;
  }
  if (RunsOnTma(chain.device(), gemm)) return hopper::Run(chain, gemm);
  mma::Run(chain, gemm);
}

void RunGemms(Chain& chain, Gemm first, const Gemm& second) {
  if (!first.quantized() && !second.quantized() &&
      mma::IsShallowSequel(chain.device(), second)) {
    first.sequel = {second.weights[0], second.transposed,
                    second.transform.weights, second.output};
    return RunGemm(chain, first);
  }
  RunGemm(chain, first);
  RunGemm(chain, second);
}

}  // namespace jax_moe::gpu
