#include "cpu/offload.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <mutex>
#include <stdexcept>
#include <vector>

#include "common/mailbox.h"
#include "cpu/backend.h"
#include "cpu/dispatch.h"
#include "cpu/gemm.h"
#include "cpu/thread_pool.h"
#include "cpu/worker.h"

namespace jax_moe::cpu {
namespace {

// Sole use of a mailbox. It ends once the worker has let go of the weights.
class Exchange {
 public:
  explicit Exchange(const OffloadProblem& problem)
      : patience_(problem.patience),
        mailbox_(Borrow(Letter(problem.all.shape, nullptr).bytes)) {}

  ~Exchange() {
    if (!Await()) return;  // The worker may yet write to the mailbox.
    const std::lock_guard lock(idle().mutex);
    idle().mailboxes.push_back(mailbox_);
  }

  Mailbox* mailbox() const { return mailbox_; }

  void Post(const MoeProblem& request) {
    mailbox_->request = request;
    posted_at_ = Clock::now();
    std::atomic_ref(mailbox_->posted).fetch_add(1);
  }

  void Collect() const {
    if (!Await()) throw std::runtime_error(JAX_MOE_WORKER_SILENT);
    if (answer() & Mailbox::kFailed)
      throw std::runtime_error(JAX_MOE_WORKER_FAILED);
  }

 private:
  struct Idle {
    std::mutex mutex;
    std::vector<Mailbox*> mailboxes;
  };

  static Idle& idle() {
    static Idle& idle = *new Idle;
    return idle;
  }

  static Mailbox* Borrow(size_t bytes) {
    const std::lock_guard lock(idle().mutex);
    std::vector<Mailbox*>& mailboxes = idle().mailboxes;
    const auto found = std::ranges::find_if(
        mailboxes, [&](Mailbox* mailbox) { return mailbox->bytes >= bytes; });
    if (found == mailboxes.end()) return NewMailbox(bytes);
    Mailbox* mailbox = *found;
    mailboxes.erase(found);
    return mailbox;
  }

  uint64_t answer() const { return std::atomic_ref(mailbox_->answer).load(); }

  bool Await() const {
    const uint32_t posted = std::atomic_ref(mailbox_->posted).load();
    for (Backoff backoff; static_cast<uint32_t>(answer()) != posted;
         backoff.Pause()) {
      if (Clock::now() - posted_at_ > patience_) return false;
    }
    return true;
  }

  const std::chrono::duration<double> patience_;
  Mailbox* const mailbox_;
  Clock::time_point posted_at_;
};

void RankExperts(const OffloadProblem& problem, const OffloadScratch& scratch) {
  const MoeShape& shape = problem.all.shape;
  const Placement placement(problem);
  std::vector<int32_t> rows(shape.experts);
  for (int64_t slot = 0; slot < shape.tokens * shape.top_k; ++slot) {
    const int cold = placement.Find(problem.all.ids[slot], nullptr).cold;
    if (cold >= 0) ++rows[cold];
  }
  for (int rank = 0; rank < problem.chunks.experts(); ++rank) {
    scratch.ClearRank(problem.chunks, rank);
  }
  for (int expert = 0; expert < shape.experts; ++expert) {
    scratch.Rank(problem, rows.data(), expert);
  }
}

void Copy(const Staging& staging, const int32_t* matrices) {
  for (int i = 0; i < staging.problem.shape.experts && matrices[i] >= 0; ++i) {
    for (int array = 0; array < staging.count; ++array) {
      const auto& [source, target, bytes] = staging.arrays[array];
      std::memcpy(target + i * bytes, source + matrices[i] * bytes, bytes);
    }
  }
}

void AddToResult(const MoeProblem& problem, const void* part) {
  const DType dtype = problem.shape.dtype;
  const int columns = problem.shape.output;
  const int64_t apart = (reinterpret_cast<intptr_t>(part) -
                         reinterpret_cast<intptr_t>(problem.y)) /
                        SizeOf(dtype);
  const auto add = [&](int64_t first, int64_t last, Workspace&) {
    for (int64_t token = first; token < last; ++token) {
      void* row = Advance(problem.y, dtype, token * columns);
      ChosenKernels().kernels->add_rows({row, dtype, apart}, 2, 0, columns,
                                        row);
    }
  };
  ParallelForRows(Stage::kCombine, problem.shape.tokens,
                  int64_t{3} * columns * SizeOf(dtype), add);
}

}  // namespace

void Offload(const OffloadProblem& problem, void* memory, void* moe_scratch) {
  const MoeProblem& all = problem.all;
  const MoeShape& shape = all.shape;
  Arena arena(memory);
  const OffloadScratch scratch(shape, problem.chunks, arena);
  if (problem.chunks.count > 0) RankExperts(problem, scratch);

  Exchange exchange(problem);
  const Letter letter(shape, exchange.mailbox());
  const Placement placement(problem);
  for (int64_t slot = 0; slot < shape.tokens * shape.top_k; ++slot) {
    scratch.Send(all, placement, slot, letter);
  }
  const int64_t column_bytes = shape.tokens * SizeOf(shape.dtype);
  std::memcpy(letter.x, all.x, column_bytes * shape.hidden);
  *letter.layer = all.layer ? *all.layer : 0;
  exchange.Post(letter.Request(all));

  std::memset(all.y, 0, column_bytes * shape.output);
  const auto add = [&](const MoeProblem& part) {
    Backend::Moe(part, moe_scratch);
    AddToResult(all, part.y);
  };
  if (problem.hot_index) add(scratch.Hot(problem));
  const Staging staging(problem, arena);
  for (int chunk = 0; chunk < problem.chunks.count; ++chunk) {
    Copy(staging, scratch.matrices + scratch.offsets[chunk]);
    add(scratch.Streamed(staging, chunk));
  }
  exchange.Collect();
  AddToResult(all, letter.y);
}

}  // namespace jax_moe::cpu
