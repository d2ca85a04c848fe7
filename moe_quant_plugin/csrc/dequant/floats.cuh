// Dequantizes FP8 and FP4 codes to pairs of 16-bit floats, with the interface of dequant/integers.cuh.
//
// A code's sign, exponent and mantissa are moved into the wider type's fields. That is exact, subnormals included,
// and leaves the value too small by 2^kShift, the difference of the two exponent biases.
#pragma once
#include "ptx/arithmetic.cuh"

namespace mq {

template <class T>
struct E4m3 {
  static constexpr int kBits = 8, kShift = T::kBias - 7;

  template <bool>
  static MQ_DEVICE u32 pair(u32 word, int index, u32) {
    constexpr int kLowestBit = T::kMantissaBits - 3;
    const u32 signs = (index ? word : word << 8) & kTwice<0x8000>;
    return and_xor(index ? word >> (8 - kLowestBit) : word << kLowestBit, kTwice<0x7f << kLowestBit>, signs);
  }
};

// E4M3 codes in the direct order. Only Format's loads differ, so this is just a tag.
template <class T>
struct DirectE4m3 : E4m3<T> {};

// Converts a word's four codes, for the CUDA-core GEMM. Before sm89, preserving NaNs costs extra instructions.
template <bool kMayHoldNan>
MQ_DEVICE Quad e4m3_to_float(u32 word) {
  Quad values;
#if __CUDA_ARCH__ >= 890
#pragma unroll
  for (int i = 0; i < 4; ++i) values.at[i] = to_float<F16>(e4m3_to_f16_pair(word >> 16 * (i / 2)) >> 16 * (i % 2));
#else
  const u32 nans = kMayHoldNan ? ((word & 0x7f7f7f7f) + 0x01010101) & 0x80808080 : 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const u32 pair = multiply_pairs<F16>(E4m3<F16>::pair<false>(word, i % 2, 0), kPowerPair<F16, E4m3<F16>::kShift>);
    values.at[i] = to_float<F16>((pair | (nans >> (8 * (i % 2) + 7) & kTwice<1>) * 0x7fff) >> 16 * (i / 2));
  }
#endif
  return values;
}

template <class T>
struct E2m1 {
  static constexpr int kBits = 4, kShift = T::kBias - 1;

  template <bool>
  static MQ_DEVICE u32 pair(u32 word, int index, u32) {
    const u32 bytes = word >> 8 * (index / 2);
    const int bit = 4 * (index % 2);
    if constexpr (T::kIsBf16) {
      // One multiplication copies the code to bit 6, for its magnitude, and to bit 12, for its sign.
      return (bytes & kTwice<0xf> << bit) * (0x1040u >> bit) & kTwice<0x81c0>;
    } else {
      // In FP16 those two copies would overlap, so it takes two shifts.
      return and_xor(bytes << (9 - bit), kTwice<0x0e00>, bytes << (12 - bit) & kTwice<0x8000>);
    }
  }
};

// E2M1 codes in the spread order, whose bits lie as far apart as in BF16. Three of four pairs then need one rotation.
template <class T>
struct SpreadE2m1 {
  static constexpr int kBits = 4, kShift = T::kBias - 1;
  static_assert(T::kIsBf16, "the order follows BF16's fields");

  template <bool>
  static MQ_DEVICE u32 pair(u32 word, int index, u32) {
    // The last pair has the bits that are left over. One multiplication copies them to the three places that they need.
    return (index < 3 ? rotate_right(word, 3 * index) : (word & kTwice<0x1b>) * 0x1084u) & kTwice<0x81c0>;
  }
};

// E2M1 codes in the signs order, which is made for Fp4AsFp8. Each sign is the top bit of a byte of `word` or `word <<
// 4`.
template <class T>
struct SignsE2m1 {
  static constexpr int kBits = 4, kShift = T::kBias - 1;

  template <bool>
  static MQ_DEVICE u32 pair(u32 word, int index, u32) {
    // Each half gets a byte with its magnitude from bit 4 on, and above that eight copies of its sign.
    const u32 magnitudes = 0x0200 + 0x0101 * (index / 2 + (index % 2 ? 0 : 4)), signs = 0xc080 + 0x1010 * index;
    const u32 halves = permute_bytes_or_signs(word, word << 4, magnitudes | signs);
    return halves << (T::kMantissaBits - 5) & kTwice<0x8000 | 7 << (T::kMantissaBits - 1)>;
  }
};

}  // namespace mq
