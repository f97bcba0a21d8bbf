// Tasks start large, which packs and decodes each operand the fewest times, and
// shrink with the work that is left, so that the threads finish together.

#include "cpu/gemm_plan.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <span>
#include <vector>

#include "common/portability.h"
#include "cpu/gemm.h"

namespace jax_moe::cpu {
namespace {

int PackedSize(const Gemm& gemm) {
  return gemm.round_rows ? 1 : SizeOf(gemm.rows.dtype);
}

// Roughly the time of a product, as the bytes that could be read in it.
double Cost(const Gemm& gemm) {
  // The arithmetic for this many rows takes as long as reading the weights.
  constexpr int kBalanceRows = 48;
  const double rows = gemm.m, columns = 1.0 * gemm.n * gemm.weights.matrices();
  const int size = PackedSize(gemm);
  const double stored = gemm.weights.Bits(gemm.rows.dtype) / (8.0 * size);
  return size * (columns * gemm.k * (stored + rows / kBalanceRows) +
                 rows * (columns + gemm.k));
}

Cut CutInto(int64_t pieces, int64_t length, int multiple) {
  const int64_t size =
      RoundUp(CeilDiv(length, std::max<int64_t>(pieces, 1)), multiple);
  return {size, CeilDiv(length, size)};
}

// With few rows, [k, n] weights are cut along k, which leaves each task whole
// pages to read.
Cut CutParts(const Gemm& gemm, int64_t tasks, int64_t most_parts) {
  constexpr int kMaxPartRows = 16;
  constexpr int kPageColumns = 2048;
  constexpr int kDepthPerRow = 64;  // Keeps partial sums small beside weights.
  if (gemm.weights.transposed || gemm.m > kMaxPartRows) return {gemm.k, 1};
  return CutInto(std::min({tasks / CeilDiv(int64_t{gemm.n}, kPageColumns),
                           gemm.k / (kDepthPerRow * gemm.m), most_parts}),
                 gemm.k, kDepthPerRow / 2);
}

// The most rows that a task can pack at once.
int64_t PackableRows(const Gemm& gemm) {
  const int64_t row_bytes =
      RoundUp(std::max<int64_t>(gemm.k, 1), kMaxPanelDepth) * PackedSize(gemm);
  return kMaxPackedBytes / row_bytes / kRowMultiple * kRowMultiple;
}

// The fewest stripes that leave room for the sums of such bands.
int64_t FewestStripes(const Gemm& gemm, const Cut& bands) {
  // When the rows are too many to pack at once, all of a task's sums are live
  // together, and should take no more than a quarter of a 2 MiB L2.
  constexpr int kLiveSums = 1 << 17;
  const int64_t rows = RoundUp(std::min(bands.size, gemm.m), kRowMultiple);
  const int sums = rows <= PackableRows(gemm) ? kMaxTaskSums : kLiveSums;
  const int64_t panels =
      sums / (rows * gemm.weights.matrices() * kPanelColumns);
  return CeilDiv(int64_t{gemm.n}, panels * kPanelColumns);
}

// Each band reads the weights again, and each stripe packs the rows again, at
// about twice the cost.
int64_t FewestBands(const Gemm& gemm) {
  const int64_t columns = int64_t{gemm.n} * gemm.weights.matrices();
  // With a narrow side, the rows or the results outweigh the weights, and move
  // fastest a few whole rows at a time.
  const int64_t narrow =
      std::clamp<int64_t>(std::min<int64_t>(columns, gemm.k), 1, kMaxTaskRows);
  const int64_t tall = CeilDiv(gemm.m, RoundUp(narrow, kRowMultiple));
  const int64_t packable =
      CeilDiv(gemm.m, std::max<int64_t>(PackableRows(gemm), kRowMultiple));
  const auto traffic = [&](int64_t count) {
    const Cut bands = CutInto(count, gemm.m, kRowMultiple);
    return bands.count * columns + 2 * gemm.m * FewestStripes(gemm, bands);
  };
  return packable > tall && traffic(packable) < traffic(tall) ? packable : tall;
}

void CutBandsAndStripes(const Gemm& gemm, int64_t tasks, GemmPlan& plan) {
  // Four cache lines of each row of [k, n], unless that is all of it.
  constexpr int kRunColumns = 128;
  const int64_t n = gemm.n;
  const int64_t most_stripes =
      CeilDiv(n, gemm.weights.transposed ? kPanelColumns
                 : n > kRunColumns       ? kRunColumns
                                         : kRunColumns / 2);
  // One panel is little to decode again, so its bands may be half as tall.
  plan.bands =
      CutInto(std::max(FewestBands(gemm), tasks / most_stripes), gemm.m,
              n <= kPanelColumns ? kRowMultiple / 2 : kRowMultiple);
  plan.stripes = CutInto(
      std::max(FewestStripes(gemm, plan.bands),
               std::min(CeilDiv(tasks, plan.bands.count), most_stripes)),
      n, kPanelColumns);
}

}  // namespace

std::vector<GemmPlan> PlanGroup(std::span<const Gemm> gemms, int threads,
                                int nodes) {
  // A task is one share of the work that is left on its node. Parts change the
  // rounding, so their shares depend on neither threads nor nodes.
  constexpr int kPartShares = 48;
  // Many products balance the threads with little cutting, which has a cost.
  const bool many = std::ssize(gemms) >= 2 * threads;
  const int shares =
      threads == 1 ? 1 : CeilDiv((many ? 1 : 2) * threads, nodes);

  double cost_left = 0;
  std::vector<double> left_on_node(nodes);
  for (const Gemm& gemm : gemms) {
    const double cost = Cost(gemm);
    cost_left += cost;
    left_on_node[gemm.node] += cost;
  }
  // From 3 to 8 microseconds.
  const double least_cost =
      std::clamp<double>(cost_left / kPartShares, 32 << 10, 64 << 10);

  std::vector<GemmPlan> plans;
  plans.reserve(gemms.size());
  int64_t tasks = 0, bands = 0, partial_sums = 0;
  for (const Gemm& gemm : gemms) {
    const double cost = Cost(gemm);
    const auto tasks_for = [&](double share) -> int64_t {
      return std::ceil(cost / std::max(share, least_cost));
    };
    GemmPlan& plan = plans.emplace_back();
    plan.first_task = tasks;
    plan.first_band = bands;
    plan.first_partial = partial_sums;
    plan.part_sums = gemm.m * gemm.weights.matrices() *
                     RoundUp(int64_t{gemm.n}, kPanelColumns);
    plan.parts = CutParts(gemm, tasks_for(cost_left / kPartShares),
                          (kMaxPartialSums - partial_sums) / plan.part_sums);
    CutBandsAndStripes(
        gemm, tasks_for(left_on_node[gemm.node] / shares) / plan.parts.count,
        plan);
    tasks += plan.tasks();
    bands += plan.bands.count;
    if (plan.parts.count > 1) partial_sums += plan.parts.count * plan.part_sums;
    cost_left -= cost;
    left_on_node[gemm.node] -= cost;
  }
  return plans;
}

}  // namespace jax_moe::cpu
