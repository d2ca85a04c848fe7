// Group scales, as formats/scales.py stores them.
//
// Each struct is a ScaleOf for Format. `Stored` is a lane's part of a record, and `prepare` gives one group's scales
// for the lane's two rows. Scales that multiply the weights are a pair of 16-bit floats, times 2^kShift to undo most of
// the codes' shift. FP32 scales multiply the accumulators instead.
#pragma once
#include "ptx/arithmetic.cuh"

namespace mq {

// What a group scale multiplies.
enum class ScaleTarget { kNothing, kWeights, kAccumulators };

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
  static constexpr ScaleTarget kTarget = ScaleTarget::kNothing;
  static constexpr int kGroupBytes = 0, kShift = 0;

  template <int kGroups>
  static MQ_DEVICE Pair prepare(const Stored<kGroups>&, int) {
    return 0;
  }
};

// Scales in the activations' type.
template <class T>
struct HalfScale {
  using Pair = u32;
  template <int kGroups>
  using Stored = Vector<u32, kGroups>;
  static constexpr ScaleTarget kTarget = ScaleTarget::kWeights;
  static constexpr int kGroupBytes = 32, kShift = 0;

  template <int kGroups>
  static MQ_DEVICE Pair prepare(const Stored<kGroups>& stored, int group) {
    return stored.at[group];
  }
};

// HalfScale's bytes, where packing has found them all in the range that dequant/int4_by_fma.cuh needs.
template <class T>
using BoundedScale = HalfScale<T>;

// NVFP4's block scales, which must not be negative here. The shift is the largest that keeps 448 finite.
template <class T>
struct E4m3Scale {
  using Pair = u32;
  template <int kGroups>
  using Stored = BytePairs<kGroups>;
  static constexpr ScaleTarget kTarget = ScaleTarget::kWeights;
  static constexpr int kGroupBytes = 16, kShift = T::kIsBf16 ? 118 : 7;

  template <int kGroups>
  static MQ_DEVICE Pair prepare(const Stored<kGroups>& stored, int group) {
    // As for codes, placing the bits loses 2^(bias - 7). BF16 cannot make up that and the shift in one step.
    const u32 pair = multiply_pairs<T>(stored.pair(group) << (T::kMantissaBits - 3), kPowerPair<T, T::kBias>);
    if constexpr (T::kIsBf16) return multiply_pairs<T>(pair, kPowerPair<T, kShift - 7>);
    return pair;
  }
};

// MXFP4's E8M0 scales, stored as the exponent field of T. Packing gives a row's largest scale the highest finite
// exponent, and moves the difference into the row scale.
template <class T>
struct ExponentScale {
  using Pair = u32;
  template <int kGroups>
  using Stored = BytePairs<kGroups>;
  static constexpr ScaleTarget kTarget = ScaleTarget::kWeights;
  static constexpr int kGroupBytes = 16, kShift = T::kBias;

  template <int kGroups>
  static MQ_DEVICE Pair prepare(const Stored<kGroups>& stored, int group) {
    return stored.pair(group) << T::kMantissaBits;
  }
};

// An FP32 scale for each row and group.
template <class T>
struct FloatScale {
  using Pair = Vector<float, 2>;
  template <int kGroups>
  using Stored = Vector<Pair, kGroups>;
  static constexpr ScaleTarget kTarget = ScaleTarget::kAccumulators;
  static constexpr int kGroupBytes = 64, kShift = 0;

  template <int kGroups>
  static MQ_DEVICE Pair prepare(const Stored<kGroups>& stored, int group) {
    return stored.at[group];
  }
};

// FP32 scales that eight rows share, as FP8 block scales are.
template <class T>
struct FloatBlockScale : FloatScale<T> {
  static constexpr int kGroupBytes = 8;  // one pair, which all lanes read
};

}  // namespace mq
