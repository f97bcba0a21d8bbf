#ifndef JAX_MOE_CPU_TEST_RANDOM_LAYER_H_
#define JAX_MOE_CPU_TEST_RANDOM_LAYER_H_

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <optional>
#include <random>
#include <vector>

#include "common/encoding.h"
#include "common/problem.h"
#include "cpu/backend.h"
#include "cpu/test/random_codes.h"

namespace jax_moe::cpu {

// A seeded layer on buffers of their exact sizes, and its float64 oracle.
class RandomLayer {
 public:
  using Array = std::vector<std::byte>;

  explicit RandomLayer(int seed, std::optional<Code> code = {},
                       bool quantize_activations = false)
      : random_(seed), quantize_activations_(quantize_activations) {
    const DType dtype = seed % 5 == 0   ? DType::kF16
                        : seed % 7 == 0 ? DType::kF32
                                        : DType::kBF16;
    const int tokens = seed % 3 == 0 ? Draw(20, 70) : Draw(1, 6);
    // Whole panels and narrow matrices each have a path of their own.
    const int multiple = seed % 9 == 0 ? 32 : 1;
    const int hidden = RoundUp(Draw(16, 600), multiple);
    const int intermediate =
        seed % 8 == 0 ? Draw(1, 4) : RoundUp(Draw(16, 200), multiple);
    shape_ = {dtype,  tokens,       Draw(1, 3), kExperts,
              hidden, intermediate, hidden,     seed % 4 != 0};
    transposed_ = seed % 2;
    x_ = Values(tokens * hidden);
    for (const Projection projection : {kGate, kUp, kDown}) {
      const int in = projection == kDown ? intermediate : hidden;
      if (code) {
        codes_.emplace_back(*code, kExperts, in, hidden + intermediate - in,
                            random_);
      } else {
        stacks_[projection] = Values(kExperts * hidden * intermediate);
      }
    }
    // The last expert is not held.
    const Array logits = Values(tokens * (kExperts + 1));
    ids_.resize(tokens * shape_.top_k);
    weights_.resize(ids_.size());
    Backend::Route({dtype, tokens, kExperts + 1, shape_.top_k, Score::kSoftmax,
                    true, 1, 1, 1, GroupScore::kMax, logits.data(), nullptr,
                    ids_.data(), weights_.data()});
  }

  Array Run() const {
    Array y(x_.size());
    Array scratch(Backend::MoeScratchBytes(shape_), std::byte{0xff});
    MoeProblem problem = {};
    problem.shape = shape_;
    problem.transposed = transposed_;
    problem.activation = {ActivationKind::kSilu, 1, INFINITY, 0};
    problem.layers = 1;
    problem.quantize_activations = quantize_activations_;
    problem.gate = Stack(kGate, shape_.hidden, shape_.intermediate);
    problem.up = Stack(kUp, shape_.hidden, shape_.intermediate);
    problem.down = Stack(kDown, shape_.intermediate, shape_.hidden);
    if (!codes_.empty()) {
      problem.gate_encoding = codes_[kGate].encoding();
      problem.up_encoding = codes_[kUp].encoding();
      problem.down_encoding = codes_[kDown].encoding();
    }
    problem.x = x_.data();
    problem.ids = ids_.data();
    problem.weights = weights_.data();
    problem.y = y.data();
    Backend::Moe(problem, scratch.data());
    return y;
  }

  // Whether every token is within a few roundings of the oracle's.
  bool IsRight(const Array& y) const {
    const double tolerance =
        std::ldexp(2, -MantissaBits()) + (quantize_activations_ ? 0.05 : 1e-5);
    for (int token = 0; token < shape_.tokens; ++token) {
      double error = 0, norm = 0;
      int at = token * shape_.hidden;
      for (const double exact : Exact(token)) {
        error = std::hypot(error, ValueAt(y, at++) - exact);
        norm = std::hypot(norm, exact);
      }
      if (!(error <= tolerance * norm)) return false;
    }
    return true;
  }

 private:
  using Row = std::vector<double>;
  enum Projection { kGate, kUp, kDown };
  static constexpr int kExperts = 3;

  int Draw(int low, int high) { return low + random_() % (high - low + 1); }

  int Bits() const { return 8 * SizeOf(shape_.dtype); }
  int ExponentBias() const { return shape_.dtype == DType::kF16 ? 15 : 127; }
  int MantissaBits() const {
    return Bits() - (shape_.dtype == DType::kF16 ? 6 : 9);
  }

  // Of either sign, and from 1/32 to 1/2 in size.
  Array Values(int count) {
    Array values(count * Bits() / 8);
    for (size_t at = 0; at < values.size(); at += Bits() / 8) {
      uint32_t bits = Draw(0, (4 << MantissaBits()) - 1);
      bits += (ExponentBias() - 5) << MantissaBits();
      bits |= static_cast<uint32_t>(Draw(0, 1)) << (Bits() - 1);
      memcpy(&values[at], &bits, Bits() / 8);
    }
    return values;
  }

  double ValueAt(const Array& array, int index) const {
    uint32_t bits = 0;
    memcpy(&bits, &array[index * Bits() / 8], Bits() / 8);
    const uint32_t sign = 1u << (Bits() - 1), one = 1 << MantissaBits();
    const int exponent = (bits & ~sign) >> MantissaBits();
    const double significand = exponent ? one + bits % one : 2 * (bits % one);
    return std::ldexp(bits & sign ? -significand : significand,
                      exponent - ExponentBias() - MantissaBits());
  }

  Matrices Stack(Projection projection, int in, int out) const {
    if (!codes_.empty()) return codes_[projection].matrices();
    return {stacks_[projection].data(), in * out, transposed_ ? in : out};
  }

  Row Project(const Row& row, Projection projection, int expert,
              int out) const {
    const int in = row.size();
    Row result(out);
    for (int n = 0; n < out; ++n) {
      for (int k = 0; k < in; ++k) {
        const int at = transposed_ ? n * in + k : k * out + n;
        result[n] +=
            row[k] * (codes_.empty()
                          ? ValueAt(stacks_[projection], expert * in * out + at)
                          : codes_[projection].At(expert, k, n));
      }
    }
    return result;
  }

  Row Exact(int token) const {
    const int hidden = shape_.hidden, intermediate = shape_.intermediate;
    Row x(hidden), y(hidden);
    for (int i = 0; i < hidden; ++i) x[i] = ValueAt(x_, token * hidden + i);
    for (int choice = 0; choice < shape_.top_k; ++choice) {
      const int slot = token * shape_.top_k + choice, expert = ids_[slot];
      if (expert == kExperts) continue;
      const Row up = Project(x, kUp, expert, intermediate);
      Row active = shape_.gated ? Project(x, kGate, expert, intermediate) : up;
      for (int i = 0; i < intermediate; ++i) {
        active[i] *= (shape_.gated ? up[i] : 1) / (1 + std::exp(-active[i]));
      }
      const Row result = Project(active, kDown, expert, hidden);
      for (int i = 0; i < hidden; ++i) y[i] += weights_[slot] * result[i];
    }
    return y;
  }

  std::minstd_rand random_;
  bool quantize_activations_;
  MoeShape shape_;
  bool transposed_;
  Array x_, stacks_[3];
  std::vector<RandomCodes> codes_;  // In place of `stacks_`.
  std::vector<int32_t> ids_;
  std::vector<float> weights_;
};

}  // namespace jax_moe::cpu

#endif  // JAX_MOE_CPU_TEST_RANDOM_LAYER_H_
