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

// Roughly the time of a product, as the bytes that could be read in it.
double Cost(const Gemm& gemm) {
  // The arithmetic for this many rows takes as long as reading the weights.
  constexpr int kBalanceRows = 48;
  const double rows = gemm.m, columns = 1.0 * gemm.n * gemm.weights.matrices();
  return SizeOf(gemm.rows.dtype) *
         (columns * gemm.k * (1 + rows / kBalanceRows) +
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

// Each stripe packs the rows again, and each band decodes the weights again.
void CutBandsAndStripes(const Gemm& gemm, int64_t tasks, GemmPlan& plan) {
  constexpr int kMinColumns = 128;  // Four cache lines of each row of [k, n].
  const int64_t n = gemm.n;
  const int64_t most_stripes =
      CeilDiv(n, gemm.weights.transposed ? kPanelColumns : kMinColumns);
  // With a narrow side, the rows or the results outweigh the weights, and move
  // fastest a few whole rows at a time.
  constexpr int kRowsPerNarrowSide = 4;
  const int64_t narrow = std::min<int64_t>(n * gemm.weights.matrices(), gemm.k);
  const int64_t most_rows = std::min<int64_t>(
      RoundUp(CeilDiv(narrow * kRowsPerNarrowSide, 4), kRowMultiple),
      kMaxTaskRows);
  plan.bands =
      CutInto(std::max(CeilDiv(gemm.m, most_rows), tasks / most_stripes),
              gemm.m, kRowMultiple);

  // When the rows are too many to pack at once, all of a task's sums are live
  // together, and should take no more than a quarter of a 2 MiB L2.
  constexpr int kPackedAtOnce = 1 << 18;
  constexpr int kLiveSums = 1 << 17;
  const int64_t rows = RoundUp(std::min(plan.bands.size, gemm.m), kRowMultiple);
  const int sums = rows * gemm.k <= kPackedAtOnce ? kMaxTaskSums : kLiveSums;
  const int64_t panels =
      sums / (rows * gemm.weights.matrices() * kPanelColumns);
  plan.stripes = CutInto(
      std::max(CeilDiv(n, panels * kPanelColumns),
               std::min(CeilDiv(tasks, plan.bands.count), most_stripes)),
      n, kPanelColumns);
}

}  // namespace

std::vector<GemmPlan> PlanGroup(std::span<const Gemm> gemms, int threads,
                                int nodes) {
  // A task is one share of the work that is left on its node. Parts change the
  // rounding, so their shares depend on neither threads nor nodes.
  constexpr int kSharesPerThread = 2;
  constexpr int kPartShares = 48;
  const int shares =
      threads == 1 ? 1 : CeilDiv(threads * kSharesPerThread, nodes);

  double cost_left = 0;
  std::vector<double> left_on_node(nodes);
  for (const Gemm& gemm : gemms) {
    const double cost = Cost(gemm);
    cost_left += cost;
    left_on_node[gemm.node] += cost;
  }
  // From 3 to 15 microseconds.
  const double least_cost =
      std::clamp<double>(cost_left / kPartShares, 32 << 10, 128 << 10);

  std::vector<GemmPlan> plans;
  plans.reserve(gemms.size());
  int64_t tasks = 0, partial_sums = 0;
  for (const Gemm& gemm : gemms) {
    const double cost = Cost(gemm);
    const auto tasks_for = [&](double share) -> int64_t {
      return std::ceil(cost / std::max(share, least_cost));
    };
    GemmPlan& plan = plans.emplace_back();
    plan.first_task = tasks;
    plan.first_partial = partial_sums;
    plan.part_sums = gemm.m * gemm.weights.matrices() *
                     RoundUp(int64_t{gemm.n}, kPanelColumns);
    plan.parts = CutParts(gemm, tasks_for(cost_left / kPartShares),
                          (kMaxPartialSums - partial_sums) / plan.part_sums);
    CutBandsAndStripes(
        gemm, tasks_for(left_on_node[gemm.node] / shares) / plan.parts.count,
        plan);
    tasks += plan.tasks();
    if (plan.parts.count > 1) partial_sums += plan.parts.count * plan.part_sums;
    cost_left -= cost;
    left_on_node[gemm.node] -= cost;
  }
  return plans;
}

}  // namespace jax_moe::cpu
