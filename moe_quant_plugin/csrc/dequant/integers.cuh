// Dequantizes integer codes to pairs of 16-bit floats, exactly.
//
// A struct of codes is Format's CodesOf. Its `pair` converts pair `index` of a word, as formats/marlin.py draws it, and
// returns the values times 2^-kShift. `zero` is the row's zero point from `prepare_zeros`, in both halves.
#pragma once
#include "ptx/arithmetic.cuh"

namespace mq {

// 1024 in FP16, or 128 in BF16. Its lowest mantissa bit is worth 1, so ORing a small integer into it adds that integer.
template <class T>
constexpr u32 kIntegerBase = kPowerPair<T, T::kMantissaBits>;

template <class T>
struct Int4 {
  static constexpr int kBits = 4, kShift = 0;

  static MQ_DEVICE u32 prepare_zeros(u32 integers) { return integers | kIntegerBase<T>; }

  template <bool kHasZeros>
  static MQ_DEVICE u32 pair(u32 word, int index, u32 zero) {
    if (!T::kIsBf16 && !kHasZeros && index % 2) {  // in 64.0, bit 4 is worth 1, so the high nibble needs no shift
      constexpr u32 kBase = kPowerPair<T, 6>;
      return subtract_pairs<T>(and_xor(word >> 8 * (index / 2), kTwice<0xf0>, kBase), kBase | kTwice<0x80>);
    }
    const u32 offset = and_xor(word >> 4 * index, kTwice<0xf>, kIntegerBase<T>);
    return subtract_pairs<T>(offset, kHasZeros ? zero : prepare_zeros(kTwice<8>));
  }
};

template <class T>
struct Int8 {
  static constexpr int kBits = 8, kShift = 0;

  static MQ_DEVICE u32 prepare_zeros(u32 integers) { return offset_bytes(integers); }

  template <bool kHasZeros>
  static MQ_DEVICE u32 pair(u32 word, int index, u32 zero) {
    const u32 offset = offset_bytes(word >> 8 * index);
    if constexpr (T::kIsBf16 && !kHasZeros) {
      return offset;
    } else {
      return subtract_pairs<T>(offset, kHasZeros ? zero : prepare_zeros(kTwice<128>));
    }
  }

 private:
  // Converts bytes 0 and 2 with an offset: plus 1024 in FP16, and minus 128 in BF16.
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
