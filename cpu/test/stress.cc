// A driver for the sanitizers, which cannot see into XLA. It runs layers from
// several threads on buffers of their exact sizes, and makes stages fail.

#include <atomic>
#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#include "common/problem.h"
#include "cpu/backend.h"
#include "cpu/dispatch.h"
#include "cpu/thread_pool.h"

namespace jax_moe::cpu {
namespace {

void Expect(bool holds, const char* claim) {
  if (holds) return;
  fprintf(stderr, "not true: %s\n", claim);
  abort();
}

// A seeded bfloat16 layer, routed by its own input.
class RandomLayer {
 public:
  explicit RandomLayer(int seed) : random_(seed) {
    const int tokens = seed % 3 == 0 ? Draw(20, 70) : Draw(1, 6);
    const int hidden = Draw(1, 600), intermediate = Draw(1, 200);
    shape_ = {DType::kBF16, tokens,       Draw(1, 3), kExperts,
              hidden,       intermediate, hidden,     seed % 4 != 0};
    transposed_ = seed % 2;
    x_ = Values(tokens * hidden);
    logits_ = Values(tokens * (kExperts + 1));
    for (auto& matrices : matrices_) {
      matrices = Values(kExperts * hidden * intermediate);
    }
  }

  std::vector<uint16_t> Run() const {
    std::vector<int32_t> ids(shape_.tokens * shape_.top_k);
    std::vector<float> weights(ids.size());
    // The last expert is not held.
    Backend::Route({DType::kBF16, shape_.tokens, kExperts + 1, shape_.top_k,
                    Score::kSoftmax, true, 1, 1, 1, GroupScore::kMax,
                    logits_.data(), nullptr, ids.data(), weights.data()});

    std::vector<uint16_t> y(x_.size());
    std::vector<std::byte> scratch(Backend::MoeScratchBytes(shape_),
                                   std::byte{0xff});
    MoeProblem problem = {};
    problem.shape = shape_;
    problem.transposed = transposed_;
    problem.activation = {ActivationKind::kSilu, 1, INFINITY, 0};
    problem.layers = 1;
    problem.gate = Stack(0, shape_.hidden, shape_.intermediate);
    problem.up = Stack(1, shape_.hidden, shape_.intermediate);
    problem.down = Stack(2, shape_.intermediate, shape_.hidden);
    problem.x = x_.data();
    problem.ids = ids.data();
    problem.weights = weights.data();
    problem.y = y.data();
    Backend::Moe(problem, scratch.data());
    return y;
  }

 private:
  static constexpr int kExperts = 3;

  int Draw(int low, int high) { return low + random_() % (high - low + 1); }

  std::vector<uint16_t> Values(size_t count) {
    std::vector<uint16_t> values(count);
    for (uint16_t& value : values) {
      value = std::bit_cast<uint32_t>(Draw(-100, 100) * 0.002f) >> 16;
    }
    return values;
  }

  Matrices Stack(int which, int in, int out) const {
    return {matrices_[which].data(), in * out, transposed_ ? in : out};
  }

  std::minstd_rand random_;
  MoeShape shape_;
  bool transposed_;
  std::vector<uint16_t> x_, logits_, matrices_[3];
};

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
  const std::vector<uint16_t> alone = layer.Run();
  std::vector<std::thread> callers;
  for (int caller = 0; caller < 3; ++caller) {
    callers.emplace_back([&] {
      FailAStage();
      for (int tasks = 0; tasks < 20; ++tasks) RunEachTaskOnce(tasks);
      Expect(layer.Run() == alone, "concurrent calls give the same bits");
    });
  }
  for (std::thread& caller : callers) caller.join();
}

}  // namespace

// Stands in for cpu/dispatch.cc, which would need every instruction set built.
const KernelChoice& ChosenKernels() {
  static const KernelChoice choice = {"amx_model", "", &kAmxModelKernels};
  return choice;
}

}  // namespace jax_moe::cpu

int main() {
  for (int seed = 1; seed <= 24; ++seed) jax_moe::cpu::Stress(seed);
  puts("passed");
}
