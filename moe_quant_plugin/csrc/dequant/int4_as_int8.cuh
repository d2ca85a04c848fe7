// INT4 weights as the signed bytes of an integer MMA, with the interface of dequant/format.cuh.
//
// Zero points are subtracted exactly, and group scales multiply the accumulators, so neither is rounded and a scale may
// be negative. The activations are in MaskOrder.
#pragma once
#include "dequant/format.cuh"

namespace mq {

template <class T, template <class> class ScaleOf, int kGroupColumns, bool kHasZeros>
struct Int4AsInt8 : Format<T, Int4, ScaleOf, kGroupColumns, kHasZeros> {
  using Base = Format<T, Int4, ScaleOf, kGroupColumns, kHasZeros>;
  using Operands = Int8ByInt8;

  static constexpr int kMmaK = 32, kGroupSteps = Base::kGroupSteps / 2;
  static constexpr bool kIsInt8 = true, kHasTokenScales = true;
  static constexpr bool kScalesAccum = UnscaledFragment<Base>::kHasScales;
  static constexpr float kResultScale = kHasZeros ? 1.0f : 1.0f / 16;  // symmetric codes use the high nibble
  static_assert(kGroupColumns >= kMmaK, "a scale covers whole MMA steps");

  struct Fragment : UnscaledFragment<Base> {
    MQ_DEVICE void dequant(int step, u32 (&quads)[4]) const {
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const int r = j % 2, half = j / 2;
        const u32 word = this->stored.words[2 * step + r];
        if constexpr (kHasZeros) {
          // Subtracts in all four bytes at once. With 128 added first, no byte borrows from the next.
          const u32 zero = this->zero_bytes(step / kGroupSteps, r);
          quads[j] = ((word >> 4 * half & 0x0f0f0f0f) + (0x80808080 - zero)) ^ 0x80808080;
        } else {
          quads[j] = and_xor(half ? word : word << 4, 0xf0f0f0f0, 0x80808080);
        }
      }
    }
  };
};

}  // namespace mq
