// INT4 weights as the signed bytes of an integer MMA, with the interface of dequant/format.cuh.
//
// Zero points are subtracted exactly, and group scales multiply the accumulators, so neither is rounded and a scale may
// be negative. The weights keep the Marlin layout. The activations are permuted to match as they are quantized.
#pragma once
#include "dequant/format.cuh"

namespace mq {

// The position, in a row of INT8 activations, of the value that multiplies this column of the weights.
struct Int4Order {
  static MQ_DEVICE constexpr u32 position(u32 column) {
    return (column & ~31u) | (column & 8) << 1 | (column & 7) << 1 | (column >> 4 & 1);
  }
};

template <class T, template <class> class ScaleOf, int kGroupColumns, bool kHasZeros>
struct Int4AsInt8 : Format<T, Int4, ScaleOf, kGroupColumns, kHasZeros> {
  using Base = Format<T, Int4, ScaleOf, kGroupColumns, kHasZeros>;
  using Operands = Int8ByInt8;

  static constexpr int kMmaK = 32, kGroupSteps = Base::kGroupSteps / 2;
  static constexpr bool kIsInt8 = true, kHasTokenScales = true;
  static constexpr bool kScalesAccum = Base::Scale::kTarget != ScaleTarget::kNothing;
  static constexpr float kResultScale = kHasZeros ? 1.0f : 1.0f / 16;  // symmetric codes use the high nibble
  static_assert(kGroupColumns >= kMmaK, "a scale covers whole MMA steps");

  struct Fragment {
    typename Base::Fragment stored;
    Vector<float, 2> scales[Base::kGroups];

    MQ_DEVICE void prepare(const typename Base::Stored& read) {
      stored.prepare(read);
#pragma unroll
      for (int i = 0; i < Base::kGroups; ++i) {
        if constexpr (Base::kScalesAccum) {
          scales[i] = stored.scales[i];
        } else if constexpr (kScalesAccum) {
          scales[i] = {{to_float<T>(stored.scales[i]), to_float<T>(stored.scales[i] >> 16)}};
        }
      }
    }

    MQ_DEVICE void dequant(int step, u32 (&quads)[4]) const {
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const int r = j % 2, half = j / 2;
        const u32 word = stored.words[2 * step + r];
        if constexpr (kHasZeros) {
          // Subtracts in all four bytes at once. With 128 added first, no byte borrows from the next.
          const u32 zero = permute_bytes(stored.zeros[step / kGroupSteps], 0, r ? 0x2222 : 0);
          quads[j] = ((word >> 4 * half & 0x0f0f0f0f) + (0x80808080 - zero)) ^ 0x80808080;
        } else {
          quads[j] = and_xor(half ? word : word << 4, 0xf0f0f0f0, 0x80808080);
        }
      }
    }
  };
};

}  // namespace mq
