// E4M3 weights as the operands of an 8-bit MMA, with the interface of dequant/format.cuh.
//
// Nothing is converted: four of a lane's words are its operand for a step, and the activations are permuted to match by
// Fp8Order as they are quantized. They have block scales if kPerBlock, and else token scales.
#pragma once
#include "dequant/format.cuh"

namespace mq {

// The position, in a row of FP8 activations, of the value that multiplies this column of the weights.
struct Fp8Order {
  static MQ_DEVICE constexpr u32 position(u32 column) {
    return (column & ~15u) | (column & 7) << 1 | (column >> 3 & 1);
  }
};

template <class T, template <class> class CodesOf, template <class> class ScaleOf, int kGroupColumns, bool kPerBlock>
struct Fp8AsFp8 : Format<T, CodesOf, ScaleOf, kGroupColumns, false> {
  using Base = Format<T, CodesOf, ScaleOf, kGroupColumns, false>;
  using Operands = E4m3ByE4m3;
  using Order = Fp8Order;

  static constexpr int kMmaK = 32, kGroupSteps = Base::kGroupSteps / 2;
  static constexpr bool kIsFp8 = true, kHasBlockScales = kPerBlock, kHasTokenScales = !kPerBlock;
  static constexpr float kResultScale = 1.0f;
  static_assert(kGroupColumns >= kMmaK, "a scale covers whole MMA steps");
  static_assert(Base::Scale::kTarget != ScaleTarget::kWeights, "a scaled weight must never be rounded to 8 bits");

  struct Fragment : Base::Fragment {
    MQ_DEVICE void dequant(int step, u32 (&quads)[4]) const {
#pragma unroll
      for (int j = 0; j < 4; ++j) quads[j] = this->words[4 * step + j];
    }
  };
};

}  // namespace mq
