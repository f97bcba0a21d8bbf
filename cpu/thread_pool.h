// The persistent threads that run every stage of every operation. XLA's own
// pool will not do: handlers that block on it can deadlock.

#ifndef JAX_MOE_CPU_THREAD_POOL_H_
#define JAX_MOE_CPU_THREAD_POOL_H_

#include <cstdint>

#include "cpu/stats.h"
#include "cpu/workspace.h"

namespace jax_moe::cpu {

// A reference to a callable that takes (int64_t task, Workspace&).
class TaskFunction {
 public:
  template <typename Body>
  TaskFunction(const Body& body)
      : body_(&body),
        call_([](const void* body, int64_t task, Workspace& workspace) {
          (*static_cast<const Body*>(body))(task, workspace);
        }) {}

  void operator()(int64_t task, Workspace& workspace) const {
    call_(body_, task, workspace);
  }

 private:
  const void* body_;
  void (*call_)(const void*, int64_t, Workspace&);
};

// Runs tasks 0 to `tasks` - 1 on up to as many threads, the caller among them,
// and then rethrows the first exception of any. No thread is waited for unless
// it has joined the stage. Any thread may call, except from a task; concurrent
// stages take turns. Tasks run with subnormals flushed to zero, as XLA's own
// code does.
void ParallelFor(Stage stage, int64_t tasks, TaskFunction body);

// Sends idle workers to sleep now, if an operation on this many rows has just
// ended and whatever follows it is likely to need the cores.
void RestAfter(int64_t rows);

// Cuts `rows` rows of about `row_bytes` of memory traffic each into tasks that
// are worth handing to a thread.
int64_t RowsPerTask(int64_t rows, int64_t row_bytes);

// Runs body(first, last, workspace) on ranges that cover [0, rows).
template <typename Body>
void ParallelForRows(Stage stage, int64_t rows, int64_t row_bytes, Body body) {
  const int64_t share = RowsPerTask(rows, row_bytes);
  ParallelFor(
      stage, CeilDiv(rows, share), [&](int64_t task, Workspace& workspace) {
        const int64_t first = task * share;
        body(first, rows - first < share ? rows : first + share, workspace);
      });
}

// Paces a loop that waits for another thread. It spins at first, and then
// offers its core, which the awaited thread may need.
class Backoff {
 public:
  void Pause();
  Clock::duration waited() const { return waited_; }

 private:
  int spins_ = 0;
  Clock::time_point start_;
  Clock::duration waited_{};
};

}  // namespace jax_moe::cpu

#endif  // JAX_MOE_CPU_THREAD_POOL_H_
