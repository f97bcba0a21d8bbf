#include "cpu/thread_pool.h"

#include <pthread.h>
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <cstdlib>
#include <deque>
#include <exception>
#include <memory>
#include <mutex>
#include <new>
#include <optional>
#include <ranges>
#include <thread>
#include <utility>

#include "common/portability.h"
#include "cpu/stats.h"
#include "cpu/thread_count.h"
#include "cpu/topology.h"
#include "cpu/workspace.h"

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace jax_moe::cpu {
namespace {

// Long enough to bridge the operations between two layers of a decoding step.
constexpr std::chrono::microseconds kIdleSpin(300);

// Sets the thread's floating-point mode while it lives.
class FlushSubnormals {
 public:
  FlushSubnormals() { Set(saved_ | kFlush); }
  ~FlushSubnormals() { Set(saved_); }

 private:
#if defined(__x86_64__)
  static constexpr uint64_t kFlush = 0x8040;  // MXCSR's FTZ and DAZ.
  static uint64_t Get() { return _mm_getcsr(); }
  static void Set(uint64_t mode) { _mm_setcsr(mode); }
#elif defined(__aarch64__)
  static constexpr uint64_t kFlush = 1 << 24;  // FPCR's FZ.
  static uint64_t Get() {
    uint64_t mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void Set(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
#else
  static constexpr uint64_t kFlush = 0;
  static uint64_t Get() { return 0; }
  static void Set(uint64_t) {}
#endif

  const uint64_t saved_ = Get();
};

using WorkspacePtr = std::unique_ptr<Workspace, void (*)(void*)>;

// On a huge page, a buffer that fits the L2 cache has no conflicts in it.
WorkspacePtr NewWorkspace() {
  constexpr size_t kHugePage = 2 << 20;
  constexpr size_t kBytes = RoundUp(sizeof(Workspace), kHugePage);
  void* memory = std::aligned_alloc(kHugePage, kBytes);
  if (!memory) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
  madvise(memory, kBytes, MADV_HUGEPAGE);
#endif
  return {new (memory) Workspace, std::free};
}

// Each worker is offered its task on a cache line of its own, so that the
// lines of a stage all travel at the same time.
class Pool {
 public:
  // The caller runs task 0, and then each that its worker has not yet taken.
  void Run(int tasks, TaskFunction body, Workspace& workspace) {
    const std::lock_guard turn(turn_);
    while (std::ssize(workers_) < tasks - 1) AddWorker();
    const auto crew = workers_ | std::views::take(tasks - 1);
    if (resting_.load()) resting_.store(false);
    body_ = body;
    for (Worker& worker : crew) {
      worker.state.store(State::kOffered, std::memory_order_release);
    }
    std::atomic_thread_fence(std::memory_order_seq_cst);
    for (Worker& worker : crew) Wake(worker);
    RunTask(0, workspace);
    for (Worker& worker : crew) {
      if (worker.Take(State::kIdle)) RunTask(worker.task, workspace);
    }
    Backoff backoff;
    for (Worker& worker : crew) {
      while (worker.state.load() != State::kIdle) backoff.Pause();
    }
    if (failed_.load(std::memory_order_relaxed)) {
      failed_.store(false, std::memory_order_relaxed);
      std::rethrow_exception(std::exchange(failure_, nullptr));
    }
  }

  // Until the next stage.
  void Rest() { resting_.store(true); }

 private:
  enum class State { kIdle, kOffered, kBusy };

  struct alignas(64) Worker {
    explicit Worker(int task) : task(task) {}

    // Whether this thread is the one that ends the offer.
    bool Take(State next) {
      State offered = State::kOffered;
      return state.load() == offered &&
             state.compare_exchange_strong(offered, next);
    }

    const int task;
    const WorkspacePtr workspace = NewWorkspace();
    // No lock: a worker descheduled while it held one would stall the caller.
    std::atomic<State> state = State::kIdle;
    std::atomic<int> asleep = false;
    std::atomic<Clock::time_point> signalled;
  };

  void AddWorker() {
    Worker& worker = workers_.emplace_back(workers_.size() + 1);
    try {
      std::thread([this, &worker] { Work(worker); }).detach();
    } catch (...) {
      workers_.pop_back();
      throw;
    }
  }

  void RunTask(int task, Workspace& workspace) {
    try {
      (*body_)(task, workspace);
    } catch (...) {
      if (!failed_.exchange(true)) failure_ = std::current_exception();
    }
  }

  // A busy worker holds its stage open, so `body_` is that stage's.
  [[noreturn]] void Work(Worker& worker) {
#ifdef __linux__
    pthread_setname_np(pthread_self(), "jax_moe");
#endif
    Topology::Get().Bind(worker.task);
    const FlushSubnormals flush;
    while (true) {
      Backoff backoff;
      for (; worker.state.load() != State::kOffered; backoff.Pause()) {
        if (backoff.waited() > kIdleSpin || resting_.load()) {
          Sleep(worker);
          backoff = {};
        }
      }
      if (!worker.Take(State::kBusy)) continue;
      RunTask(worker.task, *worker.workspace);
      worker.state.store(State::kIdle, std::memory_order_release);
    }
  }

  // A sleeper sets `asleep` and reads `state`; a caller sets `state` and reads
  // `asleep`. In sequential consistency one of them sees the other.
  static void Sleep(Worker& worker) {
    worker.asleep.store(true);
    if (worker.state.load() == State::kOffered) {
      return worker.asleep.store(false);
    }
    stats.sleeps.fetch_add(1, std::memory_order_relaxed);
    worker.asleep.wait(true);
    stats.wakeups.AddSince(worker.signalled);
  }

  static void Wake(Worker& worker) {
    if (!worker.asleep.load()) return;
    worker.signalled.store(Clock::now());
    worker.asleep.store(false);
    worker.asleep.notify_one();
  }

  std::mutex turn_;             // Held by the caller whose stage runs.
  std::deque<Worker> workers_;  // Started when a stage first needs them.
  std::atomic<bool> failed_ = false;
  std::exception_ptr failure_;

  alignas(64) std::optional<TaskFunction> body_;
  alignas(64) std::atomic<bool> resting_ = false;
};

// Never destroyed, so the process may exit during a call. A forked child has
// none of its threads, and starts another.
std::atomic<Pool*> shared_pool = nullptr;

Pool& SharedPool() {
  Pool* pool = shared_pool.load();
  if (pool) return *pool;
  pthread_atfork(nullptr, nullptr, [] { shared_pool.store(nullptr); });
  auto fresh = std::make_unique<Pool>();
  if (!shared_pool.compare_exchange_strong(pool, fresh.get())) return *pool;
  return *fresh.release();
}

}  // namespace

void ParallelFor(Stage stage, int64_t tasks, TaskFunction body) {
  const int threads = std::min<int64_t>(ThreadCount(), tasks);
  thread_local const WorkspacePtr workspace = NewWorkspace();
  const FlushSubnormals flush;
  const Clock::time_point start = Clock::now();
  if (threads <= 1) {
    for (int64_t task = 0; task < tasks; ++task) body(task, *workspace);
  } else if (tasks == threads) {
    SharedPool().Run(threads, body, *workspace);
  } else {
    alignas(64) std::atomic<int64_t> next = 0;
    const auto take_tasks = [&next, tasks, body](int64_t, Workspace& own) {
      for (int64_t task; (task = next++) < tasks;) body(task, own);
    };
    SharedPool().Run(threads, take_tasks, *workspace);
  }
  stats[stage].AddSince(start);
}

void RestAfter(int64_t rows) {
  // So many are a prompt's, and XLA spreads its own work on them over threads.
  constexpr int kPromptRows = 512;
  if (rows >= kPromptRows) SharedPool().Rest();
}

int64_t RowsPerTask(int64_t rows, int64_t row_bytes) {
  constexpr int64_t kMinTaskBytes = 32 << 10;  // A few microseconds.
  constexpr int kTasksPerThread = 8;
  return std::max(CeilDiv(kMinTaskBytes, std::max<int64_t>(row_bytes, 1)),
                  rows / (kTasksPerThread * ThreadCount()));
}

void Backoff::Pause() {
  constexpr int kSpinsPerYield = 64;  // A few microseconds.
  constexpr std::chrono::milliseconds kLongWait(2);
  if (++spins_ % kSpinsPerYield != 0) {
#if defined(__x86_64__)
    _mm_pause();
#elif defined(__aarch64__)
    asm volatile("isb");
#endif
    return;
  }
  const Clock::time_point now = Clock::now();
  if (spins_ == kSpinsPerYield) start_ = now;
  waited_ = now - start_;
  if (waited_ < kLongWait) {
    std::this_thread::yield();
  } else {
    std::this_thread::sleep_for(kLongWait / 40);
  }
}

}  // namespace jax_moe::cpu
