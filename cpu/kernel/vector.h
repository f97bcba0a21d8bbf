// Vectors for the kernel source, which is written once over an `Isa` class.
//
// Each file of cpu/isa defines its Isa in an unnamed namespace. Everything in
// cpu/kernel is a template on it or always inlined, and calls no function
// template of the standard library, so the linker never sees a function that
// two instruction sets share.

#ifndef JAX_MOE_CPU_KERNEL_VECTOR_H_
#define JAX_MOE_CPU_KERNEL_VECTOR_H_

#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#include "common/portability.h"
#include "common/problem.h"

#define JAX_MOE_INLINE_LAMBDA __attribute__((always_inline))
#define JAX_MOE_UNROLL _Pragma("GCC unroll 32")

namespace jax_moe::cpu {

enum class BF16 : uint16_t {};
enum class F16 : uint16_t {};

// Calls `body` with a value of the C++ type that holds `dtype`.
template <typename Body>
JAX_MOE_INLINE auto WithType(DType dtype, Body body) {
  if (dtype == DType::kBF16) return body(BF16{});
  if (dtype == DType::kF16) return body(F16{});
  return body(float{});
}

// Calls `body` with `count`, which is in [1, kMax], as a constant.
template <int kMax, typename Body>
JAX_MOE_INLINE void WithConstant(int count, Body body) {
  if constexpr (kMax > 1) {
    if (count < kMax) return WithConstant<kMax - 1>(count, body);
  }
  body(std::integral_constant<int, kMax>{});
}

template <typename T>
JAX_MOE_INLINE constexpr T Min(T a, std::type_identity_t<T> b) {
  return b < a ? b : a;
}

template <typename T>
JAX_MOE_INLINE constexpr T Max(T a, std::type_identity_t<T> b) {
  return a < b ? b : a;
}

// Loads and stores take the number of elements left in the array, which may be
// any int, or `Plenty` away from the edges, where they need no mask.
struct Plenty {
  JAX_MOE_INLINE Plenty operator-(int) const { return {}; }
  JAX_MOE_INLINE bool operator>(int) const { return true; }
};

// Calls body(offset, left) for each `kStep` elements of `size`.
template <int kStep, typename Index, typename Body>
JAX_MOE_INLINE void ForEachStep(Index size, Body body) {
  Index offset = 0;
  for (; size - offset >= kStep; offset += kStep) body(offset, Plenty{});
  if (offset < size) body(offset, static_cast<int>(size - offset));
}

template <typename T, int kWidth>
struct Vector {
  typedef T Type __attribute__((vector_size(sizeof(T) * kWidth)));
};

// An Isa in the compiler's generic vectors. Real instruction sets derive from
// it and replace what they do better.
template <int kWidth>
struct GenericIsa {
  static constexpr int kLanes = kWidth;
  using Floats = typename Vector<float, kWidth>::Type;
  using Words = typename Vector<uint32_t, kWidth>::Type;
  using Ints = typename Vector<int32_t, kWidth>::Type;
  using Shorts = typename Vector<uint16_t, 2 * kWidth>::Type;
  using Halves = typename Vector<uint16_t, kWidth>::Type;
  using Bytes = typename Vector<uint8_t, kWidth>::Type;

  // Rows of the register kernel, which keeps two vectors of sums for each.
  // With its operands that fills 16 registers.
  static constexpr int kRegisterRows = 6;

  // Otherwise DotBytes, if there is one, needs unsigned bytes below 128.
  static constexpr bool kDotsAnyBytes = false;

  // Reads or writes the first `bytes` of a vector; the rest is read as zero.
  template <typename V>
  static JAX_MOE_INLINE V LoadPart(const void* from, int bytes) {
    V value = {};
    memcpy(&value, from, bytes);
    return value;
  }

  template <typename V>
  static JAX_MOE_INLINE void StorePart(void* to, V value, int bytes) {
    memcpy(to, &value, bytes);
  }

  // `to` is aligned to the vector. Other threads see the value after a Fence.
  template <typename V>
  static JAX_MOE_INLINE void StoreUncached(void* to, V value) {
    memcpy(to, &value, sizeof value);
  }

  static JAX_MOE_INLINE void Fence() {}

  // Keeps the compiler from loading a value again for each of its uses.
  static JAX_MOE_INLINE Words InRegister(Words value) { return value; }

  static JAX_MOE_INLINE Words Extend(Halves halves) {
    return __builtin_convertvector(halves, Words);
  }

  static JAX_MOE_INLINE Words ExtendBytes(Bytes bytes) {
    return __builtin_convertvector(bytes, Words);
  }

  static JAX_MOE_INLINE Halves ToBF16(Floats values) {
    return __builtin_convertvector(RoundToBF16(values), Halves);
  }

  static JAX_MOE_INLINE Floats FromF16(Halves halves) {
    const Words bits = Extend(halves), magnitude = bits & 0x7fff;
    const Words normal = (magnitude << 13) + (112 << 23);
    // With the exponent of 0.5, a float's last bit is worth a half's least.
    const Words small = Words(Floats(magnitude | 126 << 23) - 0.5f);
    const Words result = magnitude < 0x400    ? small
                         : magnitude < 0x7c00 ? normal
                                              : normal | 0xff << 23;
    return Floats(result | (bits & 0x8000) << 16);
  }

  static JAX_MOE_INLINE Halves ToF16(Floats values) {
    const Words magnitude = Words(values) & 0x7fffffff;
    const Words normal =
        (magnitude - (112 << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
    const Words small = Words(Floats(magnitude) + 0.5f) - (126 << 23);
    const Words result = magnitude < 113 << 23     ? small
                         : magnitude < 143 << 23   ? normal
                         : magnitude <= 0xff << 23 ? Words{} + 0x7c00
                                                   : Words{} + 0x7e00;
    return __builtin_convertvector(result | (Words(values) >> 16 & 0x8000),
                                   Halves);
  }

  static JAX_MOE_INLINE void Transpose(Words (&rows)[kLanes]) {
    uint32_t words[kLanes][kLanes];
    memcpy(words, rows, sizeof words);
    for (int i = 0; i < kLanes; ++i) {
      for (int j = 0; j < kLanes; ++j) rows[i][j] = words[j][i];
    }
  }

  // Only the low bits of a source count.
  static JAX_MOE_INLINE Floats Permute(Floats values, Words sources) {
    Floats result;
    for (int lane = 0; lane < kLanes; ++lane) {
      result[lane] = values[sources[lane] % kLanes];
    }
    return result;
  }

  // 2^x, given a `series` for it from -1/2 to 1/2. Zero below -126.5, and
  // infinite from 128 on, or half a unit sooner.
  template <typename Series>
  static JAX_MOE_INLINE Floats Exp2(Floats x, Series series) {
    x = x > 128 ? 128 - Floats{} : x;
    x = x < -127 ? -127 - Floats{} : x;
    // Adding 1.5 * 2^23 rounds to an integer and leaves it in the low bits,
    // here with the exponent's bias.
    constexpr float kRounder = 0x1.8p23f + 127;
    const Floats biased = x + kRounder;
    return Floats(Words(biased) << 23) * series(x - (biased - kRounder));
  }

  // Of a value that is not zero.
  static JAX_MOE_INLINE Floats Reciprocal(Floats x) { return 1 / x; }

 protected:
  // To nearest even, in the low half of each word.
  static JAX_MOE_INLINE Words RoundToBF16(Floats values) {
    const Words bits = Words(values);
    const Words rounded = bits + 0x7fff + (bits >> 16 & 1);
    return (values == values ? rounded : bits | 1 << 22) >> 16;
  }
};

// Lane i is lane (i * kStride) ^ kFlip of `low` followed by `high`.
template <int kStride, int kFlip, typename V, int... kLane>
JAX_MOE_INLINE V PickLanes(V low, V high,
                           std::integer_sequence<int, kLane...>) {
#ifdef __clang__
  return __builtin_shufflevector(low, high, (kLane * kStride ^ kFlip)...);
#else  // GCC has that only from version 12 on.
  using Lanes = decltype(low < high);
  return __builtin_shuffle(low, high, Lanes{(kLane * kStride ^ kFlip)...});
#endif
}

// The even or the odd lanes of `low`, then those of `high`.
template <typename Isa, int kOdd, typename V>
JAX_MOE_INLINE V EverySecond(V low, V high) {
  return PickLanes<2, kOdd>(low, high,
                            std::make_integer_sequence<int, Isa::kLanes>{});
}

// The constant whose i-th half word is value(i).
template <typename Isa, typename Value>
JAX_MOE_INLINE typename Isa::Shorts ShortsOf(Value) {
  return []<int... kIndex>(std::integer_sequence<int, kIndex...>)
             JAX_MOE_INLINE_LAMBDA {
               constexpr typename Isa::Shorts kAll = {
                   static_cast<uint16_t>(Value{}(kIndex))...};
               return kAll;
             }(std::make_integer_sequence<int, 2 * Isa::kLanes>{});
}

// Joins all the lanes, and leaves the result in each.
template <typename Isa, int kDistance = Isa::kLanes / 2, typename Join>
JAX_MOE_INLINE typename Isa::Floats JoinLanes(typename Isa::Floats values,
                                              Join join) {
  if constexpr (kDistance == 0) {
    return values;
  } else {
    constexpr std::make_integer_sequence<int, Isa::kLanes> kAll;
    return JoinLanes<Isa, kDistance / 2>(
        join(values, PickLanes<1, kDistance>(values, values, kAll)), join);
  }
}

// Lane i is the total of vectors[i], in an order that is the same for any i and
// any kCount. Each vector holds kParts totals in the making.
template <typename Isa, int kCount, int kParts = 1>
JAX_MOE_INLINE typename Isa::Floats AddLanesOfEach(
    const typename Isa::Floats* vectors) {
  static_assert(kCount * kParts <= Isa::kLanes);
  if constexpr (kParts == Isa::kLanes) {
    return vectors[0];
  } else {
    typename Isa::Floats folded[(kCount + 1) / 2];
    JAX_MOE_UNROLL
    for (int i = 0; i < kCount; i += 2) {
      const auto low = vectors[i], high = vectors[Min(i + 1, kCount - 1)];
      folded[i / 2] =
          EverySecond<Isa, 0>(low, high) + EverySecond<Isa, 1>(low, high);
    }
    return AddLanesOfEach<Isa, (kCount + 1) / 2, 2 * kParts>(folded);
  }
}

template <typename Isa, typename V, typename T, typename Left>
JAX_MOE_INLINE V LoadBits(const T* from, [[maybe_unused]] Left left) {
  if constexpr (std::is_same_v<Left, Plenty>) {
    V value;
    memcpy(&value, from, sizeof value);
    return value;
  } else {
    const int count = Min(Max(left, 0), sizeof(V) / sizeof(T));
    return Isa::template LoadPart<V>(from, count * sizeof(T));
  }
}

template <typename Isa, typename V, typename T, typename Left = Plenty>
JAX_MOE_INLINE void StoreBits(T* to, V value, [[maybe_unused]] Left left = {}) {
  if constexpr (std::is_same_v<Left, Plenty>) {
    memcpy(to, &value, sizeof value);
  } else {
    const int count = Min(Max(left, 0), sizeof(V) / sizeof(T));
    Isa::StorePart(to, value, count * sizeof(T));
  }
}

template <typename Isa, typename T, typename Left = Plenty>
JAX_MOE_INLINE typename Isa::Floats Load(const T* from, Left left = {}) {
  using Floats = typename Isa::Floats;
  if constexpr (std::is_same_v<T, float>) {
    return LoadBits<Isa, Floats>(from, left);
  } else {
    const auto halves = LoadBits<Isa, typename Isa::Halves>(from, left);
    if constexpr (std::is_same_v<T, F16>) return Isa::FromF16(halves);
    return Floats(Isa::Extend(halves) << 16);
  }
}

template <typename Isa, typename T>
JAX_MOE_INLINE auto Narrow(typename Isa::Floats values) {
  if constexpr (std::is_same_v<T, float>) {
    return values;
  } else if constexpr (std::is_same_v<T, F16>) {
    return Isa::ToF16(values);
  } else {
    return Isa::ToBF16(values);
  }
}

template <typename Isa, typename T, typename Left = Plenty>
JAX_MOE_INLINE void Store(T* to, typename Isa::Floats values, Left left = {}) {
  StoreBits<Isa>(to, Narrow<Isa, T>(values), left);
}

// Two vectors, in one store if they narrow to one. With `uncached`, they must
// be whole and aligned.
template <typename Isa, typename T, typename Left>
JAX_MOE_INLINE void StorePair(T* to, typename Isa::Floats low,
                              typename Isa::Floats high, Left left,
                              bool uncached) {
  const auto store = [&](int at, auto bits) JAX_MOE_INLINE_LAMBDA {
    uncached ? Isa::StoreUncached(to + at, bits)
             : StoreBits<Isa>(to + at, bits, left - at);
  };
  if constexpr (std::is_same_v<T, BF16> && requires { &Isa::PairToBF16; }) {
    store(0, Isa::PairToBF16(low, high));
  } else {
    store(0, Narrow<Isa, T>(low));
    store(Isa::kLanes, Narrow<Isa, T>(high));
  }
}

}  // namespace jax_moe::cpu

#endif  // JAX_MOE_CPU_KERNEL_VECTOR_H_
