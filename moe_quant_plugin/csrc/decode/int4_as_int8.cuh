// INT4 weights as the signed bytes of an integer MMA, with the interface of decode/format.cuh.
//
// Zero points are subtracted exactly, and group scales multiply the sums, so neither is rounded and either sign works.
// The bytes are those of the Marlin layout. The activations are put into the order that suits it: see Int4Order.
#pragma once
#include "decode/format.cuh"

namespace mq {

// Where in a row of INT8 activations the value lies that meets this column of the Marlin layout.
struct Int4Order {
  static MQ_DEVICE constexpr u32 position(u32 column) {
    return (column & ~31u) | (column & 8) << 1 | (column & 7) << 1 | (column >> 4 & 1);
  }
};

template <class T, template <class> class ScaleOf, int kGroupColumns, bool kHasZeros>
struct Int4AsInt8 : Format<T, Int4, ScaleOf, kGroupColumns, kHasZeros> {
  using Wide = Format<T, Int4, ScaleOf, kGroupColumns, kHasZeros>;
  using Operands = Int8ByInt8;

  static constexpr int kStepColumns = 32, kGroupSteps = Wide::kGroupSteps / 2;
  static constexpr bool kIsInt8 = true, kScalesResults = true;
  static constexpr bool kScalesSums = Wide::Scale::kScales != Scaled::kNothing;
  static constexpr float kRestore = kHasZeros ? 1.0f : 1.0f / 16;  // a symmetric code stays in the top of its byte
  static_assert(kGroupColumns >= 32);

  struct Fragment {
    typename Wide::Fragment stored;
    Vector<float, 2> scales[Wide::kGroups];

    MQ_DEVICE void prepare(const typename Wide::Stored& read) {
      stored.prepare(read);
#pragma unroll
      for (int i = 0; i < Wide::kGroups; ++i) {
        if constexpr (Wide::kScalesSums) {
          scales[i] = stored.scales[i];
        } else if constexpr (kScalesSums) {
          scales[i] = {{widen<T>(stored.scales[i]), widen<T>(stored.scales[i] >> 16)}};
        }
      }
    }

    MQ_DEVICE void decode(int step, u32 (&quads)[4]) const {
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const int r = j % 2, half = j / 2;
        const u32 word = stored.words[2 * step + r];
        if constexpr (kHasZeros) {
          // With 128 added, no byte borrows from the next.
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
