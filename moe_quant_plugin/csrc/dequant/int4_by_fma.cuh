// INT4 weights as BF16 operands in fewer instructions, with the interface and the results of dequant/format.cuh.
//
// An integer q in the low byte of a BF16 value is the number q * 2^-133, so one mask turns either nibble into a float.
// The scale is multiplied by 2^120 to make up for most of that, which is exact only for magnitudes from 2^-100 to 2^7,
// or zero: hence BoundedScale. Without zero points, one FMA then computes q * scale - 8 * scale, and rounds once.
#pragma once
#include "dequant/format.cuh"

namespace mq {

template <int kGroupColumns, bool kHasZeros>
struct Int4ByFma : Format<BF16, Int4, HalfScale, kGroupColumns, kHasZeros> {
  using Base = Format<BF16, Int4, HalfScale, kGroupColumns, kHasZeros>;
  static constexpr float kResultScale = 0x1p13f;

  struct Fragment {
    u32 words[4];
    // For each group: the scales and zero points, adjusted for the low and the high nibble; and -8 times the scales.
    u32 factors[Base::kGroups][2], zeros[Base::kGroups][2], offsets[Base::kGroups];

    MQ_DEVICE void prepare(const typename Base::Stored& stored) {
#pragma unroll
      for (int i = 0; i < 4; ++i) words[i] = stored.words[i];
#pragma unroll
      for (int i = 0; i < Base::kGroups; ++i) {
        factors[i][0] = multiply_pairs<BF16>(stored.scales.at[i], kPowerPair<BF16, 120>);
        factors[i][1] = multiply_pairs<BF16>(stored.scales.at[i], kPowerPair<BF16, 116>);
        if constexpr (kHasZeros) {
          zeros[i][0] = stored.zeros.pair(i);
          zeros[i][1] = zeros[i][0] << 4;
        } else {
          offsets[i] = multiply_pairs<BF16>(stored.scales.at[i], kPowerPair<BF16, -10> | kTwice<0x8000>);
        }
      }
    }

    MQ_DEVICE void dequant(int step, u32 (&pairs)[4]) const {
      const int group = step / Base::kGroupSteps;
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const int r = j % 2, nibble = j / 2;
        const u32 codes = words[step / 2 * 2 + r] >> 8 * (step % 2) & kTwice<0xf> << 4 * nibble;
        const u32 factor = broadcast_row(factors[group][nibble], r);
        if constexpr (kHasZeros) {
          pairs[j] = multiply_pairs<BF16>(subtract_pairs<BF16>(codes, broadcast_row(zeros[group][nibble], r)), factor);
        } else {
          pairs[j] = multiply_add_bf16_pairs(codes, factor, broadcast_row(offsets[group], r));
        }
      }
    }
  };
};

}  // namespace mq
