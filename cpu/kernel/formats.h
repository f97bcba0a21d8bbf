// Weight decoders. A format turns stored elements into the 32-bit words that a
// multiplier takes, each of which covers kDepth consecutive values of k:
//
//   AlongDepth    kLanes consecutive words of one row or transposed column
//   AlongColumns  one word for each of 2 * kLanes consecutive columns
//   MulAdd        sums + the lane-wise product of two vectors of words
//
// What lies beyond the edge of a matrix is never read and decodes as zero.

#ifndef JAX_MOE_CPU_KERNEL_FORMATS_H_
#define JAX_MOE_CPU_KERNEL_FORMATS_H_

#include <cstdint>

#include "cpu/kernel/vector.h"

namespace jax_moe::cpu {

// A word is one value, widened to float32.
template <typename IsaType, typename T>
struct Widened {
  using Isa = IsaType;
  using Element = T;
  using Words = typename Isa::Words;
  using Floats = typename Isa::Floats;
  static constexpr int kDepth = 1;

  template <typename Depth>
  static JAX_MOE_INLINE Words AlongDepth(const T* from, Depth depth) {
    return Words(Load<Isa>(from, depth));
  }

  template <typename Columns, typename Depth>
  static JAX_MOE_INLINE void AlongColumns(const T* from, int64_t /*stride*/,
                                          Columns columns, Depth depth,
                                          Words (&words)[2]) {
    words[0] = words[1] = Words{};
    if (!(depth > 0)) return;
    words[0] = Words(Load<Isa>(from, columns));
    words[1] = Words(Load<Isa>(from + Isa::kLanes, columns - Isa::kLanes));
  }

  static JAX_MOE_INLINE Floats MulAdd(Floats sums, Words a, Words b) {
    return sums + Floats(a) * Floats(b);
  }
};

// A word is two bfloat16 values, the even k in its low half.
template <typename IsaType>
struct Pairs {
  using Isa = IsaType;
  using Element = BF16;
  using Words = typename Isa::Words;
  using Floats = typename Isa::Floats;
  static constexpr int kDepth = 2;

  template <typename Depth>
  static JAX_MOE_INLINE Words AlongDepth(const BF16* from, Depth depth) {
    return LoadBits<Isa, Words>(from, depth);
  }

  template <typename Columns, typename Depth>
  static JAX_MOE_INLINE void AlongColumns(const BF16* from, int64_t stride,
                                          Columns columns, Depth depth,
                                          Words (&words)[2]) {
    Isa::Interleave(
        depth > 0 ? LoadBits<Isa, Words>(from, columns) : Words{},
        depth > 1 ? LoadBits<Isa, Words>(from + stride, columns) : Words{},
        words);
  }

  static JAX_MOE_INLINE Floats MulAdd(Floats sums, Words a, Words b) {
    return Isa::DotPairs(sums, a, b);
  }
};

// A word is four signed bytes, which only column_multiplier.h makes and takes.
template <typename IsaType>
struct Quads {
  using Isa = IsaType;
  using Element = int8_t;
  using Words = typename Isa::Words;
  static constexpr int kDepth = 4;
};

}  // namespace jax_moe::cpu

#endif  // JAX_MOE_CPU_KERNEL_FORMATS_H_
