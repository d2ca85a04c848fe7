// Integer codes to pairs of 16-bit floats, exactly.
//
// A struct of codes decodes one MMA step: kBits / 4 words become the four pairs that layouts/marlin.py draws, each
// equal to its value times 2^-kShift. `zeros` is what prepare_zeros made of the zero points of rows g and g + 8.
#pragma once
#include "ptx/arithmetic.cuh"

namespace mq {

// In this float the lowest mantissa bit is worth 1, so a small integer can be added by setting bits.
template <class T>
constexpr u32 kIntegerBase = kPowerPair<T, T::kMantissaBits>;

template <class T>
MQ_DEVICE void subtract_by_row(u32 (&pairs)[4], u32 zeros) {
#pragma unroll
  for (int j = 0; j < 4; ++j) pairs[j] = subtract_pairs<T>(pairs[j], j % 2 ? broadcast<1>(zeros) : broadcast<0>(zeros));
}

template <class T>
struct Int4 {
  static constexpr int kBits = 4, kShift = 0;

  static MQ_DEVICE u32 prepare_zeros(u32 integers) { return integers | kIntegerBase<T>; }

  template <bool kHasZeros>
  static MQ_DEVICE void decode(const u32* words, u32 zeros, u32 (&pairs)[4]) {
#pragma unroll
    for (int j = 0; j < 4; ++j) pairs[j] = and_xor(words[0] >> 4 * j, kTwice<0xf>, kIntegerBase<T>);
    subtract_by_row<T>(pairs, kHasZeros ? zeros : prepare_zeros(kTwice<8>));
  }
};

template <class T>
struct Int8 {
  static constexpr int kBits = 8, kShift = 0;

  static MQ_DEVICE u32 prepare_zeros(u32 integers) { return offset_bytes(integers); }

  template <bool kHasZeros>
  static MQ_DEVICE void decode(const u32* words, u32 zeros, u32 (&pairs)[4]) {
#pragma unroll
    for (int j = 0; j < 4; ++j) pairs[j] = offset_bytes(words[j / 2] >> 8 * (j % 2));
    if constexpr (kHasZeros || !T::kIsBf16) subtract_by_row<T>(pairs, kHasZeros ? zeros : prepare_zeros(kTwice<128>));
  }

 private:
  // Bytes 0 and 2, plus 1024 in FP16 and less 128 in BF16.
  static MQ_DEVICE u32 offset_bytes(u32 word) {
    if constexpr (T::kIsBf16) {
      // The mantissa takes seven bits. The eighth lands in the exponent, and chooses 128 or 256 to subtract.
      const u32 low = and_xor(word, kTwice<0x7f>, kIntegerBase<T>);
      return subtract_pairs<T>(low, and_xor(word, kTwice<0x80>, kPowerPair<T, 8>));
    } else {
      return and_xor(word, kTwice<0xff>, kIntegerBase<T>);
    }
  }
};

}  // namespace mq
