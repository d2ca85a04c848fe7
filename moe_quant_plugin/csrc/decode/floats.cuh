// FP8 and FP4 codes to pairs of 16-bit floats, with the interface of decode/integers.cuh.
//
// A code's sign, exponent and mantissa are moved into the wider type's fields. That is exact, subnormals included,
// and leaves the value too small by the difference of the two exponent biases.
#pragma once
#include "ptx/arithmetic.cuh"

namespace mq {

template <class T>
struct E4m3 {
  static constexpr int kBits = 8, kShift = T::kBias - 7;

  template <bool>
  static MQ_DEVICE void decode(const u32* words, u32, u32 (&pairs)[4]) {
    constexpr int kLowestBit = T::kMantissaBits - 3;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const u32 word = words[j / 2];
      const u32 signs = (j % 2 ? word : word << 8) & kTwice<0x8000>;
      pairs[j] = and_xor(j % 2 ? word >> (8 - kLowestBit) : word << kLowestBit, kTwice<0x7f << kLowestBit>, signs);
    }
  }
};

template <class T>
struct E2m1 {
  static constexpr int kBits = 4, kShift = T::kBias - 1;

  template <bool>
  static MQ_DEVICE void decode(const u32* words, u32, u32 (&pairs)[4]) {
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const u32 word = words[0] >> 8 * (j / 2);
      const int bit = 4 * (j % 2);
      if constexpr (T::kIsBf16) {
        // One multiplication copies the code to bit 6, for its magnitude, and to bit 12, for its sign.
        pairs[j] = (word & kTwice<0xf> << bit) * (0x1040u >> bit) & kTwice<0x81c0>;
      } else {
        // Here the two copies would overlap.
        pairs[j] = and_xor(word << (9 - bit), kTwice<0x0e00>, word << (12 - bit) & kTwice<0x8000>);
      }
    }
  }
};

}  // namespace mq
