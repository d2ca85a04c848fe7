// E4M3 weights as the operands of an 8-bit MMA, with the interface of decode/format.cuh.
//
// Nothing is decoded: four of a lane's words are its share of a step, and the activations are put into
// the order that suits them. Those have a scale for each 128 columns if kPerBlock, and else one for each token.
#pragma once
#include "decode/format.cuh"

namespace mq {

// Where in a row of FP8 activations the value lies that meets this column of 8-bit codes.
struct Fp8Order {
  static MQ_DEVICE constexpr u32 position(u32 column) {
    return (column & ~15u) | (column & 7) << 1 | (column >> 3 & 1);
  }
};

template <class T, template <class> class CodesOf, template <class> class ScaleOf, int kGroupColumns, bool kPerBlock>
struct Fp8AsFp8 : Format<T, CodesOf, ScaleOf, kGroupColumns, false> {
  using Wide = Format<T, CodesOf, ScaleOf, kGroupColumns, false>;
  using Operands = E4m3ByE4m3;
  using Order = Fp8Order;

  static constexpr int kStepColumns = 32, kGroupSteps = Wide::kGroupSteps / 2;
  static constexpr bool kIsFp8 = true, kScalesTokens = kPerBlock, kScalesResults = !kPerBlock;
  static constexpr float kRestore = 1.0f;
  static_assert(kGroupColumns >= 32 && Wide::Scale::kScales != Scaled::kWeights);

  struct Fragment : Wide::Fragment {
    MQ_DEVICE void decode(int step, u32 (&quads)[4]) const {
#pragma unroll
      for (int j = 0; j < 4; ++j) quads[j] = this->words[4 * step + j];
    }
  };
};

}  // namespace mq
