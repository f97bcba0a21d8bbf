// AMX tiles for products of bfloat16 and of bytes, and AVX-512 for everything
// else.

#include <cstdint>

#include "cpu/isa/avx512.h"
#include "cpu/kernel/table.h"
#include "cpu/kernels.h"

namespace jax_moe::cpu {
namespace {

// In assembly, because GCC 12's intrinsics neither take template arguments nor
// declare the memory that they read.
class AmxTiles {
 public:
  // Other libraries on this thread may have left any configuration behind.
  explicit AmxTiles(int strip_rows) {
    Config config = {};
    for (int tile = 0; tile < 8; ++tile) {
      config.row_bytes[tile] = 64;
      config.rows[tile] = tile < 6 ? strip_rows : 16;
    }
    asm volatile("ldtilecfg %0" : : "m"(config));
  }

  // Live tiles add 8 KiB to every context switch.
  ~AmxTiles() { asm volatile("tilerelease"); }

  template <int kTile>
  JAX_MOE_INLINE void Zero() {
    asm volatile("tilezero %%tmm%c0" : : "i"(kTile));
  }

  template <int kTile>
  JAX_MOE_INLINE void Load(const void* from, int64_t stride) {
    asm volatile("tileloadd (%0,%1,1), %%tmm%c2"
                 :
                 : "r"(from), "r"(stride), "i"(kTile)
                 : "memory");
  }

  // Hints that the data need not stay in L1.
  template <int kTile>
  JAX_MOE_INLINE void LoadOnce(const void* from, int64_t stride) {
    asm volatile("tileloaddt1 (%0,%1,1), %%tmm%c2"
                 :
                 : "r"(from), "r"(stride), "i"(kTile)
                 : "memory");
  }

  template <int kTile>
  JAX_MOE_INLINE void Store(void* to, int64_t stride) {
    asm volatile("tilestored %%tmm%c2, (%0,%1,1)"
                 :
                 : "r"(to), "r"(stride), "i"(kTile)
                 : "memory");
  }

  template <int kSums, int kA, int kB>
  JAX_MOE_INLINE void Dot() {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0"
                 :
                 : "i"(kSums), "i"(kA), "i"(kB));
  }

  template <int kSums, int kA, int kB>
  JAX_MOE_INLINE void DotBytes() {
    asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0"
                 :
                 : "i"(kSums), "i"(kA), "i"(kB));
  }

 private:
  struct alignas(64) Config {
    uint8_t palette = 1;
    uint8_t reserved[15];
    uint16_t row_bytes[16];
    uint8_t rows[16];
  };
  static_assert(sizeof(Config) == 64);
};

struct Amx : Avx512Bf16Vectors {
  using Tiles = AmxTiles;

  static JAX_MOE_INLINE Ints ExtendSignedBytes(Bytes bytes) {
    return Ints(_mm512_cvtepi8_epi32(__m128i(bytes)));
  }

  static JAX_MOE_INLINE Words LookUp128(const Words (&table)[2],
                                        Words indices) {
    return Words(_mm512_permutex2var_epi8(__m512i(table[0]), __m512i(indices),
                                          __m512i(table[1])));
  }

  static JAX_MOE_INLINE Words PickBits(Words bits, Words offsets) {
    return Words(_mm512_multishift_epi64_epi8(__m512i(offsets), __m512i(bits)));
  }

  static JAX_MOE_INLINE void InterleaveBytes(Words low, Words high,
                                             Words (&pairs)[2]) {
    const __m512i a = __m512i(low), b = __m512i(high);
    pairs[0] = Words(_mm512_unpacklo_epi8(a, b));
    pairs[1] = Words(_mm512_unpackhi_epi8(a, b));
  }
};

}  // namespace

constinit const Kernels kAmxKernels = kKernelsFor<Amx>;

}  // namespace jax_moe::cpu
