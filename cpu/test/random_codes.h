#ifndef JAX_MOE_CPU_TEST_RANDOM_CODES_H_
#define JAX_MOE_CPU_TEST_RANDOM_CODES_H_

#include <cmath>
#include <cstdint>
#include <cstring>
#include <random>
#include <vector>

#include "common/encoding.h"
#include "common/problem.h"

namespace jax_moe::cpu {

// A seeded stack of quantized matrices on buffers of their exact sizes. Weights
// are at most 1/2 in size, and exact in every dtype.
class RandomCodes {
 public:
  RandomCodes(Code code, int count, int in, int out, std::minstd_rand& random)
      : out_(out), row_bytes_(BytesOf(code, in)) {
    const bool square = code == Code::kE4M3 && random() % 4 != 0;
    encoding_.code = code;
    encoding_.scale_type = code == Code::kE2M1
                               ? ScaleType::kE8M0
                               : static_cast<ScaleType>(random() % 3);
    encoding_.out_shift = square ? 7 : 0;
    encoding_.in_shift = code == Code::kE2M1   ? 5
                         : code == Code::kInt4 ? 5 + random() % 3
                         : square              ? 7
                                               : kWholeRowShift;
    encoding_.row_stride = ((in - 1) >> encoding_.in_shift) + 1;
    encoding_.matrix_stride =
        encoding_.ScaleRow(out - 1) + encoding_.row_stride;

    codes_.resize(count * out * row_bytes_);
    for (uint8_t& byte : codes_) {
      do {
        byte = random();
      } while (code == Code::kE4M3 && (byte & 0x7f) == 0x7f);
    }
    const int most = code == Code::kInt8 ? -8 : code == Code::kE4M3 ? -10 : -4;
    const int size = SizeOf(encoding_.scale_type);
    exponents_.resize(count * encoding_.matrix_stride);
    scales_.resize(exponents_.size() * size);
    for (size_t i = 0; i < exponents_.size(); ++i) {
      exponents_[i] = most - random() % 3;
      const uint32_t bits = PowerOfTwo(exponents_[i]);
      memcpy(&scales_[i * size], &bits, size);
    }
  }

  Matrices matrices() const {
    return {codes_.data(), out_ * row_bytes_, row_bytes_};
  }

  Encoding encoding() const {
    Encoding encoding = encoding_;
    encoding.scales = scales_.data();
    return encoding;
  }

  double At(int matrix, int k, int column) const {
    const int bits = BitsOf(encoding_.code);
    const int byte =
        codes_[(matrix * out_ + column) * row_bytes_ + k * bits / 8];
    const int block = (column >> encoding_.out_shift) * encoding_.row_stride +
                      (k >> encoding_.in_shift);
    return std::ldexp(ValueOf(byte >> k * bits % 8 & ((1 << bits) - 1)),
                      exponents_[matrix * encoding_.matrix_stride + block]);
  }

 private:
  uint32_t PowerOfTwo(int exponent) const {
    const ScaleType type = encoding_.scale_type;
    if (type == ScaleType::kF16) return (exponent + 15) << 10;
    return (exponent + 127)
           << (8 * SizeOf(type) - (type == ScaleType::kE8M0 ? 8 : 9));
  }

  double ValueOf(int code) const {
    if (encoding_.code == Code::kInt8) return static_cast<int8_t>(code);
    if (encoding_.code == Code::kInt4) return code - 8;
    const bool wide = encoding_.code == Code::kE4M3;
    const int sign = wide ? 128 : 8, one = wide ? 8 : 2, bias = wide ? 7 : 1;
    const int exponent = code % sign / one;
    const double fraction = 1.0 * (code % one) / one;
    return std::ldexp(exponent ? 1 + fraction : 2 * fraction, exponent - bias) *
           (code & sign ? -1 : 1);
  }

  int out_;
  int64_t row_bytes_;
  Encoding encoding_ = {};
  std::vector<uint8_t> codes_, scales_;
  std::vector<int> exponents_;
};

}  // namespace jax_moe::cpu

#endif  // JAX_MOE_CPU_TEST_RANDOM_CODES_H_
