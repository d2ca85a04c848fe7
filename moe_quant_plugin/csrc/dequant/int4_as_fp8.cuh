// INT4 weights as the E4M3 operands of an 8-bit MMA, with the interface of dequant/format.cuh.
//
// E4M3 holds every integer from -16 to 16, so a code less its zero point is exact. Group scales multiply the
// accumulators. The activations have token scales.
#pragma once
#include "dequant/format.cuh"
#include "dequant/orders.cuh"

namespace mq {

template <class T, template <class> class ScaleOf, int kGroupColumns, bool kHasZeros>
struct Int4AsFp8 : Format<T, Int4, ScaleOf, kGroupColumns, kHasZeros> {
  using Base = Format<T, Int4, ScaleOf, kGroupColumns, kHasZeros>;
  using Operands = E4m3ByE4m3;
  using Order = LookupOrder;

  static constexpr int kMmaK = 32, kGroupSteps = Base::kGroupSteps / 2;
  static constexpr bool kIsFp8 = true, kHasTokenScales = true;
  static constexpr bool kScalesAccum = UnscaledFragment<Base>::kHasScales;
  static constexpr float kResultScale = kHasZeros ? 0x1p9f : 1.0f;  // see `subtract`
  static_assert(kGroupColumns >= kMmaK, "a scale covers whole MMA steps");

  struct Fragment : UnscaledFragment<Base> {
    MQ_DEVICE void dequant(int step, u32 (&quads)[4]) const {
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const int r = j % 2, half = j / 2;
        const u32 word = this->stored.words[2 * step + r];
        if constexpr (kHasZeros) {
          const u32 codes = permute_bytes(word & 0x0f0f0f0f, word >> 4 & 0x0f0f0f0f, half ? 0x7362 : 0x5140);
          quads[j] = subtract(codes, this->zero_bytes(step / kGroupSteps, r));
        } else {
          quads[j] = look_up(word >> 16 * half, this->stored.words[0]);
        }
      }
    }
  };

 private:
  // The low four codes of a word, less 8. prmt's table has eight bytes, so there is one for each sign. A selector of 8
  // or more gives copies of an entry's top bit, which is zero if that bit is clear: so each lookup yields zeros for the
  // other's codes. The negative entries are even, and are halved to clear that bit.
  static MQ_DEVICE u32 look_up(u32 codes, u32 anything) {
    const u32 minus_8_on = constant_in_register<0x65666768>(anything);
    const u32 zero_on = constant_in_register<0x44403800>(anything);
    const u32 negative_halves = permute_bytes_or_signs(minus_8_on, 0x5c606264, codes);  // -8 to -1
    const u32 others = permute_bytes_or_signs(zero_on, 0x4e4c4a48, codes ^ 0x8888);     // 0 to 7
    return multiply_add(negative_halves, 2, others);
  }

  // Four codes less their zero points, times 2^-9: an E4M3 byte from 0 to 16 is that many times 2^-9, so a sign and a
  // magnitude suffice. With 128 added first, no byte borrows from the next, and the top bit tells which is the larger.
  static MQ_DEVICE u32 subtract(u32 codes, u32 zeros) {
    const u32 negative = 0x80808080 + zeros - codes, positive = (0x80808080 - zeros + codes) ^ 0x80808080;
    const u32 is_negative = permute_bytes_or_signs(negative, 0, 0xba98);
    return (negative & is_negative) | (positive & ~is_negative);
  }
};

}  // namespace mq
