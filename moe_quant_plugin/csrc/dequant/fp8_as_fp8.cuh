// E4M3 weights as the operands of an 8-bit MMA, with the interface of dequant/format.cuh.
//
// Nothing is converted: four of a lane's words are its operand for a step. The activations have block scales if
// kPerBlock, and else token scales.
#pragma once
#include "dequant/format.cuh"
#include "dequant/orders.cuh"

namespace mq {

template <class T, template <class> class CodesOf, template <class> class ScaleOf, int kGroupColumns, bool kPerBlock>
struct Fp8AsFp8 : Format<T, CodesOf, ScaleOf, kGroupColumns, false> {
  using Base = Format<T, CodesOf, ScaleOf, kGroupColumns, false>;
  using Operands = E4m3ByE4m3;
  using Order = ByteOrder;

  static constexpr int kMmaK = 32, kGroupSteps = Base::kGroupSteps / 2;
  static constexpr bool kIsFp8 = true, kHasBlockScales = kPerBlock, kHasTokenScales = !kPerBlock;
  static constexpr bool kScalesAccum = UnscaledFragment<Base>::kHasScales;
  static constexpr float kResultScale = 1.0f;
  static_assert(kGroupColumns >= kMmaK, "a scale covers whole MMA steps");

  struct Fragment : UnscaledFragment<Base> {
    MQ_DEVICE void dequant(int step, u32 (&quads)[4]) const {
#pragma unroll
      for (int j = 0; j < 4; ++j) quads[j] = this->stored.words[4 * step + j];
    }
  };
};

}  // namespace mq
