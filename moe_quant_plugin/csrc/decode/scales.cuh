// Group scales, as formats/scales.py stores them.
//
// `Stored` is a lane's part of a record, and `prepare` makes it the scales of the lane's two rows for each group. Those
// that multiply the weights come as a pair of 16-bit floats, times 2^kShift to undo most of the codes' shift. FP32 ones
// multiply the sums.
#pragma once
#include "ptx/arithmetic.cuh"

namespace mq {

enum class Scaled { kNothing, kWeights, kSums };

// A lane's two bytes for each group. `pair` puts them into the low bytes of a word's two halves.
template <int kGroups>
struct BytePairs {
  Vector<u32, kGroups / 2> words;

  MQ_DEVICE u32 pair(int group) const { return permute_bytes(words.at[group / 2], 0, group % 2 ? 0x4342 : 0x4140); }
};

template <>
struct BytePairs<1> {
  u16 bytes;

  MQ_DEVICE u32 pair(int) const { return permute_bytes(bytes, 0, 0x4140); }
};

template <class T>
struct NoScale {
  using Pair = u32;
  template <int kGroups>
  struct Stored {};
  static constexpr Scaled kScales = Scaled::kNothing;
  static constexpr int kGroupBytes = 0, kShift = 0;

  template <int kGroups>
  static MQ_DEVICE Pair prepare(const Stored<kGroups>&, int) {
    return 0;
  }
};

template <class T>
struct HalfScale {
  using Pair = u32;
  template <int kGroups>
  using Stored = Vector<u32, kGroups>;
  static constexpr Scaled kScales = Scaled::kWeights;
  static constexpr int kGroupBytes = 32, kShift = 0;

  template <int kGroups>
  static MQ_DEVICE Pair prepare(const Stored<kGroups>& stored, int group) {
    return stored.at[group];
  }
};

// The same bytes, in the range that decode/int4_by_fma.cuh needs.
template <class T>
using ModestScale = HalfScale<T>;

// Never negative. The shift is the largest that keeps 448 finite.
template <class T>
struct E4m3Scale {
  using Pair = u32;
  template <int kGroups>
  using Stored = BytePairs<kGroups>;
  static constexpr Scaled kScales = Scaled::kWeights;
  static constexpr int kGroupBytes = 16, kShift = T::kIsBf16 ? 118 : 7;

  template <int kGroups>
  static MQ_DEVICE Pair prepare(const Stored<kGroups>& stored, int group) {
    // As for codes, placing the bits loses 2^(bias - 7). BF16 cannot make up that and the shift in one step.
    const u32 pair = multiply_pairs<T>(stored.pair(group) << (T::kMantissaBits - 3), kPowerPair<T, T::kBias>);
    if constexpr (T::kIsBf16) return multiply_pairs<T>(pair, kPowerPair<T, kShift - 7>);
    return pair;
  }
};

// The byte is the 16-bit float's exponent field. A row's largest scale has the highest finite one.
template <class T>
struct ExponentScale {
  using Pair = u32;
  template <int kGroups>
  using Stored = BytePairs<kGroups>;
  static constexpr Scaled kScales = Scaled::kWeights;
  static constexpr int kGroupBytes = 16, kShift = T::kBias;

  template <int kGroups>
  static MQ_DEVICE Pair prepare(const Stored<kGroups>& stored, int group) {
    return stored.pair(group) << T::kMantissaBits;
  }
};

template <class T>
struct FloatScale {
  using Pair = Vector<float, 2>;
  template <int kGroups>
  using Stored = Vector<Pair, kGroups>;
  static constexpr Scaled kScales = Scaled::kSums;
  static constexpr int kGroupBytes = 64, kShift = 0;

  template <int kGroups>
  static MQ_DEVICE Pair prepare(const Stored<kGroups>& stored, int group) {
    return stored.at[group];
  }
};

template <class T>
struct FloatBlockScale : FloatScale<T> {
  static constexpr int kGroupBytes = 8;  // for all lanes
};

}  // namespace mq
