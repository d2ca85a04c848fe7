// MXFP4 weights as the E5M2 operands of an 8-bit MMA, with the interface of dequant/format.cuh.
//
// One prmt looks up four magnitudes in a table of eight bytes. E5M2 holds every FP4 value times any of 27 powers of
// two, so a group's E8M0 scale folds into the table exactly. FP32 scales multiply the accumulators instead.
//
// The grouped GEMMs' activations arrive in plain order, so there formats/fp8_fp4.py permutes the weights instead.
//
// kSignsPlaced says that the codes are in the signs order of formats/marlin.py, which saves a prmt for each register.
#pragma once
#include "dequant/format.cuh"
#include "dequant/orders.cuh"

namespace mq {

template <class T, template <class> class ScaleOf, int kGroupColumns, bool kSignsPlaced, bool kPerBlock>
struct Fp4AsFp8 : Format<T, E2m1, ScaleOf, kGroupColumns, false> {
  using Base = Format<T, E2m1, ScaleOf, kGroupColumns, false>;
  using Operands = E5m2ByE4m3;
  using Order = LookupOrder;

  static constexpr int kMmaK = 32, kGroupSteps = Base::kGroupSteps / 2;
  static constexpr bool kIsFp8 = true, kHasBlockScales = kPerBlock, kHasTokenScales = !kPerBlock;
  static constexpr int kLift = Base::kScalesAccum ? 0 : 13;  // 6 * 2^13 is just below E5M2's largest value
  static constexpr float kResultScale = 1.0f / (1 << kLift);
  static_assert(kGroupColumns >= kMmaK, "a scale covers whole MMA steps");
  static_assert(Base::kScalesAccum || (kSame<ScaleOf<T>, ExponentScale<T>> && kGroupColumns == 32),
                "only one power of two for each step can fold into the table");

  struct Fragment {
    u32 words[4], exponents;
    Vector<float, 2> scales[Base::kGroups];

    MQ_DEVICE void prepare(const typename Base::Stored& stored) {
#pragma unroll
      for (int i = 0; i < 4; ++i) words[i] = stored.words[i];
      if constexpr (Base::kScalesAccum) {
#pragma unroll
        for (int i = 0; i < Base::kGroups; ++i) scales[i] = stored.scales.at[i];
      } else {
        exponents = stored.scales.words.at[0];
      }
    }

    MQ_DEVICE void dequant(int step, u32 (&quads)[4]) const {
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        u32 low = 0x3e3c3800, high = 0x46444240;  // 0, 0.5, 1, 1.5 and 2, 3, 4, 6
        if constexpr (!Base::kScalesAccum) {
          // Adds the exponent to every entry but the zero. An all-zero block may have an exponent that is out of range,
          // but that spoils only entries which the block never looks up.
          constexpr u32 kOne = 2 * T::kBias - kLift;  // the stored exponent that leaves the table as it is
          const u32 exponent = permute_bytes(exponents, 0, 0x4440 + 2 * step + r);
          low = multiply_add(exponent, 0x04040400, low - kOne * 0x04040400);
          high = multiply_add(exponent, 0x04040404, high - kOne * 0x04040404);
        }
        if constexpr (Base::kScalesAccum) low = constant_in_register<0x3e3c3800>(words[0]);
        const u32 word = words[2 * step + r], magnitudes = word & 0x77777777;
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const u32 signs =
              kSignsPlaced ? word << 4 * half : permute_bytes_or_signs(word << 4, word, half ? 0xfbea : 0xd9c8);
          quads[2 * half + r] = and_xor(signs, 0x80808080, permute_bytes_or_signs(low, high, magnitudes >> 16 * half));
        }
      }
    }
  };
};

}  // namespace mq
