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
#include <stdexcept>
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
constexpr int kIdleMicroseconds = 300;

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

class Pool {
 public:
  void Run(int64_t tasks, int threads, TaskFunction body,
           Workspace& workspace) {
    const std::lock_guard turn(turn_);
    while (std::ssize(workers_) < threads - 1) AddWorker();
    body_ = body;
    unfinished_.store(tasks, std::memory_order_relaxed);
    wanted_workers_.store(threads - 1, std::memory_order_relaxed);
    tickets_.store(static_cast<uint64_t>(tasks) << 32);
    for (int i = 0; i < threads - 1; ++i) Wake(workers_[i]);
    TakeTasks(workspace);
    for (Backoff backoff; unfinished_.load(std::memory_order_acquire) > 0;) {
      backoff.Pause();
    }
    if (failed_.load(std::memory_order_relaxed)) {
      failed_.store(false, std::memory_order_relaxed);
      std::rethrow_exception(std::exchange(failure_, nullptr));
    }
  }

 private:
  struct alignas(64) Worker {
    WorkspacePtr workspace = NewWorkspace();
    // No lock: a worker descheduled while it held one would stall the caller.
    std::atomic<int> asleep = false;
    std::atomic<Clock::time_point> signalled;
  };

  static bool IsValid(uint64_t ticket) {
    return static_cast<uint32_t>(ticket) < ticket >> 32;
  }

  void AddWorker() {
    const int index = workers_.size();
    Worker& worker = workers_.emplace_back();
    try {
      std::thread([this, &worker, index] { Work(worker, index); }).detach();
    } catch (...) {
      workers_.pop_back();
      throw;
    }
  }

  // A valid ticket holds its stage open until it is reported, so `body_` is
  // that stage's. A thread without one is waited for by nobody.
  void TakeTasks(Workspace& workspace) {
    int64_t finished = 0;
    do {
      const uint64_t ticket = tickets_.fetch_add(1);
      if (!IsValid(ticket)) break;
      try {
        (*body_)(static_cast<uint32_t>(ticket), workspace);
      } catch (...) {
        if (!failed_.exchange(true)) failure_ = std::current_exception();
      }
      ++finished;
      // Threads can all read the line at once, but write it only in turn.
    } while (IsValid(tickets_.load(std::memory_order_relaxed)));
    if (finished) unfinished_.fetch_sub(finished, std::memory_order_release);
  }

  bool HasWorkFor(int index) const {
    return IsValid(tickets_.load()) &&
           index < wanted_workers_.load(std::memory_order_relaxed);
  }

  [[noreturn]] void Work(Worker& worker, int index) {
#ifdef __linux__
    pthread_setname_np(pthread_self(), "jax_moe");
#endif
    Topology::Get().Bind(index + 1);
    const FlushSubnormals flush;
    while (true) {
      for (Backoff backoff; !HasWorkFor(index); backoff.Pause()) {
        if (backoff.waited() > std::chrono::microseconds(kIdleMicroseconds)) {
          Sleep(worker, index);
          backoff = {};
        }
      }
      TakeTasks(*worker.workspace);
    }
  }

  // A sleeper sets `asleep` and reads the tickets; a caller sets the tickets
  // and reads `asleep`. In sequential consistency one of them sees the other.
  void Sleep(Worker& worker, int index) {
    worker.asleep.store(true);
    if (HasWorkFor(index)) return worker.asleep.store(false);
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

  // The stage's number of tasks in the high half, its next task in the low.
  alignas(64) std::atomic<uint64_t> tickets_ = 0;
  std::atomic<int> wanted_workers_ = 0;

  alignas(64) std::optional<TaskFunction> body_;

  alignas(64) std::atomic<int64_t> unfinished_ = 0;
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
  if (tasks > INT32_MAX) throw std::length_error("too many tasks in a stage");
  const int threads = std::min<int64_t>(ThreadCount(), tasks);
  thread_local const WorkspacePtr workspace = NewWorkspace();
  const FlushSubnormals flush;
  const Clock::time_point start = Clock::now();
  if (threads > 1) {
    SharedPool().Run(tasks, threads, body, *workspace);
  } else {
    for (int64_t task = 0; task < tasks; ++task) body(task, *workspace);
  }
  stats[stage].AddSince(start);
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
