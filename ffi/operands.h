// Checked views of XLA buffers. Python has already refused bad calls with
// friendlier words; these checks stop a hand-built or stale custom call from
// reaching a kernel.

#ifndef JAX_MOE_FFI_OPERANDS_H_
#define JAX_MOE_FFI_OPERANDS_H_

#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <stdexcept>
#include <string>
#include <utility>

#include "common/problem.h"
#include "xla/ffi/api/ffi.h"

namespace jax_moe::ffi {

inline void Require(bool holds, const char* name, const char* complaint) {
  if (!holds) throw std::invalid_argument(std::string(name) + " " + complaint);
}

inline int Narrow(int64_t value, const char* name) {
  Require(std::in_range<int>(value), name, "has a size beyond 32 bits");
  return static_cast<int>(value);
}

class Operand {
 public:
  Operand(xla::ffi::AnyBuffer buffer, const char* name)
      : buffer_(buffer), name_(name) {}

  const char* name() const { return name_; }
  size_t rank() const { return buffer_.dimensions().size(); }
  int64_t size() const { return buffer_.element_count(); }

  int64_t dim(size_t axis) const {
    Require(axis < buffer_.dimensions().size(), name_, "has too few axes");
    return buffer_.dimensions()[axis];
  }

  int dim32(size_t axis) const { return Narrow(dim(axis), name_); }

  DType dtype() const {
    const xla::ffi::DataType type = buffer_.element_type();
    if (type == xla::ffi::BF16) return DType::kBF16;
    if (type == xla::ffi::F16) return DType::kF16;
    Require(type == xla::ffi::F32, name_, "is not bf16, f16 or f32");
    return DType::kF32;
  }

  void* Data(DType wanted, std::initializer_list<int64_t> shape) const {
    return Data(wanted, std::span(shape));
  }

  void* Data(DType wanted, std::span<const int64_t> shape) const {
    Require(dtype() == wanted, name_, "has the wrong dtype");
    return Data(shape);
  }

  float* Floats(std::initializer_list<int64_t> shape) const {
    return static_cast<float*>(Data(DType::kF32, shape));
  }

  int32_t* Ints(std::initializer_list<int64_t> shape) const {
    Require(buffer_.element_type() == xla::ffi::S32, name_, "is not int32");
    return static_cast<int32_t*>(Data(shape));
  }

  void* Bytes(xla::ffi::DataType wanted, std::span<const int64_t> shape) const {
    Require(buffer_.element_type() == wanted, name_, "has the wrong dtype");
    return Data(shape);
  }

  void* Scratch(size_t bytes) const {
    Require(buffer_.element_type() == xla::ffi::U8 &&
                buffer_.element_count() >= bytes,
            name_, "is too small: compiled by another version of jax_moe?");
    return buffer_.untyped_data();
  }

 private:
  void* Data(std::span<const int64_t> shape) const {
    Require(std::ranges::equal(buffer_.dimensions(), shape), name_,
            "has the wrong shape");
    return buffer_.untyped_data();
  }

  xla::ffi::AnyBuffer buffer_;
  const char* name_;
};

}  // namespace jax_moe::ffi

#endif  // JAX_MOE_FFI_OPERANDS_H_
