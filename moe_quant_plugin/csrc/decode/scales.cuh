// Group scales, as layouts/scales.py stores them.
//
// `load` gives the scales of a lane's two rows for each group, from its part of a record. Those that multiply the
// weights come as a pair of 16-bit floats, times 2^kShift to undo most of the codes' shift. FP32 ones multiply the
// sums.
#pragma once
#include "ptx/arithmetic.cuh"

namespace mq {

enum class Scaled { kNothing, kWeights, kSums };

// A lane's two bytes for each group, in the low bytes of a word's two halves.
template <int kGroups>
MQ_DEVICE void load_byte_pairs(const u8* part, u32 (&pairs)[kGroups]) {
  if constexpr (kGroups == 1) {
    pairs[0] = permute_bytes(*reinterpret_cast<const u16*>(part), 0, 0x4140);
  } else {
    const auto words = *reinterpret_cast<const Vector<u32, kGroups / 2>*>(part);
#pragma unroll
    for (int i = 0; i < kGroups; ++i) pairs[i] = permute_bytes(words.at[i / 2], 0, i % 2 ? 0x4342 : 0x4140);
  }
}

template <class T>
struct NoScale {
  using Pair = u32;
  static constexpr Scaled kScales = Scaled::kNothing;
  static constexpr int kGroupBytes = 0, kShift = 0;

  template <int kGroups>
  static MQ_DEVICE void load(const u8*, Pair (&)[kGroups]) {}
};

template <class T>
struct HalfScale {
  using Pair = u32;
  static constexpr Scaled kScales = Scaled::kWeights;
  static constexpr int kGroupBytes = 32, kShift = 0;

  template <int kGroups>
  static MQ_DEVICE void load(const u8* part, Pair (&pairs)[kGroups]) {
    const auto words = *reinterpret_cast<const Vector<u32, kGroups>*>(part);
#pragma unroll
    for (int i = 0; i < kGroups; ++i) pairs[i] = words.at[i];
  }
};

// Never negative. The shift is the largest that keeps 448 finite.
template <class T>
struct E4m3Scale {
  using Pair = u32;
  static constexpr Scaled kScales = Scaled::kWeights;
  static constexpr int kGroupBytes = 16, kShift = T::kIsBf16 ? 118 : 7;

  template <int kGroups>
  static MQ_DEVICE void load(const u8* part, Pair (&pairs)[kGroups]) {
    load_byte_pairs(part, pairs);
#pragma unroll
    for (int i = 0; i < kGroups; ++i) {
      // As for codes, placing the bits loses 2^(bias - 7). BF16 cannot make up that and the shift in one step.
      pairs[i] = multiply_pairs<T>(pairs[i] << (T::kMantissaBits - 3), kPowerPair<T, T::kBias>);
      if constexpr (T::kIsBf16) pairs[i] = multiply_pairs<T>(pairs[i], kPowerPair<T, kShift - 7>);
    }
  }
};

// The byte is the 16-bit float's exponent field. A row's largest scale has the highest finite one.
template <class T>
struct ExponentScale {
  using Pair = u32;
  static constexpr Scaled kScales = Scaled::kWeights;
  static constexpr int kGroupBytes = 16, kShift = T::kBias;

  template <int kGroups>
  static MQ_DEVICE void load(const u8* part, Pair (&pairs)[kGroups]) {
    load_byte_pairs(part, pairs);
#pragma unroll
    for (int i = 0; i < kGroups; ++i) pairs[i] <<= T::kMantissaBits;
  }
};

template <class T>
struct FloatScale {
  using Pair = Vector<float, 2>;
  static constexpr Scaled kScales = Scaled::kSums;
  static constexpr int kGroupBytes = 64, kShift = 0;

  template <int kGroups>
  static MQ_DEVICE void load(const u8* part, Pair (&pairs)[kGroups]) {
#pragma unroll
    for (int i = 0; i < kGroups; ++i) pairs[i] = reinterpret_cast<const Pair*>(part)[i];
  }
};

template <class T>
struct FloatBlockScale : FloatScale<T> {
  static constexpr int kGroupBytes = 8;  // for all lanes
};

}  // namespace mq
