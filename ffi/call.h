#ifndef JAX_MOE_FFI_CALL_H_
#define JAX_MOE_FFI_CALL_H_

#include <cstdint>
#include <optional>

#include "ffi/operands.h"
#include "xla/ffi/api/ffi.h"

namespace jax_moe::ffi {

// Hands out one custom call's operands and results in their order, and its
// attributes by name.
class Call {
 public:
  Call(xla::ffi::RemainingArgs operands, xla::ffi::RemainingRets results,
       xla::ffi::Dictionary attributes)
      : operands_(operands), results_(results), attributes_(attributes) {}

  size_t inputs() const { return operands_.size(); }

  Operand Input(const char* name) {
    const auto buffer = operands_.get<xla::ffi::AnyBuffer>(next_operand_++);
    Require(buffer.has_value(), name, "is missing");
    return {buffer.value(), name};
  }

  // Bit i of the attribute `present` says whether the i-th optional operand is
  // there.
  std::optional<Operand> OptionalInput(const char* name) {
    if (Attribute<int32_t>("present") >> next_optional_++ & 1) {
      return Input(name);
    }
    return std::nullopt;
  }

  const int32_t* OptionalScalar(const char* name) {
    const std::optional<Operand> scalar = OptionalInput(name);
    return scalar ? scalar->Ints({}) : nullptr;
  }

  Operand Output(const char* name) {
    auto buffer = results_.get<xla::ffi::AnyBuffer>(next_result_++);
    Require(buffer.has_value(), name, "is missing");
    return {*buffer.value(), name};
  }

  template <typename T>
  T Attribute(const char* name) const {
    const auto value = attributes_.get<T>(name);
    Require(value.has_value(), name, "is missing or has the wrong type");
    return value.value();
  }

  // For an attribute that programs exported by older releases lack.
  bool OptionalFlag(const char* name) const {
    return attributes_.contains(name) && Attribute<bool>(name);
  }

  template <typename Enum>
  Enum EnumAttribute(const char* name, Enum last) const {
    const int32_t value = Attribute<int32_t>(name);
    Require(value >= 0 && value <= static_cast<int32_t>(last), name,
            "is unknown");
    return static_cast<Enum>(value);
  }

 private:
  xla::ffi::RemainingArgs operands_;
  xla::ffi::RemainingRets results_;
  xla::ffi::Dictionary attributes_;
  size_t next_operand_ = 0;
  size_t next_result_ = 0;
  int next_optional_ = 0;
};

}  // namespace jax_moe::ffi

#endif  // JAX_MOE_FFI_CALL_H_
