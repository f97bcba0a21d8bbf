// The AMX kernels on a software model of the tile and vector instructions, so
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

  static Floats PairToBF16(Floats low, Floats high) {
    const Halves halves[] = {ToBF16(low), ToBF16(high)};
    return LoadBits<AmxModel, Floats>(halves, Plenty{});
  }

  // Adds to each lane the products of its unsigned `a` and signed `b` bytes.
  static constexpr bool kDotsAnyBytes = true;
  static Ints DotBytes(Ints sums, Words a, Words b) {
    for (int i = 0; i < 4; ++i) {
      sums += Ints(a >> 8 * i & 0xff) * SignedByte(b, i);
    }
    return sums;
  }

  // To nearest even, for magnitudes below 2^22.
  static Ints Round(Floats values) {
    const Floats rounder = 0x1.8p23f - Floats{};
    return Ints(Words(values + rounder) - Words(rounder));
  }

  static Words PackBytes(const Ints (&values)[4]) {
    return BytesOf([&](int i) { return values[i / kLanes][i % kLanes]; });
  }

  static Ints ExtendSignedBytes(Bytes bytes) {
    return SignedByte(ExtendBytes(bytes), 0);
  }

  static Words Repeat16(const void* from) {
    return BytesOf(
        [&](int i) { return static_cast<const uint8_t*>(from)[i % 16]; });
  }

  // Each 16 bytes have a table of their own.
  static Words LookUpBytes(Words tables, Words indices) {
    return BytesOf(
        [&](int i) { return Line(tables)[i / 16 * 16 + Line(indices)[i]]; });
  }

  // Only the low seven bits of an index count.
  static Words LookUp128(const Words (&table)[2], Words indices) {
    return BytesOf([&](int i) {
      const int index = Line(indices)[i];
      return Line(table[index / 64 % 2])[index % 64];
    });
  }

  // Each byte is the 64 bits around it, rotated right by its offset.
  static Words PickBits(Words bits, Words offsets) {
    return BytesOf([&](int i) {
      const uint64_t around = Vector<uint64_t, kLanes / 2>::Type(bits)[i / 8];
      const int offset = Line(offsets)[i] % 64;
      return around >> offset | around << (-offset & 63);
    });
  }

  // Each 16 bytes are 8 of `low` and 8 of `high`, times `factors` over 2^15.
  static Words ScaleToBytes(Shorts factors, Shorts low, Shorts high) {
    return BytesOf([&](int i) {
      const int at = i / 16 * 8 + i % 8;
      const int16_t value = (i % 16 < 8 ? low : high)[at];
      return (int16_t(factors[at]) * value + (1 << 14)) >> 15;
    });
  }

  // The first 8 of each 16 bytes, and then the others.
  static void InterleaveBytes(Words low, Words high, Words (&pairs)[2]) {
    for (int half = 0; half < 2; ++half) {
      pairs[half] = BytesOf([&](int i) {
        return Line(i % 2 ? high : low)[i / 16 * 16 + 8 * half + i % 16 / 2];
      });
    }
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
        // Unlike in DotPairs, even and odd products are summed apart, from
        // zero.
        Floats even = {}, odd = {};
        for (int word = 0; word < kLanes; ++word) {
          const Words a = Words{} + tiles_[kA][row][word], b = tiles_[kB][word];
          even += Floats(a << 16) * Floats(b << 16);
          odd += Floats(a & 0xffff0000) * Floats(b & 0xffff0000);
        }
        tiles_[kSums][row] = Words(Floats(tiles_[kSums][row]) + (even + odd));
      }
    }

    template <int kSums, int kA, int kB>
    void DotBytes() {
      static_assert(kSums != kA && kSums < 6 && kA < 6 && kB >= 6);
      for (int word = 0; word < kLanes; ++word) {
        for (int i = 0; i < 4; ++i) {
          const Ints right = SignedByte(tiles_[kB][word], i);
          for (int row = 0; row < RowsOf(kSums); ++row) {
            const int left = int8_t(tiles_[kA][row][word] >> 8 * i);
            tiles_[kSums][row] += Words(left * right);
          }
        }
      }
    }

   private:
    static constexpr int kRows = 16;

    int RowsOf(int tile) const { return tile < 6 ? strip_rows_ : kRows; }

    const int strip_rows_;
    Words tiles_[8][kRows];
  };

 private:
  using Line = Vector<uint8_t, 4 * kLanes>::Type;

  static JAX_MOE_INLINE Ints SignedByte(Words words, int i) {
    return Ints(words << (24 - 8 * i)) >> 24;
  }

  template <typename Byte>
  static Words BytesOf(Byte byte) {
    uint8_t bytes[sizeof(Words)];
    for (int i = 0; i < int{sizeof bytes}; ++i) bytes[i] = byte(i);
    return LoadBits<AmxModel, Words>(bytes, Plenty{});
  }
};

}  // namespace

constinit const Kernels kAmxModelKernels = kKernelsFor<AmxModel>;

}  // namespace jax_moe::cpu
