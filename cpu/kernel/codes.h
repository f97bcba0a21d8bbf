// Decoders of quantized weights. They work on spans: a vector of words, each of
// which holds kPerWord consecutive codes of one column.
//
//   Value  the i-th code of each word, as float32
//   Pair   its i-th and (i + kPerWord / 2)-th, as the low and high bfloat16 of
//          a word. Only with kHasPairs, which is where that is cheap.
//   Quad   its codes, or its even or odd ones, as bytes: multiples of kByteUnit
//          plus kByteOffset. Not for e4m3.
//
// All are exact, the first two in multiples of kUnit, and leave each word's
// codes in its own lane.

#ifndef JAX_MOE_CPU_KERNEL_CODES_H_
#define JAX_MOE_CPU_KERNEL_CODES_H_

#include <cstdint>
#include <type_traits>

#include "common/encoding.h"
#include "cpu/kernel/prefetcher.h"
#include "cpu/kernel/vector.h"

namespace jax_moe::cpu {

template <typename Isa>
concept LooksUp = requires { &Isa::LookUp; };

template <typename Isa>
struct Int8Codes {
  static constexpr int kPerWord = 4;
  static constexpr bool kHasPairs = false;
  static constexpr float kUnit = 1;
  static constexpr int kByteOffset = 128;
  static constexpr float kByteUnit = 1;

  static JAX_MOE_INLINE auto Quad(typename Isa::Words codes, int) {
    return codes ^ 0x80808080;
  }

  static JAX_MOE_INLINE auto Value(typename Isa::Words codes, int i) {
    return __builtin_convertvector(
        typename Isa::Ints(codes << (24 - 8 * i)) >> 24, typename Isa::Floats);
  }
};

// A small float that is not NaN, from the top of each word. Subnormals never
// pass through float32's, which are flushed.
template <typename Isa, int kExponentBits, int kMantissaBits>
JAX_MOE_INLINE auto SmallFloat(typename Isa::Words top) {
  using Floats = typename Isa::Floats;
  constexpr int kBias = (1 << (kExponentBits - 1)) - 1;
  constexpr uint32_t kMagnitude = ((1 << (kExponentBits + kMantissaBits)) - 1)
                                  << (23 - kMantissaBits);
  const Floats normal =
      Floats((top >> (8 - kExponentBits) & kMagnitude) + ((127 - kBias) << 23));
  // The lesser of the two just when the exponent is zero.
  const Floats subnormal = 2 * normal - 2.0f / (1 << kBias);
  return Floats(typename Isa::Words(subnormal < normal ? subnormal : normal) |
                (top & 1u << 31));
}

template <typename Isa>
struct E4M3Codes {
  using Words = typename Isa::Words;
  using Floats = typename Isa::Floats;
  static constexpr int kPerWord = 4;
  static constexpr bool kHasPairs = LooksUp<Isa>;
  static constexpr bool kThroughF16 = requires { &Isa::SpreadBytes; };
  static constexpr float kUnit = kThroughF16 ? 256 : 1;

  // With 1 added to a magnitude's seven bits, NaN is 0, the subnormals are 1 to
  // 8, and all the others need the same term to give them bfloat16's bias.
  static JAX_MOE_INLINE Words Pair(Words codes, int i) {
    using Shorts = typename Isa::Shorts;
    constexpr Shorts kTerms = {0x7fc0,        0x10000 - 0x10, 0x3b00 - 0x20,
                               0x3b80 - 0x30, 0x3bc0 - 0x40,  0x3c00 - 0x50,
                               0x3c20 - 0x60, 0x3c40 - 0x70,  0x3c60 - 0x80,
                               0x3c80 - 0x90};
    const Shorts both = Shorts(codes);
    const Shorts next = ((i ? both >> 8 : both) + 1) & 0x7f;
    const Shorts magnitude =
        (next << 4) + Isa::LookUp(kTerms, next < 9 ? next : Shorts{} + 9);
    return Words(magnitude) | (Words(i ? both : both << 8) & 0x80008000);
  }

  static JAX_MOE_INLINE Floats Value(Words codes, int i) {
    if constexpr (kHasPairs) {
      const Words pair = Pair(codes, i % 2);
      return Floats(i < 2 ? pair << 16 : pair & 0xffff0000);
    } else {
      const Floats value = Number(codes, i);
      if (i > 0) return value;
      // A word's codes all enter the same sum, so the first can be NaN for all.
      const Words nans = ((codes & 0x7f7f7f7f) + 0x01010101) & 0x80808080;
      return Floats(Words(value) | Words(nans != 0));
    }
  }

 private:
  // Of a code that is not NaN.
  static JAX_MOE_INLINE Floats Number(Words codes, int i) {
    if constexpr (kThroughF16) {
      // float16 has one more bit of exponent, and the same kind of subnormals.
      using Signed = typename Vector<int16_t, 2 * Isa::kLanes>::Type;
      const Words both =
          Words(Signed(Isa::SpreadBytes(codes, i / 2)) >> 1) & 0xbf80bf80;
      return Isa::FromF16(Isa::HalfOf(both, i % 2));
    } else {
      return SmallFloat<Isa, 4, 3>(codes << (24 - 8 * i));
    }
  }
};

JAX_MOE_INLINE constexpr float NibbleValue(Code kind, int code) {
  constexpr float kE2M1[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
  return kind == Code::kInt4 ? code - 8.0f
         : code < 8          ? kE2M1[code]
                             : -kE2M1[code - 8];
}

template <typename Isa, Code kCode>
struct NibbleCodes {
  using Words = typename Isa::Words;
  using Floats = typename Isa::Floats;
  static constexpr int kPerWord = 8;
  static constexpr bool kHasPairs = LooksUp<Isa>;
  static constexpr float kUnit = 1;

  static constexpr int kByteOffset = kCode == Code::kInt4 ? 8 : 12;
  static constexpr float kByteUnit = kCode == Code::kInt4 ? 1 : 0.5;

  static JAX_MOE_INLINE Floats Values() { return Load<Isa>(kTables.values); }

  static JAX_MOE_INLINE Words Quad(Words codes, int i) {
    const Words nibbles = codes >> 4 * i & 0x0f0f0f0f;
    if constexpr (kCode == Code::kInt4) return nibbles;
    return Isa::LookUpBytes(Isa::Repeat16(kTables.bytes), nibbles);
  }

  static JAX_MOE_INLINE Words Pair(Words codes, int i) {
    return Words(
        Isa::LookUp(LoadBits<Isa, typename Isa::Shorts>(kTables.bf16, Plenty{}),
                    typename Isa::Shorts(codes >> 4 * i)));
  }

  static JAX_MOE_INLINE Floats Value(Words codes, int i) {
    if constexpr (Isa::kLanes == 16) {
      return Isa::Permute(Values(), codes >> 4 * i);
    } else if constexpr (kCode == Code::kInt4) {
      return __builtin_convertvector(
          typename Isa::Ints((codes ^ 0x88888888) << (28 - 4 * i)) >> 28,
          Floats);
    } else if constexpr (Isa::kLanes == 8) {
      const Floats marked =
          Isa::Permute(Load<Isa>(kTables.marked), codes >> 4 * i);
      return Floats(Words(marked) ^ codes >> 4 * i << 28);
    } else {
      return SmallFloat<Isa, 2, 1>(codes << (28 - 4 * i));
    }
  }

 private:
  struct alignas(64) Tables {
    float values[16];
    uint16_t bf16[32];  // Twice over, so that a fifth bit does not count.
    // The positive values, each exclusive-ored with its code at the top. Doing
    // that again with a whole code leaves only its sign there.
    float marked[8];
    uint8_t bytes[16];
  };

  static constexpr Tables kTables = [] {
    Tables tables = {};
    for (uint32_t code = 0; code < 16; ++code) {
      const float value = NibbleValue(kCode, code);
      const uint32_t bits = __builtin_bit_cast(uint32_t, value);
      tables.values[code] = value;
      tables.bytes[code] = value / kByteUnit + kByteOffset;
      tables.bf16[code] = tables.bf16[code + 16] = bits >> 16;
      if (code < 8 && kCode == Code::kE2M1) {
        tables.marked[code] = __builtin_bit_cast(float, bits ^ code << 28);
      }
    }
    return tables;
  }();
};

// Calls `body` with a value of the class that decodes `code`.
template <typename Isa, typename Body>
JAX_MOE_INLINE void WithCodes(Code code, Body body) {
  if (code == Code::kInt8) return body(Int8Codes<Isa>{});
  if (code == Code::kE4M3) return body(E4M3Codes<Isa>{});
  if (code == Code::kInt4) return body(NibbleCodes<Isa, Code::kInt4>{});
  body(NibbleCodes<Isa, Code::kE2M1>{});
}

// Like LoadBits, for a number of bytes that may be odd.
template <typename Isa, typename V, typename Left>
JAX_MOE_INLINE V LoadBytes(const uint8_t* from, Left left) {
  if constexpr (!std::is_same_v<Left, Plenty> &&
                requires { Isa::template LoadOddPart<V>(from, 0); }) {
    return Isa::template LoadOddPart<V>(from, Min(Max(left, 0), sizeof(V)));
  } else {
    return LoadBits<Isa, V>(from, left);
  }
}

enum class E8M0 : uint8_t {};

template <typename Body>
JAX_MOE_INLINE void WithScaleType(ScaleType type, Body body) {
  if (type == ScaleType::kE8M0) return body(E8M0{});
  WithType(static_cast<DType>(type), body);
}

template <typename Isa, typename T, typename Left>
JAX_MOE_INLINE typename Isa::Floats LoadScales(const T* from, Left left) {
  if constexpr (std::is_same_v<T, E8M0>) {
    const auto exponents = Isa::ExtendBytes(LoadBytes<Isa, typename Isa::Bytes>(
        reinterpret_cast<const uint8_t*>(from), left));
    return typename Isa::Floats(exponents << 23 |
                                ((exponents + 1) << 14 & 1 << 22));
  } else {
    return Load<Isa>(from, left);
  }
}

// Stores `count` scales times `unit`, in whole vectors.
template <typename Isa>
void WidenScales(const Encoding& encoding, int64_t first, int count, float* to,
                 float unit = 1) {
  constexpr int kAheadScales = 512;
  WithScaleType(encoding.scale_type, [&]<typename T>(T) {
    const T* const from = static_cast<const T*>(encoding.scales) + first;
    ForEachStep<Isa::kLanes>(
        count, [&](int at, auto left) JAX_MOE_INLINE_LAMBDA {
          PrefetchToL2(from + at, kAheadScales * sizeof(T));
          Store<Isa>(to + at, LoadScales<Isa>(from + at, left) * unit);
        });
  });
}

}  // namespace jax_moe::cpu

#endif  // JAX_MOE_CPU_KERNEL_CODES_H_
