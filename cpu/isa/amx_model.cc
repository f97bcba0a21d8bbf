// The AMX kernels on a software model of the tile and pair instructions, so
// that any machine can test them. It is slow, and never chosen automatically.

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "cpu/kernel/table.h"
#include "cpu/kernel/vector.h"
#include "cpu/kernels.h"

namespace jax_moe::cpu {
namespace {

struct AmxModel : GenericIsa<16> {
  static JAX_MOE_INLINE void Interleave(Words low, Words high,
                                        Words (&pairs)[2]) {
    Halves a[2], b[2];
    memcpy(a, &low, sizeof a);
    memcpy(b, &high, sizeof b);
    for (int i = 0; i < 2; ++i) pairs[i] = Extend(a[i]) | Extend(b[i]) << 16;
  }

  static Words RoundToPairs(Floats low, Floats high) {
    return RoundToBF16(low) | RoundToBF16(high) << 16;
  }

  static Shorts LookUp(Shorts table, Shorts indices) {
    Shorts result;
    for (int i = 0; i < 2 * kLanes; ++i) result[i] = table[indices[i] % 32];
    return result;
  }

  static JAX_MOE_INLINE Floats DotPairs(Floats sums, Words a, Words b) {
    sums += Floats(a & 0xffff0000) * Floats(b & 0xffff0000);
    return sums + Floats(a << 16) * Floats(b << 16);
  }

  class Tiles {
   public:
    // A kernel that reads a tile before it sets it gets NaN.
    explicit Tiles(int strip_rows) : strip_rows_(strip_rows) {
      memset(tiles_, 0xff, sizeof tiles_);
    }

    template <int kTile>
    void Zero() {
      memset(tiles_[kTile], 0, sizeof tiles_[kTile]);
    }

    template <int kTile>
    void Load(const void* from, int64_t stride) {
      for (int row = 0; row < RowsOf(kTile); ++row) {
        memcpy(&tiles_[kTile][row],
               static_cast<const std::byte*>(from) + row * stride,
               sizeof(Words));
      }
    }

    template <int kTile>
    void LoadOnce(const void* from, int64_t stride) {
      Load<kTile>(from, stride);
    }

    template <int kTile>
    void Store(void* to, int64_t stride) {
      for (int row = 0; row < RowsOf(kTile); ++row) {
        memcpy(static_cast<std::byte*>(to) + row * stride, &tiles_[kTile][row],
               sizeof(Words));
      }
    }

    template <int kSums, int kA, int kB>
    void Dot() {
      static_assert(kSums != kA && kSums < 6 && kA < 6 && kB >= 6);
      for (int row = 0; row < RowsOf(kSums); ++row) {
        Floats sums = Floats(tiles_[kSums][row]);
        for (int word = 0; word < kLanes; ++word) {
          sums =
              DotPairs(sums, Words{} + tiles_[kA][row][word], tiles_[kB][word]);
        }
        tiles_[kSums][row] = Words(sums);
      }
    }

   private:
    static constexpr int kRows = 16;

    int RowsOf(int tile) const { return tile < 6 ? strip_rows_ : kRows; }

    const int strip_rows_;
    Words tiles_[8][kRows];
  };
};

}  // namespace

constinit const Kernels kAmxModelKernels = kKernelsFor<AmxModel>;

}  // namespace jax_moe::cpu
