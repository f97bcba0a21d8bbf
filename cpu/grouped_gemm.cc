// Cuts products into tasks. Tasks start large, which packs and decodes each
// operand the fewest times, and shrink with the work that is left, so that the
// threads finish together.

#include "cpu/grouped_gemm.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "common/portability.h"
#include "cpu/gemm.h"
#include "cpu/kernels.h"
#include "cpu/thread_count.h"
#include "cpu/thread_pool.h"

namespace jax_moe::cpu {
namespace {

static constexpr int kTaskRows = 384;
static constexpr int kTaskSums = 131072;
static constexpr int kShortDepth = 1024;
static constexpr int kMinTaskCost = 131072;
static constexpr int kSharesPerThread = 2;
static constexpr int kDepthShares = 48;
static constexpr int kMaxPartRows = 16;
static constexpr int kPartColumns = 2048;
static constexpr int kMinColumns = 128;
static constexpr int kBalanceRows = 48;
constexpr int64_t kMaxPartialSums = 1 << 20;

// Roughly the time of a product, in bytes of weights that could be read in it.
double Cost(const Gemm& gemm) {
  const double columns = 1.0 * gemm.n * gemm.weights.matrices();
  const double elements = columns * gemm.k * (1 + 1.0 * gemm.m / kBalanceRows) +
                          gemm.m * (columns + gemm.k);
  return elements * SizeOf(gemm.rows.dtype);
}

// How many tasks make each worth one of `shares` shares of the work left.
int64_t WantedTasks(double cost, double cost_left, int shares) {
  return std::ceil(cost / std::max<double>(cost_left / shares, kMinTaskCost));
}

// One axis of a product, cut into `count` pieces of `size`; the last may be
// shorter.
struct Cut {
  Cut() = default;
  Cut(int64_t length, int64_t pieces, int multiple)
      : size(RoundUp(CeilDiv(length, pieces), multiple)),
        count(CeilDiv(length, int64_t{size})) {}

  int64_t size;
  int64_t count;
};

struct Plan {
  int64_t tasks() const { return rows.count * columns.count * depth.count; }

  Cut rows, columns, depth;
  int64_t first_task;
  int64_t first_partial;  // With parts of k: the sums of one after the other's.
  int64_t part_size;
  int64_t first_counter;  // With parts of k: one for each range of columns.
};

// With few rows, [k, n] weights are cut along k, which leaves each task a
// contiguous piece to read. That changes the rounding, so unlike the other cuts
// it does not look at the number of threads.
Cut CutDepth(const Gemm& gemm, int64_t tasks, int64_t most_parts) {
  constexpr int kMultiple = 32;
  if (gemm.weights.transposed || gemm.m > kMaxPartRows) most_parts = 1;
  // Partial sums stay small beside the weights.
  most_parts = std::min(most_parts, gemm.k / (2 * kMultiple * gemm.m));
  const int64_t parts = tasks / CeilDiv(int64_t{gemm.n}, kPartColumns);
  return Cut(gemm.k, std::max<int64_t>(std::min(parts, most_parts), 1),
             kMultiple);
}

// Cutting columns packs the rows again; cutting rows decodes the weights again.
void CutRowsAndColumns(const Gemm& gemm, int64_t tasks, Plan& plan) {
  const int matrices = gemm.weights.matrices();
  const int64_t most_column_cuts = CeilDiv(
      int64_t{gemm.n}, gemm.weights.transposed ? kPanelColumns : kMinColumns);
  const int64_t row_cuts =
      std::max(CeilDiv(gemm.m, kTaskRows), tasks / most_column_cuts);
  plan.rows = Cut(gemm.m, row_cuts, 2 * kRowMultiple);

  const int64_t rows = RoundUp(std::min(plan.rows.size, gemm.m), kRowMultiple);
  const int sums = gemm.k <= kShortDepth && gemm.k * rows <= 262144
                       ? kMaxTaskSums
                       : kTaskSums;
  const int64_t widest =
      sums / (rows * matrices) / kPanelColumns * kPanelColumns;
  const int64_t column_cuts =
      std::max(CeilDiv(int64_t{gemm.n}, widest),
               std::min(CeilDiv(tasks, plan.rows.count), most_column_cuts));
  plan.columns = Cut(gemm.n, column_cuts, kPanelColumns);
}

class Schedule {
 public:
  Schedule(const Kernels& kernels, std::span<const Gemm> gemms)
      : kernels_(kernels), gemms_(gemms), plans_(gemms.size()) {
    double cost_left = 0;
    for (const Gemm& gemm : gemms) cost_left += Cost(gemm);
    const int threads = ThreadCount();
    const int shares = threads == 1 ? 1 : threads * kSharesPerThread;
    int64_t partial_sums = 0, counters = gemms.size();
    for (size_t i = 0; i < gemms.size(); ++i) {
      const Gemm& gemm = gemms[i];
      Plan& plan = plans_[i];
      const double cost = Cost(gemm);
      plan.part_size = gemm.m * gemm.weights.matrices() *
                       RoundUp(int64_t{gemm.n}, kPanelColumns);
      plan.depth = CutDepth(gemm, WantedTasks(cost, cost_left, kDepthShares),
                            (kMaxPartialSums - partial_sums) / plan.part_size);
      CutRowsAndColumns(
          gemm,
          std::max<int64_t>(
              WantedTasks(cost, cost_left, shares) / plan.depth.count, 1),
          plan);
      plan.first_task = tasks_;
      plan.first_partial = partial_sums;
      plan.first_counter = counters;
      tasks_ += plan.tasks();
      if (plan.depth.count > 1) {
        partial_sums += plan.depth.count * plan.part_size;
        counters += plan.columns.count;
      }
      cost_left -= cost;
    }
    counters_ = std::vector<Counter>(counters);
    if (partial_sums > 0) partials_ = PartialSums();
  }

  int64_t tasks() const { return tasks_; }

  // Runs tasks until none is left.
  void Work(Workspace& workspace) {
    Queue queue(*this);
    while (const std::optional<Claim> claim = queue.Pop()) {
      const Gemm& gemm = *claim->task.gemm;
      if (gemm.after >= 0) WaitFor(gemm.after);
      kernels_.multiply(claim->task, queue, workspace);
      if (!claim->task.partial || FinishPart(*claim)) {
        counters_[claim->index].value.fetch_add(1, std::memory_order_release);
      }
    }
  }

 private:
  struct alignas(64) Counter {
    std::atomic<int64_t> value = 0;
  };

  struct Claim {
    Task task;
    size_t index;  // Of the gemm.
    int64_t stripe;
    int64_t part;
  };

  // One thread's end of the schedule.
  class Queue final : public TaskQueue {
   public:
    explicit Queue(Schedule& schedule) : schedule_(schedule) {}

    const Task* Preview() override {
      next_ = schedule_.ClaimNext();
      if (!next_) return nullptr;
      next_->task.previewed = true;
      return &next_->task;
    }

    std::optional<Claim> Pop() {
      return next_ ? std::exchange(next_, std::nullopt) : schedule_.ClaimNext();
    }

   private:
    Schedule& schedule_;
    std::optional<Claim> next_;
  };

  // Tasks are claimed in order and no running task waits, so waiting for an
  // earlier product cannot deadlock.
  std::optional<Claim> ClaimNext() {
    int64_t number = next_task_.value.fetch_add(1, std::memory_order_relaxed);
    if (number >= tasks_) return std::nullopt;
    const size_t index =
        std::ranges::upper_bound(plans_, number, {}, &Plan::first_task) -
        plans_.begin() - 1;
    const Gemm& gemm = gemms_[index];
    const Plan& plan = plans_[index];
    number -= plan.first_task;
    const int64_t part = number % plan.depth.count;
    const int64_t stripe = number / plan.depth.count % plan.columns.count;
    const int64_t band = number / plan.depth.count / plan.columns.count;

    Task task = {};
    task.gemm = &gemm;
    task.first_row = band * plan.rows.size;
    task.rows = std::min(plan.rows.size, gemm.m - task.first_row);
    task.first_column = stripe * plan.columns.size;
    task.columns =
        std::min<int64_t>(plan.columns.size, gemm.n - task.first_column);
    task.first_k = part * plan.depth.size;
    task.depth = std::min<int64_t>(plan.depth.size, gemm.k - task.first_k);

    if (plan.depth.count > 1) {
      task.partial = partials_ + plan.first_partial + part * plan.part_size +
                     task.first_column * task.rows * gemm.weights.matrices();
    }
    return Claim{task, index, stripe, part};
  }

  // The calling thread's, which runs one group at a time.
  static float* PartialSums() {
    struct alignas(64) Buffer {
      float sums[kMaxPartialSums];
    };
    thread_local const std::unique_ptr<Buffer> buffer(new Buffer);
    return buffer->sums;
  }

  void WaitFor(int index) const {
    const int64_t results =
        plans_[index].rows.count * plans_[index].columns.count;
    const std::atomic<int64_t>& finished = counters_[index].value;
    for (Backoff backoff; finished.load(std::memory_order_acquire) < results;) {
      backoff.Pause();
    }
  }

  // The last part to finish adds them all, in the order of k, and returns true.
  bool FinishPart(const Claim& claim) {
    const Plan& plan = plans_[claim.index];
    std::atomic<int64_t>& finished =
        counters_[plan.first_counter + claim.stripe].value;
    if (finished.fetch_add(1, std::memory_order_acq_rel) + 1 <
        plan.depth.count) {
      return false;
    }
    Task task = claim.task;
    task.partial -= claim.part * plan.part_size;
    kernels_.finish_parts(task, plan.depth.count, plan.part_size);
    return true;
  }

  const Kernels& kernels_;
  const std::span<const Gemm> gemms_;
  std::vector<Plan> plans_;
  // First each product's finished results, then finished parts of k.
  std::vector<Counter> counters_;
  float* partials_ = nullptr;
  int64_t tasks_ = 0;
  Counter next_task_;
};

}  // namespace

void MultiplyGroup(const Kernels& kernels, std::span<const Gemm> gemms) {
  Schedule schedule(kernels, gemms);
  ParallelFor(Stage::kMultiply,
              std::min<int64_t>(schedule.tasks(), ThreadCount()),
              [&](int64_t, Workspace& workspace) { schedule.Work(workspace); });
}

}  // namespace jax_moe::cpu
