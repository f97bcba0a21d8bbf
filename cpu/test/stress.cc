// Tests that run without XLA, which the sanitizers cannot see into and a cross
// compiler cannot link. JAX_MOE_TEST_KERNELS names the kernels that are built.

#include <pthread.h>
#include <signal.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <latch>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#include "common/encoding.h"
#include "cpu/backend.h"
#include "cpu/dispatch.h"
#include "cpu/stats.h"
#include "cpu/test/random_layer.h"
#include "cpu/thread_count.h"
#include "cpu/thread_pool.h"
#include "cpu/topology.h"

namespace jax_moe::cpu {
namespace {

void Expect(bool holds, const char* claim) {
  if (holds) return;
  fprintf(stderr, "not true: %s\n", claim);
  abort();
}

void FailAStage() {
  std::string failure;
  try {
    ParallelFor(Stage::kRows, 64, [](int64_t task, Workspace&) {
      if (task % 8 == 7) throw std::runtime_error("planted");
    });
  } catch (const std::runtime_error& error) {
    failure = error.what();
  }
  Expect(failure == "planted", "a task's exception reaches the caller");
}

void RunEachTaskOnce(int tasks) {
  std::vector<int> runs(tasks);
  ParallelFor(Stage::kRows, tasks,
              [&](int64_t task, Workspace&) { ++runs[task]; });
  Expect(runs == std::vector<int>(tasks, 1), "every task runs once");
}

void Stress(int seed) {
  const RandomLayer layer(seed);
  const RandomLayer::Array alone = layer.Run();
  Expect(layer.IsRight(alone), "a layer agrees with the oracle");
  std::vector<std::thread> callers;
  for (int caller = 0; caller < 3; ++caller) {
    callers.emplace_back([&] {
      FailAStage();
      for (int tasks = 0; tasks < 20; ++tasks) {
        RunEachTaskOnce(tasks);
        RestAfter(tasks * 40);
      }
      Expect(layer.Run() == alone, "concurrent calls give the same bits");
    });
  }
  for (std::thread& caller : callers) caller.join();
}

// Returns once every thread of the pool has held a task at the same time.
std::vector<pthread_t> MeetWorkers() {
  std::vector<pthread_t> threads(ThreadCount());
  std::latch everyone(threads.size());
  ParallelFor(Stage::kRows, threads.size(), [&](int64_t task, Workspace&) {
    threads[task] = pthread_self();
    everyone.arrive_and_wait();
  });
  std::erase(threads, pthread_self());
  return threads;
}

// A signal handler holds each worker wherever it is, as a scheduler might.
void RunWithWorkersDescheduled(int seed) {
  static std::atomic<int> held;
  static std::atomic<bool> released;
  signal(SIGUSR1, [](int) {
    for (++held; !released;) usleep(100);
    --held;
  });
  const RandomLayer layer(seed);
  const RandomLayer::Array expected = layer.Run();
  const std::vector<pthread_t> workers = MeetWorkers();
  // A worker that is just leaving a stage may still take one of the next's
  // tasks; a sleeping one cannot.
  while (stats.sleeps - stats.wakeups.count < std::ssize(workers)) usleep(100);
  released = false;
  for (const pthread_t worker : workers) pthread_kill(worker, SIGUSR1);
  while (held < std::ssize(workers)) usleep(100);
  Expect(layer.Run() == expected, "the caller alone finishes a layer");
  released = true;
  while (held > 0) usleep(100);
  Expect(MeetWorkers().size() == workers.size(), "the workers come back");
}

// On buffers of their exact sizes.
void ReduceOnes(int64_t rows, int64_t length) {
  const std::vector<float> x(rows * length, 1);
  std::vector<float> shares(x.size()), sums(rows);
  std::vector<std::byte> scratch(Backend::ReduceRowsScratchBytes(rows, length));
  Backend::ReduceRows(
      {Reduction::kSoftmax, DType::kF32, rows, length, x.data(), shares.data()},
      scratch.data());
  Backend::ReduceRows(
      {Reduction::kSum, DType::kF32, rows, length, x.data(), sums.data()},
      scratch.data());
  Expect(shares == std::vector(x.size(), 1.0f / length),
         "equal values have equal shares");
  Expect(sums == std::vector<float>(rows, length),
         "ones add up to their count");
}

void DecodeEveryCode() {
  for (const Code code : {Code::kInt8, Code::kE4M3, Code::kInt4, Code::kE2M1}) {
    for (int seed = 1; seed <= 10; ++seed) {
      const RandomLayer layer(seed, code);
      Expect(layer.IsRight(layer.Run()),
             "a quantized layer agrees with the oracle");
      if (seed == 8) continue;  // Too narrow for rounding errors to even out.
      const RandomLayer rounded(seed, code, true);
      Expect(rounded.IsRight(rounded.Run()),
             "so does one with quantized activations");
    }
  }
}

void RunAll() {
  DecodeEveryCode();
  for (const int rows : {1, 35}) {
    for (const int length : {1, 43, 1024, 33'000}) ReduceOnes(rows, length);
  }
  for (int seed = 1; seed <= 12; ++seed) Stress(seed);
#ifndef __SANITIZE_THREAD__  // It holds back signals to a sleeping thread.
  RunWithWorkersDescheduled(3);
#endif
  // The last node has no thread, so all its tasks must be taken by others.
  const std::vector<int> cpus = AllowedCpus();
  Topology::Inject({{0, {cpus.front()}}, {1, {cpus.back()}}, {2, {1 << 16}}});
  for (int seed = 13; seed <= 24; ++seed) Stress(seed);
  Expect(stats.remote_tasks > 0, "threads take other nodes' tasks");
}

}  // namespace

// Stands in for cpu/dispatch.cc, which would need every instruction set built.
const KernelChoice& ChosenKernels() {
  static const KernelChoice choice = {"", "", &JAX_MOE_TEST_KERNELS};
  return choice;
}

}  // namespace jax_moe::cpu

int main() {
  jax_moe::cpu::RunAll();
  puts("passed");
}
