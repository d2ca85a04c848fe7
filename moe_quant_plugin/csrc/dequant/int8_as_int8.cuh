// INT8 weights as the signed bytes of an integer MMA, with the interface of dequant/format.cuh.
//
// Codes are stored with 128 added, so flipping their top bits is the whole conversion. Group scales multiply the
// accumulators. The activations are in ByteOrder.
#pragma once
#include "dequant/format.cuh"

namespace mq {

template <class T, template <class> class ScaleOf, int kGroupColumns, bool kHasZeros>
struct Int8AsInt8 : Format<T, Int8, ScaleOf, kGroupColumns, false> {
  using Base = Format<T, Int8, ScaleOf, kGroupColumns, false>;
  using Operands = Int8ByInt8;

  static constexpr int kMmaK = 32, kGroupSteps = Base::kGroupSteps / 2;
  static constexpr bool kIsInt8 = true, kHasTokenScales = true;
  static constexpr bool kScalesAccum = UnscaledFragment<Base>::kHasScales;
  static constexpr float kResultScale = 1.0f;
  static_assert(kGroupColumns >= kMmaK, "a scale covers whole MMA steps");
  static_assert(!kHasZeros, "a code less any other zero point than 128 needs nine bits");

  struct Fragment : UnscaledFragment<Base> {
    MQ_DEVICE void dequant(int step, u32 (&quads)[4]) const {
#pragma unroll
      for (int j = 0; j < 4; ++j) quads[j] = this->stored.words[4 * step + j] ^ 0x80808080;
    }
  };
};

}  // namespace mq
