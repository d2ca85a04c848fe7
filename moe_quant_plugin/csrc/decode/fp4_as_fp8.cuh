// FP4 weights as the E5M2 operands of an 8-bit MMA, with the interface of decode/format.cuh.
//
// A byte permutation looks four magnitudes up in a table of eight. E5M2 holds every FP4 value times any of 27 powers
// of two, so a group's E8M0 scale goes into its table without rounding. FP32 scales multiply the sums.
//
// The bytes are those of the Marlin layout, in which a lane's columns are not the ones that an 8-bit MMA gives it.
// Either operand may make up for that: see Fp4Order. Signs are cheapest in the signs order of
// formats/marlin.py, which is what kSignsPlaced means.
#pragma once
#include "decode/format.cuh"

namespace mq {

// Where in a row of FP8 activations the value lies that meets this column of the Marlin layout.
struct Fp4Order {
  static MQ_DEVICE constexpr u32 position(u32 column) {
    return (column & ~31u) | (column & 1) << 4 | (column & 6) << 1 | (column >> 3 & 3);
  }
};

template <class T, template <class> class ScaleOf, int kGroupColumns, bool kSignsPlaced>
struct Fp4AsFp8 : Format<T, E2m1, ScaleOf, kGroupColumns, false> {
  using Wide = Format<T, E2m1, ScaleOf, kGroupColumns, false>;
  using Operands = E5m2ByE4m3;
  using Order = Fp4Order;

  static constexpr int kStepColumns = 32, kGroupSteps = Wide::kGroupSteps / 2;
  static constexpr bool kIsFp8 = true, kScalesTokens = true;
  static constexpr int kLift = Wide::kScalesSums ? 0 : 13;  // puts 6 times a row's largest scale at the top of E5M2
  static constexpr float kRestore = 1.0f / (1 << kLift);
  static_assert(Wide::kScalesSums || (kSame<ScaleOf<T>, ExponentScale<T>> && kGroupColumns == 32));

  struct Fragment {
    u32 words[4], exponents;
    Vector<float, 2> scales[Wide::kGroups];

    MQ_DEVICE void prepare(const typename Wide::Stored& stored) {
#pragma unroll
      for (int i = 0; i < 4; ++i) words[i] = stored.words[i];
      if constexpr (Wide::kScalesSums) {
#pragma unroll
        for (int i = 0; i < Wide::kGroups; ++i) scales[i] = stored.scales.at[i];
      } else {
        exponents = stored.scales.words.at[0];
      }
    }

    MQ_DEVICE void decode(int step, u32 (&quads)[4]) const {
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        u32 low = 0x3e3c3800, high = 0x46444240;  // 0, 0.5, 1, 1.5 and 2, 3, 4, 6
        if constexpr (!Wide::kScalesSums) {
          // A block of zeros may lie too far down for this. It spoils only entries that it does not use.
          constexpr u32 kOne = 2 * T::kBias - kLift;  // the stored exponent that leaves the table as it is
          const u32 exponent = permute_bytes(exponents, 0, 0x4440 + 2 * step + r);
          low = multiply_add(exponent, 0x04040400, low - kOne * 0x04040400);
          high = multiply_add(exponent, 0x04040404, high - kOne * 0x04040404);
        }
        const u32 word = words[2 * step + r], sizes = word & 0x77777777;
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const u32 signs =
              kSignsPlaced ? word << 4 * half : permute_or_spread(word << 4, word, half ? 0xfbea : 0xd9c8);
          quads[2 * half + r] = and_xor(signs, 0x80808080, permute_or_spread(low, high, sizes >> 16 * half));
        }
      }
    }
  };
};

}  // namespace mq
