// INT4 weights as BF16 operands in fewer instructions, with the interface and the results of decode/format.cuh.
//
// As the low byte of a BF16 value, an integer q means q 2^-133, so masking alone makes a float of either nibble. The
// scale is raised to meet it, which needs a size from 2^-100 to 2^7, or zero. Without zero points, one FMA then scales
// the code and subtracts 8 scales, which are exact.
#pragma once
#include "decode/format.cuh"

namespace mq {

template <int kGroupColumns, bool kHasZeros>
struct Int4ByFma : Format<BF16, Int4, HalfScale, kGroupColumns, kHasZeros> {
  using Wide = Format<BF16, Int4, HalfScale, kGroupColumns, kHasZeros>;
  static constexpr float kRestore = 0x1p13f;

  struct Fragment {
    u32 words[4];
    // For each group: by the nibble, the scales and the zero points; and -8 scales.
    u32 factors[Wide::kGroups][2], zeros[Wide::kGroups][2], offsets[Wide::kGroups];

    MQ_DEVICE void prepare(const typename Wide::Stored& stored) {
#pragma unroll
      for (int i = 0; i < 4; ++i) words[i] = stored.words[i];
#pragma unroll
      for (int i = 0; i < Wide::kGroups; ++i) {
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

    MQ_DEVICE void decode(int step, u32 (&pairs)[4]) const {
      const int group = step / Wide::kGroupSteps;
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const int r = j % 2, nibble = j / 2;
        const u32 codes = words[step / 2 * 2 + r] >> 8 * (step % 2) & kTwice<0xf> << 4 * nibble;
        const u32 factor = of_row(factors[group][nibble], r);
        if constexpr (kHasZeros) {
          pairs[j] = multiply_pairs<BF16>(subtract_pairs<BF16>(codes, of_row(zeros[group][nibble], r)), factor);
        } else {
          pairs[j] = multiply_add_bf16_pairs(codes, factor, of_row(offsets[group], r));
        }
      }
    }
  };
};

}  // namespace mq
