// Decoders of [n, k] weights that leave each column a row of a tile. One is
// opened on a panel's columns, and then decodes one cache line of one column at
// a time, into kSteps vectors of bfloat16 pairs or of signed bytes:
//
//   Open    prepares the scales for a range of k, and gives for each column the
//           factor that its finished sums still need, if kScalesSums
//   Decode  takes the line that starts `k` into that range, with `left` weights
//           left in the column. Padding is finite if the column is.
//
// The order of k in those vectors is the decoder's own, and rows are packed to
// match: by Arrange for pairs, and as byte_rows.h says for bytes.

#ifndef JAX_MOE_CPU_KERNEL_COLUMN_DECODERS_H_
#define JAX_MOE_CPU_KERNEL_COLUMN_DECODERS_H_

#include <cstdint>
#include <type_traits>

#include "common/encoding.h"
#include "cpu/gemm.h"
#include "cpu/kernel/blocking.h"
#include "cpu/kernel/byte_rows.h"
#include "cpu/kernel/codes.h"
#include "cpu/kernel/formats.h"
#include "cpu/kernel/vector.h"

namespace jax_moe::cpu {

// Lines of `kBits`-bit weights that become words of `FormatType`.
template <typename FormatType, int kBits>
struct ColumnDecoder {
  using Format = FormatType;
  using Isa = typename Format::Isa;
  using Words = typename Isa::Words;
  static constexpr int kSpan = 8 * kLineBytes / kBits;
  static constexpr int kSteps = kSpan / kStepDepth<Format>;
  static constexpr bool kScalesSums = true;
  static_assert(sizeof(Words) == kLineBytes);

  // For one scale a column. `place` is relative to the product.
  static void Open(const Gemm& gemm, const Block& place, float* factors) {
    const Encoding& encoding = gemm.weights.encodings[place.matrix];
    WidenScales<Isa>(encoding, encoding.ScaleRow(place.column), place.columns,
                     factors);
  }

  static JAX_MOE_INLINE Words Arrange(Words pairs) { return pairs; }

  template <typename Left>
  static JAX_MOE_INLINE Words LoadLine(const uint8_t* line, Left left) {
    if constexpr (std::is_same_v<Left, Plenty>) {
      return LoadBytes<Isa, Words>(line, left);
    } else {
      return LoadBytes<Isa, Words>(line, CeilDiv(left * kBits, 8));
    }
  }
};

// Weights that the multiplier takes as they are.
template <typename Format>
struct CopiedColumns : ColumnDecoder<Format, 32 / Format::kDepth> {
  using Words = typename Format::Words;
  static constexpr bool kScalesSums = Format::kDepth == 4;

  template <typename Left>
  JAX_MOE_INLINE void Decode(const uint8_t* line, int /*column*/, int /*k*/,
                             Left left, Words (&steps)[1]) const {
    steps[0] = this->LoadLine(line, left);
  }
};

// Every int8 is exact in bfloat16.
template <typename Isa>
struct Int8ToPairs : ColumnDecoder<Pairs<Isa>, 8> {
  using Words = typename Isa::Words;

  template <typename Left>
  JAX_MOE_INLINE void Decode(const uint8_t* line, int /*column*/, int /*k*/,
                             Left left, Words (&steps)[2]) const {
    const auto widen = [&](int part) JAX_MOE_INLINE_LAMBDA {
      const int at = part * Isa::kLanes;
      return __builtin_convertvector(
          Isa::ExtendSignedBytes(
              LoadBytes<Isa, typename Isa::Bytes>(line + at, left - at)),
          typename Isa::Floats);
    };
    for (int step = 0; step < 2; ++step) {
      steps[step] = Words(widen(2 * step)) >> 16 | Words(widen(2 * step + 1));
    }
  }

  static JAX_MOE_INLINE Words Arrange(Words pairs) {
    return Words(Isa::LookUp(
        typename Isa::Shorts(pairs),
        ShortsOf<Isa>([](int i) { return i / 2 + i % 2 * Isa::kLanes; })));
  }
};

// Looks up both bytes of each weight in tables that hold its block's scale. A
// scale of one column goes on its sums instead.
template <typename Isa>
class E4M3ToPairs : public ColumnDecoder<Pairs<Isa>, 8> {
 public:
  using Words = typename Isa::Words;

  void Open(const Gemm& gemm, const Block& place, float* factors) {
    encoding_ = &gemm.weights.encodings[place.matrix];
    const bool by_column = encoding_->out_shift == 0;
    const int first = place.k >> encoding_->in_shift;
    const int blocks = ((place.depth - 1) >> encoding_->in_shift) + 1;
    if (by_column) {
      ColumnDecoder<Pairs<Isa>, 8>::Open(gemm, place, factors);
      scales_[0][0] = scales_[1][0] = 1;
    } else {
      for (int i = 0; i < kPanelColumns; ++i) factors[i] = 1;
      for (int side = 0; side < 2; ++side) {
        const int column = place.column + side * (place.columns - 1);
        WidenScales<Isa>(*encoding_, encoding_->ScaleRow(column) + first,
                         blocks, scales_[side]);
      }
    }
    const int64_t row = encoding_->first_row + place.column;
    border_ = by_column ? 0 : kBlock - row % kBlock;
  }

  template <typename Left>
  JAX_MOE_INLINE void Decode(const uint8_t* line, int column, int k, Left left,
                             Words (&steps)[2]) {
    if (column == 0 || column == border_) {
      FillTables(scales_[column != 0][k >> encoding_->in_shift]);
    }
    // Interleaving works within 16 bytes, so the codes are spread out first.
    constexpr Words kSpread = {0, 1, 8,  9,  2, 3, 10, 11,
                               4, 5, 12, 13, 6, 7, 14, 15};
    const Words codes = Words(Isa::Permute(
        typename Isa::Floats(this->LoadLine(line, left)), kSpread));
    Isa::InterleaveBytes(Isa::LookUp128(low_, codes),
                         Isa::LookUp128(high_, codes) ^ (codes & 0x80808080),
                         steps);
  }

 private:
  using Shorts = typename Isa::Shorts;
  static constexpr int kBlock = 128;

  struct alignas(64) Magnitudes {
    float values[128];
  };

  // The bytes of a word come from four vectors.
  static constexpr Magnitudes kMagnitudes = [] {
    Magnitudes all = {};
    for (int code = 0; code < 128; ++code) {
      const int exponent = code / 8, fraction = code % 8;
      all.values[code / 64 * 64 + code % 4 * 16 + code % 64 / 4] =
          code == 127 ? __builtin_nanf("")
          : exponent  ? (8 + fraction) * 0x1p-10f * (1 << exponent)
                      : fraction * 0x1p-9f;
    }
    return all;
  }();

  JAX_MOE_INLINE void FillTables(float scale) {
    JAX_MOE_UNROLL
    for (int half = 0; half < 2; ++half) {
      const auto scaled = [&](int byte) JAX_MOE_INLINE_LAMBDA {
        return Load<Isa>(kMagnitudes.values + 64 * half + 16 * byte) * scale;
      };
      const Shorts even = Shorts(Isa::RoundToPairs(scaled(0), scaled(2)));
      const Shorts odd = Shorts(Isa::RoundToPairs(scaled(1), scaled(3)));
      low_[half] = Words((even & 0xff) | odd << 8);
      high_[half] = Words(even >> 8 | (odd & 0xff00));
    }
  }

  const Encoding* encoding_;
  int border_;  // The first column of the second block.
  float scales_[2][kMaxBlockDepth / kBlock + Isa::kLanes];
  Words low_[2], high_[2];
};

// A scale for each 32 weights of each column, in a range of k.
template <typename Isa, typename Scale>
class NibbleScales {
 protected:
  // Stores convert(column, scales) for each vector of scales.
  template <typename T, typename Convert>
  JAX_MOE_INLINE void Fill(const Encoding& encoding, const Block& place,
                           Convert convert) {
    const int shift = encoding.in_shift - 5, columns = place.columns;
    const int blocks = ((place.depth - 1) >> encoding.in_shift) + 1;
    const T* const first = static_cast<const T*>(encoding.scales) +
                           encoding.ScaleRow(place.column) +
                           (place.k >> encoding.in_shift);
    const int64_t stride = encoding.row_stride;
    typename Isa::Words sources;
    for (int lane = 0; lane < Isa::kLanes; ++lane) {
      sources[lane] = lane >> shift;
    }
    for (int at = 0; 32 * at < place.depth; at += Isa::kLanes) {
      const T* from = first + (at >> shift);
      const int left = blocks - (at >> shift);
      for (int i = 0; i < columns; ++i, from += stride) {
        *reinterpret_cast<Scales*>(&scales_[i][at]) =
            convert(i, Isa::Permute(LoadScales<Isa>(from, left), sources));
      }
    }
  }

  JAX_MOE_INLINE const Scale* At(int64_t column, int k) const {
    return scales_[column] + (k >> 5);
  }

 private:
  using Scales = typename Vector<Scale, Isa::kLanes>::Type;

  // The padding spreads the columns over the cache's sets.
  alignas(64) Scale scales_[kPanelColumns][kMaxBlockDepth / 32 + Isa::kLanes];
};

// Looks up each weight among the high halves of its block's 16 float32 values.
template <typename Isa, Code kCode>
class NibblesToPairs : public ColumnDecoder<Pairs<Isa>, 4>,
                       NibbleScales<Isa, float> {
 public:
  using Words = typename Isa::Words;
  static constexpr bool kScalesSums = false;

  void Open(const Gemm& gemm, const Block& place, float* /*factors*/) {
    const Encoding& encoding = gemm.weights.encodings[place.matrix];
    WithScaleType(encoding.scale_type, [&]<typename T>(T) {
      this->template Fill<T>(encoding, place,
                             [](int, Floats scales) { return scales; });
    });
  }

  template <typename Left>
  JAX_MOE_INLINE void Decode(const uint8_t* line, int column, int k, Left left,
                             Words (&steps)[4]) const {
    constexpr bool kWhole = std::is_same_v<Left, Plenty>;
    const Words padded = kWhole ? Words{} : this->LoadLine(line, left);
    if (!kWhole) line = reinterpret_cast<const uint8_t*>(&padded);
    const Floats values = NibbleCodes<Isa, kCode>::Values() * kRounder;
    // An index is a nibble and the bit below it, which is then set.
    const Shorts offsets =
        ShortsOf<Isa>([](int i) { return (NibbleOf(i) * 4 - 1) & 63; });
    const float* const scales = this->At(column, k);
    JAX_MOE_UNROLL
    for (int step = 0; step < 4; ++step) {
      const Words codes =
          Isa::PickBits(Isa::Repeat16(line + 16 * step), Words(offsets));
      Shorts weights =
          Isa::LookUp(Shorts(values * scales[step]), Shorts(codes | 0x10001));
      if constexpr (!kWhole) {
        const uint16_t used = Max(left - 32 * step, 0);
        weights = Order() < used ? weights : Shorts{};
      }
      steps[step] = Words(weights);
    }
  }

  static JAX_MOE_INLINE Words Arrange(Words pairs) {
    return Words(Isa::LookUp(Shorts(pairs), Order()));
  }

 private:
  using Floats = typename Isa::Floats;
  using Shorts = typename Isa::Shorts;

  // Adds 0.36 to 0.72 of bfloat16's last place before the rest is cut off. That
  // rounds with no bias, and keeps exact values, for no instruction.
  static constexpr float kRounder = 1 + 0x1.71p-9f;

  // Each 8 bytes of a step take their weights from one half of its 16 bytes of
  // codes.
  static constexpr int NibbleOf(int i) {
    return i / 4 % 2 * 16 + i / 8 * 4 + i % 4;
  }

  static JAX_MOE_INLINE Shorts Order() {
    return ShortsOf<Isa>([](int i) { return NibbleOf(i); });
  }
};

// Integer sums cannot take a scale for each block. So the weights are rounded
// to bytes with one scale a column, through a table for each 32 of them.
template <typename Isa, Code kCode>
class NibblesToBytes : public ColumnDecoder<Quads<Isa>, 4>,
                       NibbleScales<Isa, int32_t> {
 public:
  using Words = typename Isa::Words;

  void Open(const Gemm& gemm, const Block& place, float* factors) {
    const Encoding& encoding = gemm.weights.encodings[place.matrix];
    WithScaleType(encoding.scale_type, [&]<typename T>(T) {
      float inverses[kPanelColumns];
      for (int i = 0; i < place.columns; i += Isa::kLanes) {
        const Floats peaks = AsPeak(LargestScales<T>(
            encoding, place.column + i, Min(Isa::kLanes, place.columns - i)));
        Store<Isa>(factors + i, peaks * (1 / kStretch));
        Store<Isa>(inverses + i, kStretch * kRatioUnit / peaks);
      }
      this->template Fill<T>(encoding, place, [&](int i, Floats scales) {
        return Isa::Round(scales * inverses[i]);
      });
    });
  }

  template <typename Left>
  JAX_MOE_INLINE void Decode(const uint8_t* line, int column, int k, Left left,
                             Words (&steps)[2]) const {
    const Shorts ratios =
        Isa::LookUp(Shorts(Isa::Repeat16(this->At(column, k))),
                    ShortsOf<Isa>([](int i) { return i / 8 * 2; }));
    const Words table =
        Isa::ScaleToBytes(ratios, ScaledValues<0>(), ScaledValues<8>());
    const Words codes = Isa::InRegister(this->LoadLine(line, left));
    steps[0] = Isa::LookUpBytes(table, codes & 0x0f0f0f0f);
    steps[1] = Isa::LookUpBytes(table, codes >> 4 & 0x0f0f0f0f);
  }

 private:
  using Floats = typename Isa::Floats;
  using Shorts = typename Isa::Shorts;

  // The bytes of the block with the largest scale are its values times this.
  // A power of two keeps e2m1 exact in blocks up to eight times smaller.
  static constexpr float kStretch = kCode == Code::kInt4 ? kMaxByte / 8 : 16;
  static constexpr int kRatioUnit = 256;

  template <int kFirst>
  static JAX_MOE_INLINE Shorts ScaledValues() {
    return ShortsOf<Isa>([](int i) {
      return int(NibbleValue(kCode, kFirst + i % 8) * (1 << 15) / kRatioUnit);
    });
  }

  template <typename T>
  static JAX_MOE_INLINE Floats LargestScales(const Encoding& encoding,
                                             int column, int columns) {
    const T* const first =
        static_cast<const T*>(encoding.scales) + encoding.ScaleRow(column);
    const int blocks = encoding.row_stride;
    Words peaks[Isa::kLanes] = {};
    ForEachStep<Isa::kLanes>(
        blocks, [&](int at, auto left) JAX_MOE_INLINE_LAMBDA {
          const T* from = first + at;
          JAX_MOE_UNROLL
          for (int i = 0; i < Isa::kLanes; ++i) {
            peaks[i] = Max(peaks[i], Words(LoadScales<Isa>(from, left)) << 1);
            if (i + 1 < columns) from += blocks;
          }
        });
    JAX_MOE_UNROLL
    for (int count = Isa::kLanes / 2; count > 0; count /= 2) {
      JAX_MOE_UNROLL
      for (int i = 0; i < count; ++i) {
        peaks[i] = Max(EverySecond<Isa, 0>(peaks[2 * i], peaks[2 * i + 1]),
                       EverySecond<Isa, 1>(peaks[2 * i], peaks[2 * i + 1]));
      }
    }
    return Floats(peaks[0] >> 1);
  }
};

}  // namespace jax_moe::cpu

#endif  // JAX_MOE_CPU_KERNEL_COLUMN_DECODERS_H_
