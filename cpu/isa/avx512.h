// Vectors for AVX-512 F, BW, DQ and VL, without and with its BF16 extension.

#ifndef JAX_MOE_CPU_ISA_AVX512_H_
#define JAX_MOE_CPU_ISA_AVX512_H_

// GCC 12 warns of the placeholder vectors inside its own intrinsics.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#include <cstdint>

#include "cpu/kernel/vector.h"

namespace jax_moe::cpu {

struct Avx512Vectors : GenericIsa<16> {
  static constexpr int kRegisterRows = 12;  // 24 of 32 registers hold sums.

  template <typename V>
  static JAX_MOE_INLINE V LoadPart(const void* from, int bytes) {
    if constexpr (sizeof(V) == 64) {
      return V(_mm512_maskz_loadu_epi16(Mask(bytes), from));
    } else {
      return V(_mm256_maskz_loadu_epi16(Mask(bytes), from));
    }
  }

  template <typename V>
  static JAX_MOE_INLINE V LoadOddPart(const void* from, int bytes) {
    const uint64_t mask = bytes ? ~uint64_t{0} >> (64 - bytes) : 0;
    if constexpr (sizeof(V) == 64) {
      return V(_mm512_maskz_loadu_epi8(mask, from));
    } else {
      return V(_mm_maskz_loadu_epi8(mask, from));
    }
  }

  template <typename V>
  static JAX_MOE_INLINE void StorePart(void* to, V value, int bytes) {
    if constexpr (sizeof(V) == 64) {
      _mm512_mask_storeu_epi16(to, Mask(bytes), __m512i(value));
    } else {
      _mm256_mask_storeu_epi16(to, Mask(bytes), __m256i(value));
    }
  }

  static JAX_MOE_INLINE void StoreUncached(void* to, Floats value) {
    _mm512_stream_ps(static_cast<float*>(to), value);
  }

  static JAX_MOE_INLINE void StoreUncached(void* to, Halves value) {
    _mm256_stream_si256(static_cast<__m256i*>(to), __m256i(value));
  }

  static JAX_MOE_INLINE void Fence() { _mm_sfence(); }

  static JAX_MOE_INLINE Words InRegister(Words value) {
    asm("" : "+v"(value));
    return value;
  }

  static JAX_MOE_INLINE Words Extend(Halves halves) {
    return Words(_mm512_cvtepu16_epi32(__m256i(halves)));
  }

  static JAX_MOE_INLINE Words ExtendBytes(Bytes bytes) {
    return Words(_mm512_cvtepu8_epi32(__m128i(bytes)));
  }

  static JAX_MOE_INLINE Halves ToBF16(Floats values) {
    return Halves(_mm512_cvtepi32_epi16(__m512i(RoundToBF16(values))));
  }

  static JAX_MOE_INLINE Floats FromF16(Halves halves) {
    return _mm512_cvtph_ps(__m256i(halves));
  }

  static JAX_MOE_INLINE Halves ToF16(Floats values) {
    return Halves(_mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
  }

  // Transposes each 4x4 square of words, then the 4x4 grid of squares.
  static JAX_MOE_INLINE void Transpose(Words (&rows)[kLanes]) {
    __m512i a[kLanes], b[kLanes];
    JAX_MOE_UNROLL
    for (int i = 0; i < kLanes; i += 2) {
      a[i] = _mm512_unpacklo_epi32(__m512i(rows[i]), __m512i(rows[i + 1]));
      a[i + 1] = _mm512_unpackhi_epi32(__m512i(rows[i]), __m512i(rows[i + 1]));
    }
    JAX_MOE_UNROLL
    for (int i = 0; i < kLanes; i += 2) {
      const int from = i / 4 * 4 + i % 4 / 2;
      b[i] = _mm512_unpacklo_epi64(a[from], a[from + 2]);
      b[i + 1] = _mm512_unpackhi_epi64(a[from], a[from + 2]);
    }
    JAX_MOE_UNROLL
    for (int i = 0; i < kLanes / 2; ++i) {
      const int at = i / 4 * 8 + i % 4;
      a[at] = _mm512_shuffle_i32x4(b[at], b[at + 4], 0x88);
      a[at + 4] = _mm512_shuffle_i32x4(b[at], b[at + 4], 0xdd);
    }
    JAX_MOE_UNROLL
    for (int i = 0; i < kLanes / 2; ++i) {
      rows[i] = Words(_mm512_shuffle_i32x4(a[i], a[i + 8], 0x88));
      rows[i + 8] = Words(_mm512_shuffle_i32x4(a[i], a[i + 8], 0xdd));
    }
  }

  static JAX_MOE_INLINE Floats Permute(Floats values, Words sources) {
    return _mm512_permutexvar_ps(__m512i(sources), values);
  }

  // Only the low five bits of an index count.
  static JAX_MOE_INLINE Shorts LookUp(Shorts table, Shorts indices) {
    return Shorts(_mm512_permutexvar_epi16(__m512i(indices), __m512i(table)));
  }

  // The subtraction is spelt out so that it cannot fuse with a product in `x`,
  // which would leave the exponent just short of a whole number.
  template <typename Series>
  static JAX_MOE_INLINE Floats Exp2(Floats x, Series series) {
    const Floats fraction = _mm512_reduce_ps(x, kToNearest);
    return _mm512_scalef_ps(series(fraction),
                            _mm512_sub_round_ps(x, fraction, kToNearest));
  }

  // One Newton step from 14 bits. The cap keeps infinity from giving NaN.
  static JAX_MOE_INLINE Floats Reciprocal(Floats x) {
    const Floats guess = _mm512_rcp14_ps(x);
    return guess + guess * _mm512_min_ps(1 - x * guess, 1 - Floats{});
  }

  // amx_model.cc says what these functions of bytes do.
  static JAX_MOE_INLINE Ints DotBytes(Ints sums, Words a, Words b) {
    return sums +
           Ints(_mm512_madd_epi16(_mm512_maddubs_epi16(__m512i(a), __m512i(b)),
                                  _mm512_set1_epi16(1)));
  }

  static JAX_MOE_INLINE Ints Round(Floats values) {
    return Ints(_mm512_cvtps_epi32(values));
  }

  static JAX_MOE_INLINE Words PackBytes(const Ints (&values)[4]) {
    return Words(_mm512_permutexvar_epi32(
        _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15),
        _mm512_packs_epi16(
            _mm512_packs_epi32(__m512i(values[0]), __m512i(values[1])),
            _mm512_packs_epi32(__m512i(values[2]), __m512i(values[3])))));
  }

  static JAX_MOE_INLINE Words Repeat16(const void* from) {
    return Words(_mm512_broadcast_i32x4(
        _mm_loadu_si128(static_cast<const __m128i*>(from))));
  }

  static JAX_MOE_INLINE Words LookUpBytes(Words tables, Words indices) {
    return Words(_mm512_shuffle_epi8(__m512i(tables), __m512i(indices)));
  }

 private:
  static constexpr int kToNearest =
      _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC;

  static JAX_MOE_INLINE uint32_t Mask(int bytes) {
    return (uint64_t{1} << (bytes >> 1)) - 1;
  }
};

#ifdef __AVX512BF16__
struct Avx512Bf16Vectors : Avx512Vectors {
  static JAX_MOE_INLINE Halves ToBF16(Floats values) {
    return Halves(_mm512_cvtneps_pbh(values));
  }

  static JAX_MOE_INLINE Floats PairToBF16(Floats low, Floats high) {
    return Floats(_mm512_cvtne2ps_pbh(high, low));
  }

  static JAX_MOE_INLINE Words RoundToPairs(Floats low, Floats high) {
    constexpr Words kLane = {0, 1, 2,  3,  4,  5,  6,  7,
                             8, 9, 10, 11, 12, 13, 14, 15};
    return Words(LookUp(Shorts(PairToBF16(low, high)),
                        Shorts(kLane | (kLane + kLanes) << 16)));
  }

  // Unpacking works within 128 bits, so the inputs are spread out first.
  static JAX_MOE_INLINE void Interleave(Words low, Words high,
                                        Words (&pairs)[2]) {
    const __m512i spread = _mm512_setr_epi64(0, 4, 1, 5, 2, 6, 3, 7);
    const __m512i a = _mm512_permutexvar_epi64(spread, __m512i(low));
    const __m512i b = _mm512_permutexvar_epi64(spread, __m512i(high));
    pairs[0] = Words(_mm512_unpacklo_epi16(a, b));
    pairs[1] = Words(_mm512_unpackhi_epi16(a, b));
  }

  static JAX_MOE_INLINE Floats DotPairs(Floats sums, Words a, Words b) {
    return _mm512_dpbf16_ps(sums, __m512bh(a), __m512bh(b));
  }

  // Every CPU with BF16 has VNNI. In assembly, because GCC 12 copies the sums
  // of the intrinsic to another register and back.
  static constexpr bool kDotsAnyBytes = true;
  static JAX_MOE_INLINE Ints DotBytes(Ints sums, Words a, Words b) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
    return sums;
  }

  static JAX_MOE_INLINE Words ScaleToBytes(Shorts factors, Shorts low,
                                           Shorts high) {
    return Words(_mm512_packs_epi16(
        _mm512_mulhrs_epi16(__m512i(factors), __m512i(low)),
        _mm512_mulhrs_epi16(__m512i(factors), __m512i(high))));
  }
};
#endif

}  // namespace jax_moe::cpu

#endif  // JAX_MOE_CPU_ISA_AVX512_H_
