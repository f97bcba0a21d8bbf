// Rounds rows to signed bytes, with one scale a row, for an Isa that has
// `DotBytes`. A row that holds NaN or infinity gets a scale of NaN.

#ifndef JAX_MOE_CPU_KERNEL_BYTE_ROWS_H_
#define JAX_MOE_CPU_KERNEL_BYTE_ROWS_H_

#include <cstdint>
#include <type_traits>

#include "cpu/kernel/vector.h"

namespace jax_moe::cpu {

template <typename Isa>
concept MultipliesBytes = requires { &Isa::DotBytes; };

inline constexpr float kMaxByte = 127;

// A magnitude as a divisor: NaN if it is not finite, and otherwise large enough
// that 2^12 over it is finite.
template <typename Floats>
JAX_MOE_INLINE Floats AsPeak(Floats magnitude) {
  constexpr float kLeast = 0x1p-114f;
  return (magnitude < kLeast ? kLeast - Floats{} : magnitude) + 0 * magnitude;
}

// What the largest byte of a row stands for. Compared as integers, magnitudes
// keep their order, and NaN is the largest.
template <typename Isa, typename T>
JAX_MOE_INLINE float PeakOf(const T* row, int size) {
  using Words = typename Isa::Words;
  using Floats = typename Isa::Floats;
  using Bits = std::conditional_t<sizeof(T) == 4, Words, typename Isa::Shorts>;
  Bits peaks = {};
  ForEachStep<sizeof(Bits) / sizeof(T)>(
      size, [&](int at, auto left) JAX_MOE_INLINE_LAMBDA {
        peaks = Max(peaks, LoadBits<Isa, Bits>(row + at, left) << 1);
      });
  peaks >>= 1;
  const T* const values = reinterpret_cast<const T*>(&peaks);
  const Words widened =
      Max(Words(Load<Isa>(values)),
          Words(Load<Isa>(values + (sizeof(T) == 4 ? 0 : Isa::kLanes))));
  return AsPeak(JoinLanes<Isa>(Floats(widened), [](Floats a, Floats b) {
    return Floats(Max(Words(a), Words(b)));
  })[0]);
}

// The values that meet one vector of codes, times `factor`. For 4-bit codes
// that is two parts: the even values, and then the odd ones.
template <typename Isa, int kParts, typename T, typename Left>
JAX_MOE_INLINE void RoundSpan(const T* from, Left left, float factor,
                              typename Isa::Words (&parts)[kParts]) {
  using Words = typename Isa::Words;
  JAX_MOE_UNROLL
  for (int part = 0; part < kParts; ++part) {
    typename Isa::Ints values[4];
    JAX_MOE_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int at = (4 * part + i) * Isa::kLanes;
      values[i] = Isa::Round(Load<Isa>(from + at, left - at) * factor);
    }
    parts[part] = Isa::PackBytes(values);
  }
  if constexpr (kParts == 2) {
    static constexpr uint8_t kEvenThenOdd[] = {0, 2,  4,  6,  1, 3,  5,  7,
                                               8, 10, 12, 14, 9, 11, 13, 15};
    const Words order = Isa::Repeat16(kEvenThenOdd);
    const Words low = Isa::LookUpBytes(parts[0], order);
    const Words high = Isa::LookUpBytes(parts[1], order);
    parts[0] = EverySecond<Isa, 0>(low, high);
    parts[1] = EverySecond<Isa, 1>(low, high);
  }
}

}  // namespace jax_moe::cpu

#endif  // JAX_MOE_CPU_KERNEL_BYTE_ROWS_H_
