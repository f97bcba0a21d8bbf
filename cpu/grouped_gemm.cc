// Cuts products into tasks. Tasks start large, which packs and decodes each
// operand the fewest times, and shrink with the work that is left, so that the
// threads finish together.

#include "cpu/grouped_gemm.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "common/portability.h"
#include "cpu/kernels.h"
#include "cpu/product.h"
#include "cpu/thread_count.h"
#include "cpu/thread_pool.h"

namespace jax_moe::cpu {
namespace {

static constexpr int kTaskRows = 384;
static constexpr int kTaskSums = 131072;
static constexpr int kShortDepth = 1024;
static constexpr int kMinTaskCost = 131072;
static constexpr int kSharesPerThread = 3;
static constexpr int kDepthShares = 64;
static constexpr int kMaxPartRows = 16;
static constexpr int kPartColumns = 2048;
static constexpr int kMinColumns = 128;
static constexpr int kBalanceRows = 48;
constexpr int64_t kMaxPartialSums = 1 << 20;

// Roughly the time of a product, in bytes of weights that could be read in it.
double Cost(const Product& product) {
  const double columns = 1.0 * product.n * product.weights.matrices();
  const double elements =
      columns * product.k * (1 + 1.0 * product.m / kBalanceRows) +
      product.m * (columns + product.k);
  return elements * SizeOf(product.rows.dtype);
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
Cut CutDepth(const Product& product, int64_t tasks, int64_t most_parts) {
  constexpr int kMultiple = 32;
  if (product.weights.transposed || product.m > kMaxPartRows) most_parts = 1;
  // Partial sums stay small beside the weights.
  most_parts = std::min(most_parts, product.k / (2 * kMultiple * product.m));
  const int64_t parts = tasks / CeilDiv(int64_t{product.n}, kPartColumns);
  return Cut(product.k, std::max<int64_t>(std::min(parts, most_parts), 1),
             kMultiple);
}

// Cutting columns packs the rows again; cutting rows decodes the weights again.
void CutRowsAndColumns(const Product& product, int64_t tasks, Plan& plan) {
  const int matrices = product.weights.matrices();
  const int64_t most_column_cuts =
      CeilDiv(int64_t{product.n},
              product.weights.transposed ? kPanelColumns : kMinColumns);
  const int64_t row_cuts =
      std::max(CeilDiv(product.m, kTaskRows), tasks / most_column_cuts);
  plan.rows = Cut(product.m, row_cuts, 2 * kRowMultiple);

  const int64_t rows =
      RoundUp(std::min(plan.rows.size, product.m), kRowMultiple);
  const int sums = product.k <= kShortDepth && product.k * rows <= 262144
                       ? kMaxTaskSums
                       : kTaskSums;
  const int64_t widest =
      sums / (rows * matrices) / kPanelColumns * kPanelColumns;
  const int64_t column_cuts =
      std::max(CeilDiv(int64_t{product.n}, widest),
               std::min(CeilDiv(tasks, plan.rows.count), most_column_cuts));
  plan.columns = Cut(product.n, column_cuts, kPanelColumns);
}

class Schedule {
 public:
  Schedule(const Kernels& kernels, std::span<const Product> products)
      : kernels_(kernels), products_(products), plans_(products.size()) {
    double cost_left = 0;
    for (const Product& product : products) cost_left += Cost(product);
    const int threads = ThreadCount();
    const int shares = threads == 1 ? 1 : threads * kSharesPerThread;
    int64_t partial_sums = 0, counters = products.size();
    for (size_t i = 0; i < products.size(); ++i) {
      const Product& product = products[i];
      Plan& plan = plans_[i];
      const double cost = Cost(product);
      plan.part_size = product.m * product.weights.matrices() *
                       RoundUp(int64_t{product.n}, kPanelColumns);
      plan.depth = CutDepth(product, WantedTasks(cost, cost_left, kDepthShares),
                            (kMaxPartialSums - partial_sums) / plan.part_size);
      CutRowsAndColumns(
          product,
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

  void Run(int64_t number, Workspace& workspace) {
    const size_t index =
        std::ranges::upper_bound(plans_, number, {}, &Plan::first_task) -
        plans_.begin() - 1;
    const Product& product = products_[index];
    const Plan& plan = plans_[index];
    number -= plan.first_task;
    const int64_t part = number % plan.depth.count;
    const int64_t stripe = number / plan.depth.count % plan.columns.count;
    const int64_t band = number / plan.depth.count / plan.columns.count;

    Task task = {};
    task.product = &product;
    task.first_row = band * plan.rows.size;
    task.rows = std::min(plan.rows.size, product.m - task.first_row);
    task.first_column = stripe * plan.columns.size;
    task.columns =
        std::min<int64_t>(plan.columns.size, product.n - task.first_column);
    task.first_k = part * plan.depth.size;
    task.depth = std::min<int64_t>(plan.depth.size, product.k - task.first_k);

    if (product.after >= 0) WaitFor(product.after);
    if (plan.depth.count == 1) {
      kernels_.multiply(task, workspace);
    } else if (!RunPart(task, plan, part, stripe, workspace)) {
      return;
    }
    counters_[index].value.fetch_add(1, std::memory_order_release);
  }

 private:
  struct alignas(64) Counter {
    std::atomic<int64_t> value = 0;
  };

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
  bool RunPart(Task task, const Plan& plan, int64_t part, int64_t stripe,
               Workspace& workspace) {
    float* first_part =
        partials_ + plan.first_partial +
        task.first_column * task.rows * task.product->weights.matrices();
    task.partial = first_part + part * plan.part_size;
    kernels_.multiply(task, workspace);
    std::atomic<int64_t>& finished =
        counters_[plan.first_counter + stripe].value;
    if (finished.fetch_add(1, std::memory_order_acq_rel) + 1 <
        plan.depth.count) {
      return false;
    }
    task.partial = first_part;
    kernels_.finish_parts(task, plan.depth.count, plan.part_size);
    return true;
  }

  const Kernels& kernels_;
  const std::span<const Product> products_;
  std::vector<Plan> plans_;
  // First each product's finished results, then finished parts of k.
  std::vector<Counter> counters_;
  float* partials_ = nullptr;
  int64_t tasks_ = 0;
};

}  // namespace

void MultiplyGroup(const Kernels& kernels, std::span<const Product> products) {
  Schedule schedule(kernels, products);
  ParallelFor(Stage::kMultiply, schedule.tasks(),
              [&](int64_t task, Workspace& workspace) {
                schedule.Run(task, workspace);
              });
}

}  // namespace jax_moe::cpu
