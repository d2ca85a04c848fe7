// Integer codes to pairs of 16-bit floats, exactly.
//
// A struct of codes has `pair`, which decodes pair `index` of a word that formats/marlin.py draws. The result is the
// value times 2^-kShift. `zero` is what prepare_zeros made of the row's zero point, in both halves.
#pragma once
#include "ptx/arithmetic.cuh"

namespace mq {

// In this float the lowest mantissa bit is worth 1, so a small integer can be added by setting bits.
template <class T>
constexpr u32 kIntegerBase = kPowerPair<T, T::kMantissaBits>;

template <class T>
struct Int4 {
  static constexpr int kBits = 4, kShift = 0;

  static MQ_DEVICE u32 prepare_zeros(u32 integers) { return integers | kIntegerBase<T>; }

  template <bool kHasZeros>
  static MQ_DEVICE u32 pair(u32 word, int index, u32 zero) {
    if (!T::kIsBf16 && !kHasZeros && index % 2) {  // at 64, FP16's fifth bit is worth 1, which spares a shift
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
