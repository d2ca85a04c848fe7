// A weight format: dequantizes codes, scales and zero points into the A operand of an MMA, in registers.
//
// This is the interface through which every main loop sees weights, so a new format changes none of them. A lane takes
// its share of a tile and a chunk (16 rows by 64 columns) through three forms:
//
//   Stored     the bytes, from SmemOffsets::read
//   Fragment   with the scales and zero points converted, once for all the chunk's steps
//   operand    four registers for one MMA, from Fragment::dequant(step)
//
// The other headers here with "as" or "by" in their names derive from Format, and replace its Fragment.
#pragma once
#include "dequant/floats.cuh"
#include "dequant/integers.cuh"
#include "dequant/scales.cuh"
#include "ptx/mma.cuh"

namespace mq {

// The element of a pair that belongs to the lane's row r, in both halves.
MQ_DEVICE u32 broadcast_row(u32 both, int r) { return r ? broadcast<1>(both) : broadcast<0>(both); }

template <class T, template <class> class CodesOf, template <class> class ScaleOf, int kGroupColumns, bool kHasZeros>
struct Format {
  static_assert(kGroupColumns == 16 || kGroupColumns == 32 || kGroupColumns == 64 || kGroupColumns == 128,
                "a group has whole MMA steps, and a record covers one chunk or two");
  static_assert(CodesOf<T>::kBits == 4 || CodesOf<T>::kBits == 8, "formats/marlin.py packs only these");

  using Activation = T;  // of the output and the bias too
  using Operands = T;
  using Codes = CodesOf<T>;
  using Scale = ScaleOf<T>;

  static constexpr int kMmaK = 16, kGroup = kGroupColumns;
  static constexpr bool kIsFp8 = false, kIsInt8 = false, kIsDirect = kSame<Codes, DirectE4m3<T>>;
  // The scales of 8-bit activations. The main loop applies block scales, which each token has for every 128 columns.
  // The epilogue applies token scales, of which each token has one.
  static constexpr bool kHasBlockScales = false, kHasTokenScales = false;
  static constexpr int kGroupSteps = kMin<kGroupColumns / 16, 4>;  // within a chunk
  static constexpr int kGroups = 4 / kGroupSteps;                  // of a chunk
  static constexpr int kChunksPerRecord = kMax<kGroupColumns / 64, 1>;
  static constexpr int kTileBytes = 128 * Codes::kBits;
  static constexpr int kScaleBytes = (kGroups * Scale::kGroupBytes + 15) / 16 * 16;
  static constexpr int kRecordBytes = kScaleBytes + (kHasZeros ? 16 * kGroups : 0);
  // Whether group scales multiply the accumulators. The main loop then promotes them after each group.
  static constexpr bool kScalesAccum = Scale::kTarget == ScaleTarget::kAccumulators;

  // Float codes come out too small by 2^Codes::kShift. In BF16 their products would underflow in FP32, so where no
  // scale multiplies the weights, the constant 2^kLift does.
  static constexpr int kLift = T::kIsBf16 && Scale::kTarget != ScaleTarget::kWeights ? Codes::kShift : 0;
  // The power of two that is still missing after that. The epilogue folds it into the row scales.
  static constexpr float kResultScale = kPowerOfTwo<Codes::kShift - Scale::kShift - kLift>;

  // A lane's share of 16 rows by 64 columns.
  struct Stored {
    u32 words[Codes::kBits];
    typename Scale::template Stored<kGroups> scales;
    BytePairs<kGroups> zeros;
  };

  // The byte offsets of a lane's parts of a tile and of its record. formats/marlin.py draws both orders.
  static MQ_DEVICE u32 direct_offset(u32 g, u32 vector) { return (g % 4 * 2 + g / 4) * 64 + (vector ^ g % 4) * 16; }
  static MQ_DEVICE u32 codes_offset(u32 lane) { return kIsDirect ? direct_offset(lane / 4, lane % 4) : 16 * lane; }
  static MQ_DEVICE u32 zeros_offset(u32 lane) { return kScaleBytes + lane / 4 * kGroups * 2; }
  static MQ_DEVICE u32 scales_offset(u32 lane) {
    return kSame<Scale, FloatBlockScale<T>> ? 0 : lane / 4 * kGroups * Scale::kGroupBytes / 8;
  }

  static MQ_DEVICE void read_record(const u8* scales, const u8* zeros, Stored& to) {
    if constexpr (kScaleBytes > 0) to.scales = *reinterpret_cast<const decltype(to.scales)*>(scales);
    if constexpr (kHasZeros) to.zeros = *reinterpret_cast<const BytePairs<kGroups>*>(zeros);
  }

  // Loads from global memory, where `codes` includes codes_offset. In the direct order the result is transposed: lane t
  // gets all of step t, so its word for step s is the one that lane s would otherwise have for step t.
  static MQ_DEVICE void load_codes(const u8* codes, Stored& to) {
#pragma unroll
    for (int half = 0; half < Codes::kBits / 4; ++half) {
      const auto loaded = load_streaming(codes + 512 * half);
#pragma unroll
      for (int i = 0; i < 4; ++i) to.words[kIsDirect ? 2 * i + half : 4 * half + i] = loaded.at[i];
    }
  }

  // A lane's byte offsets in a pipeline stage, computed once before the main loop.
  struct SmemOffsets {
    u32 codes, scales, zeros;

    MQ_DEVICE SmemOffsets(u32 tile, u32 record) {
      const u32 lane = thread_index() % 32;
      codes =
          keep_in_register(tile + (kIsDirect ? lane / 8 % 2 * 512 + direct_offset(lane % 8, lane / 16) : 16 * lane));
      scales = keep_in_register(record + scales_offset(lane));
      zeros = kHasZeros ? keep_in_register(record + zeros_offset(lane)) : 0;
    }

    // `tile` and `record` count from those that the constructor was given.
    MQ_DEVICE Stored read(const u8* stage, int tile, int record) const {
      Stored stored;
#pragma unroll
      for (int half = 0; half < Codes::kBits / 4; ++half) {
        Vector<u32, 4> loaded;
        if constexpr (kIsDirect) {
          ldmatrix_x4(loaded.at, stage + (codes ^ 32 * half) + tile * kTileBytes);
        } else {
          loaded = reinterpret_cast<const Vector<u32, 4>*>(stage + codes + tile * kTileBytes)[32 * half];
        }
#pragma unroll
        for (int i = 0; i < 4; ++i) stored.words[4 * half + i] = loaded.at[i];
      }
      read_record(stage + scales + record * kRecordBytes, stage + zeros + record * kRecordBytes, stored);
      return stored;
    }
  };

  // A lane's share, ready to be dequantized one MMA step at a time.
  struct Fragment {
    u32 words[Codes::kBits];
    typename Scale::Pair scales[kGroups];
    u32 zeros[kGroups];

    MQ_DEVICE void prepare(const Stored& stored) {
#pragma unroll
      for (int i = 0; i < Codes::kBits; ++i) words[i] = stored.words[i];
#pragma unroll
      for (int i = 0; i < kGroups; ++i) {
        scales[i] = Scale::prepare(stored.scales, i);
        if constexpr (kHasZeros) zeros[i] = Codes::prepare_zeros(stored.zeros.pair(i));
      }
    }

    MQ_DEVICE void dequant(int step, u32 (&pairs)[4]) const {
      constexpr int kWordSteps = 8 / Codes::kBits;
      const int group = step / kGroupSteps;
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const int r = j % 2;
        pairs[j] = Codes::template pair<kHasZeros>(words[step / kWordSteps * 2 + r], step % kWordSteps * 2 + j / 2,
                                                   kHasZeros ? broadcast_row(zeros[group], r) : 0);
        if constexpr (Scale::kTarget == ScaleTarget::kWeights) {
          pairs[j] = multiply_pairs<T>(pairs[j], broadcast_row(scales[group], r));
        } else if constexpr (kLift > 0) {
          pairs[j] = multiply_pairs<T>(pairs[j], kPowerPair<T, kLift>);
        }
      }
    }
  };
};

// What the Fragments for 8-bit MMAs derive from. A scaled weight must never be rounded to 8 bits, so group scales of
// every kind become FP32 here, and multiply the accumulators.
template <class Format>
struct UnscaledFragment {
  using T = typename Format::Activation;
  using Scale = typename Format::Scale;
  static_assert(Scale::kShift == 0 || kSame<Scale, ExponentScale<T>>, "the shift is undone in the exponent field");
  static constexpr bool kHasScales = Scale::kTarget != ScaleTarget::kNothing;

  typename Format::Fragment stored;
  Vector<float, 2> scales[Format::kGroups];

  MQ_DEVICE void prepare(const typename Format::Stored& read) {
    stored.prepare(read);
#pragma unroll
    for (int i = 0; i < Format::kGroups; ++i) {
      if constexpr (Format::kScalesAccum) {
        scales[i] = stored.scales[i];
      } else if constexpr (kHasScales) {
        scales[i] = {{unshifted(stored.scales[i]), unshifted(stored.scales[i] >> 16)}};
      }
    }
  }

  // The zero point of the lane's row r, in all four bytes.
  MQ_DEVICE u32 zero_bytes(int group, int r) const { return permute_bytes(stored.zeros[group], 0, r ? 0x2222 : 0); }

 private:
  static MQ_DEVICE float unshifted(u16 scale) {
    const float value = to_float<T>(scale);
    return Scale::kShift ? float_from_bits(bits_of(value) - (Scale::kShift << 23)) : value;
  }
};

}  // namespace mq
