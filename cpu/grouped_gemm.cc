#include "cpu/grouped_gemm.h"

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <iterator>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "cpu/gemm.h"
#include "cpu/gemm_plan.h"
#include "cpu/kernels.h"
#include "cpu/stats.h"
#include "cpu/thread_count.h"
#include "cpu/thread_pool.h"
#include "cpu/topology.h"

namespace jax_moe::cpu {
namespace {

// The calling thread's, which runs one group at a time.
float* PartialSums() {
  struct alignas(64) Buffer {
    float sums[kMaxPartialSums];
  };
  thread_local const std::unique_ptr<Buffer> buffer(new Buffer);
  return buffer->sums;
}

// Hands a group's tasks to the threads. Each node has a line of them, which is
// served in order: first by its own threads, and by others once theirs is
// empty. A task waits only before it starts and only for earlier ones of its
// line, so the waits cannot deadlock.
class Schedule {
 public:
  Schedule(const Kernels& kernels, std::span<const Gemm> gemms)
      : kernels_(kernels),
        gemms_(gemms),
        topology_(Topology::Get()),
        plans_(PlanGroup(gemms, ThreadCount(), topology_.size())),
        tasks_(plans_.back().first_task + plans_.back().tasks()),
        threads_(std::min<int64_t>(tasks_, ThreadCount())),
        partials_(PartialSums()),
        finished_stripes_(plans_.back().first_band + plans_.back().bands.count),
        finished_parts_(tasks_),
        lines_(topology_.size()) {
    for (Line& line : lines_) line.stretches.reserve(gemms.size());
    for (size_t i = 0; i < gemms.size(); ++i) {
      Line& line = lines_[gemms[i].node];
      line.stretches.push_back({line.tasks, i});
      line.tasks += plans_[i].tasks();
    }
  }

  ~Schedule() {
    const int64_t remote = remote_tasks_.load(std::memory_order_relaxed);
    stats.local_tasks.fetch_add(tasks_ - remote, std::memory_order_relaxed);
    stats.remote_tasks.fetch_add(remote, std::memory_order_relaxed);
  }

  int threads() const { return threads_; }

  // Runs tasks until none is left.
  void Work(Workspace& workspace) {
    Queue queue(*this);
    while (const std::optional<Claim> claim = queue.Pop()) {
      const Gemm& gemm = *claim->task.gemm;
      if (gemm.after >= 0) WaitForRows(plans_[gemm.after], claim->task);
      kernels_.multiply(claim->task, queue, workspace);
      if (!claim->task.partial || FinishPart(*claim)) {
        StripesOf(plans_[claim->gemm], claim->task.first_row)
            .fetch_add(1, std::memory_order_release);
      }
    }
  }

 private:
  // On a cache line of its own.
  struct alignas(64) Counter : std::atomic<int64_t> {};

  struct Line {
    // The tasks of one product, which start at `first` in the line.
    struct Stretch {
      int64_t first;
      size_t gemm;
    };

    std::vector<Stretch> stretches;
    int64_t tasks = 0;
    Counter next{};
  };

  struct Claim {
    Task task;
    int64_t number;
    size_t gemm;
    int64_t part;
  };

  // One thread's end of the schedule.
  class Queue final : public TaskQueue {
   public:
    explicit Queue(Schedule& schedule)
        : schedule_(schedule), node_(schedule.topology_.CurrentNode()) {}

    const Task* Preview() override {
      if (schedule_.IsRunningOut(node_)) return nullptr;
      next_ = schedule_.ClaimNext(node_);
      if (!next_) return nullptr;
      next_->task.previewed = true;
      return &next_->task;
    }

    std::optional<Claim> Pop() {
      return next_ ? std::exchange(next_, std::nullopt)
                   : schedule_.ClaimNext(node_);
    }

   private:
    Schedule& schedule_;
    const int node_;
    std::optional<Claim> next_;
  };

  // A task taken early could then be one that an idle thread needs.
  bool IsRunningOut(int node) const {
    const Line& line = lines_[node];
    return line.tasks - line.next.load(std::memory_order_relaxed) < threads_;
  }

  std::optional<Claim> ClaimNext(int node) {
    for (size_t away = 0; away < lines_.size(); ++away) {
      Line& line = lines_[(node + away) % lines_.size()];
      const int64_t place = line.next.fetch_add(1, std::memory_order_relaxed);
      if (place >= line.tasks) continue;
      if (away > 0) remote_tasks_.fetch_add(1, std::memory_order_relaxed);
      const auto [first, gemm] = *std::prev(std::ranges::upper_bound(
          line.stretches, place, {}, &Line::Stretch::first));
      return ClaimOf(gemm, place - first);
    }
    return std::nullopt;
  }

  // `number` counts from the product's first task.
  Claim ClaimOf(size_t index, int64_t number) const {
    const Gemm& gemm = gemms_[index];
    const GemmPlan& plan = plans_[index];
    const int64_t part = number % plan.parts.count;
    const int64_t result = number / plan.parts.count;

    Task task = {};
    task.gemm = &gemm;
    task.first_row = result / plan.stripes.count * plan.bands.size;
    task.rows = std::min(plan.bands.size, gemm.m - task.first_row);
    task.first_column = result % plan.stripes.count * plan.stripes.size;
    task.columns =
        std::min<int64_t>(plan.stripes.size, gemm.n - task.first_column);
    task.first_k = part * plan.parts.size;
    task.depth = std::min<int64_t>(plan.parts.size, gemm.k - task.first_k);
    if (plan.parts.count > 1) {
      task.partial = partials_ + plan.first_partial + part * plan.part_sums +
                     task.first_column * task.rows * gemm.weights.matrices();
    }
    return {task, plan.first_task + number, index, part};
  }

  // The finished stripes of the band that holds `row`.
  Counter& StripesOf(const GemmPlan& plan, int64_t row) {
    return finished_stripes_[plan.first_band + row / plan.bands.size];
  }

  void WaitForRows(const GemmPlan& writer, const Task& task) {
    const Counter* const last =
        &StripesOf(writer, task.first_row + task.rows - 1);
    Backoff backoff;
    for (const Counter* band = &StripesOf(writer, task.first_row); band <= last;
         ++band) {
      while (band->load(std::memory_order_acquire) < writer.stripes.count) {
        backoff.Pause();
      }
    }
  }

  // The last part to finish adds them all, in the order of k, and returns true.
  bool FinishPart(const Claim& claim) {
    const GemmPlan& plan = plans_[claim.gemm];
    if (++finished_parts_[claim.number - claim.part] < plan.parts.count) {
      return false;
    }
    Task task = claim.task;
    task.partial -= claim.part * plan.part_sums;
    kernels_.finish_parts(task, plan.parts.count, plan.part_sums);
    return true;
  }

  const Kernels& kernels_;
  const std::span<const Gemm> gemms_;
  const Topology& topology_;
  const std::vector<GemmPlan> plans_;
  const int64_t tasks_;
  const int threads_;
  float* const partials_;
  std::vector<Counter> finished_stripes_;         // For each band.
  std::vector<std::atomic<int>> finished_parts_;  // At each first part's task.
  std::vector<Line> lines_;                       // For each node.
  Counter remote_tasks_{};
};

}  // namespace

void MultiplyGroup(const Kernels& kernels, std::span<const Gemm> gemms) {
  if (gemms.empty()) return;
  Schedule schedule(kernels, gemms);
  ParallelFor(Stage::kMultiply, schedule.threads(),
              [&](int64_t, Workspace& workspace) { schedule.Work(workspace); });
}

}  // namespace jax_moe::cpu
