// Compiled for AVX2, FMA and F16C.

#include <immintrin.h>

#include <cstdint>

#include "cpu/kernel/table.h"
#include "cpu/kernel/vector.h"
#include "cpu/kernels.h"

namespace jax_moe::cpu {
namespace {

struct Avx2 : GenericIsa<8> {
  static JAX_MOE_INLINE void StoreUncached(void* to, Floats value) {
    _mm256_stream_ps(static_cast<float*>(to), value);
  }

  static JAX_MOE_INLINE void StoreUncached(void* to, Halves value) {
    _mm_stream_si128(static_cast<__m128i*>(to), __m128i(value));
  }

  static JAX_MOE_INLINE void Fence() { _mm_sfence(); }

  static JAX_MOE_INLINE Words InRegister(Words value) {
    asm("" : "+v"(value));
    return value;
  }

  static JAX_MOE_INLINE Words Extend(Halves halves) {
    return Words(_mm256_cvtepu16_epi32(__m128i(halves)));
  }

  static JAX_MOE_INLINE Words ExtendBytes(Bytes bytes) {
    return Words(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(int64_t(bytes))));
  }

  // Byte 2 * pair of each word, then the byte after it of each, as the high
  // bytes of halves.
  static JAX_MOE_INLINE Words SpreadBytes(Words words, int pair) {
    const __m256i by_byte = _mm256_shuffle_epi8(
        __m256i(words),
        _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 4, 8, 12, 1, 5, 9, 13, 2,
                                                  6, 10, 14, 3, 7, 11, 15)));
    const __m256i joined = _mm256_permutevar8x32_epi32(
        by_byte, _mm256_setr_epi32(0, 4, 2, 6, 1, 5, 3, 7));
    return Words(pair ? _mm256_unpackhi_epi8(__m256i{}, joined)
                      : _mm256_unpacklo_epi8(__m256i{}, joined));
  }

  static JAX_MOE_INLINE Halves HalfOf(Words words, int half) {
    return Halves(half ? _mm256_extracti128_si256(__m256i(words), 1)
                       : _mm256_castsi256_si128(__m256i(words)));
  }

  static JAX_MOE_INLINE Halves ToBF16(Floats values) {
    const __m256i words = __m256i(RoundToBF16(values));
    return Halves(_mm_packus_epi32(_mm256_castsi256_si128(words),
                                   _mm256_extracti128_si256(words, 1)));
  }

  static JAX_MOE_INLINE Floats FromF16(Halves halves) {
    return _mm256_cvtph_ps(__m128i(halves));
  }

  static JAX_MOE_INLINE Halves ToF16(Floats values) {
    return Halves(_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
  }

  static JAX_MOE_INLINE Floats Permute(Floats values, Words sources) {
    return _mm256_permutevar8x32_ps(values, __m256i(sources));
  }

  // amx_model.cc says what these functions of bytes do.
  static JAX_MOE_INLINE Ints DotBytes(Ints sums, Words a, Words b) {
    return sums +
           Ints(_mm256_madd_epi16(_mm256_maddubs_epi16(__m256i(a), __m256i(b)),
                                  _mm256_set1_epi16(1)));
  }

  static JAX_MOE_INLINE Ints Round(Floats values) {
    return Ints(_mm256_cvtps_epi32(values));
  }

  static JAX_MOE_INLINE Words PackBytes(const Ints (&values)[4]) {
    return Words(_mm256_permutevar8x32_epi32(
        _mm256_packs_epi16(
            _mm256_packs_epi32(__m256i(values[0]), __m256i(values[1])),
            _mm256_packs_epi32(__m256i(values[2]), __m256i(values[3]))),
        _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
  }

  static JAX_MOE_INLINE Words Repeat16(const void* from) {
    return Words(_mm256_broadcastsi128_si256(
        _mm_loadu_si128(static_cast<const __m128i*>(from))));
  }

  static JAX_MOE_INLINE Words LookUpBytes(Words tables, Words indices) {
    return Words(_mm256_shuffle_epi8(__m256i(tables), __m256i(indices)));
  }

  static JAX_MOE_INLINE void Transpose(Words (&rows)[kLanes]) {
    __m256 pairs[kLanes], quads[kLanes];
    JAX_MOE_UNROLL
    for (int i = 0; i < kLanes; i += 2) {
      pairs[i] = _mm256_unpacklo_ps(__m256(rows[i]), __m256(rows[i + 1]));
      pairs[i + 1] = _mm256_unpackhi_ps(__m256(rows[i]), __m256(rows[i + 1]));
    }
    JAX_MOE_UNROLL
    for (int i = 0; i < kLanes; i += 2) {
      const int from = i / 4 * 4 + i % 4 / 2;
      quads[i] = _mm256_shuffle_ps(pairs[from], pairs[from + 2], 0x44);
      quads[i + 1] = _mm256_shuffle_ps(pairs[from], pairs[from + 2], 0xee);
    }
    JAX_MOE_UNROLL
    for (int i = 0; i < 4; ++i) {
      rows[i] = Words(_mm256_permute2f128_ps(quads[i], quads[i + 4], 0x20));
      rows[i + 4] = Words(_mm256_permute2f128_ps(quads[i], quads[i + 4], 0x31));
    }
  }
};

}  // namespace

constinit const Kernels kAvx2Kernels = kKernelsFor<Avx2>;

}  // namespace jax_moe::cpu
