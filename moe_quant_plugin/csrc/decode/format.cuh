// A weight format: codes, scales and zero points, turned into the A operands of the tensor cores.
#pragma once
#include "decode/floats.cuh"
#include "decode/integers.cuh"
#include "decode/scales.cuh"

namespace mq {

template <class T, template <class> class CodesOf, template <class> class ScaleOf, int kGroupColumns, bool kHasZeros>
struct Format {
  using Activation = T;  // of the output and the bias too
  using Operands = T;
  using Codes = CodesOf<T>;
  using Scale = ScaleOf<T>;

  static constexpr int kStepColumns = 16, kGroup = kGroupColumns;
  static constexpr bool kIsFp8 = false, kIsInt8 = false;
  // 8-bit activations have a scale for each token and 128 columns, or else one for each token's results.
  static constexpr bool kScalesTokens = false, kScalesResults = false;
  static constexpr int kGroupSteps = kMin<kGroupColumns / 16, 4>;  // within a chunk
  static constexpr int kGroups = 4 / kGroupSteps;
  static constexpr int kChunksPerRecord = kMax<kGroupColumns / 64, 1>;
  static constexpr int kTileBytes = 128 * Codes::kBits;
  static constexpr int kScaleBytes = (kGroups * Scale::kGroupBytes + 15) / 16 * 16;
  static constexpr int kRecordBytes = kScaleBytes + (kHasZeros ? 16 * kGroups : 0);
  static constexpr bool kScalesSums = Scale::kScales == Scaled::kSums;

  // With no scale to undo BF16's shift, products would underflow in FP32. A constant undoes it.
  static constexpr int kLift = T::kIsBf16 && Scale::kScales != Scaled::kWeights ? Codes::kShift : 0;
  // What remains of the shifts; the sums are multiplied by this at the end.
  static constexpr float kRestore = 0.5f * (1 << (Codes::kShift - Scale::kShift - kLift + 1));

  static MQ_DEVICE u32 scales_of(u32 lane) {
    return kSame<Scale, FloatBlockScale<T>> ? 0 : lane / 4 * kGroups * Scale::kGroupBytes / 8;
  }

  // Where a lane's parts of a tile and its record lie in a stage.
  struct Places {
    u32 codes, scales, zeros;

    MQ_DEVICE Places(u32 tile, u32 record) {
      const u32 lane = thread_index() % 32, g = lane / 4;
      codes = kept(tile + 16 * lane);
      scales = kept(record + scales_of(lane));
      zeros = kHasZeros ? kept(record + kScaleBytes + g * kGroups * 2) : 0;
    }
  };

  // A lane's share of 16 rows by 64 columns.
  struct Fragment {
    u32 words[Codes::kBits];
    typename Scale::Pair scales[kGroups];
    u32 zeros[kGroups];

    // `tile` and `record` count on from those at `places`.
    MQ_DEVICE void load(const u8* stage, const Places& places, int tile, int record) {
#pragma unroll
      for (int half = 0; half < Codes::kBits / 4; ++half) {
        const auto loaded =
            reinterpret_cast<const Vector<u32, 4>*>(stage + places.codes + tile * kTileBytes)[32 * half];
#pragma unroll
        for (int i = 0; i < 4; ++i) words[4 * half + i] = loaded.at[i];
      }
      Scale::load(stage + places.scales + record * kRecordBytes, scales);
      if constexpr (kHasZeros) {
        load_byte_pairs(stage + places.zeros + record * kRecordBytes, zeros);
#pragma unroll
        for (int i = 0; i < kGroups; ++i) zeros[i] = Codes::prepare_zeros(zeros[i]);
      }
    }

    MQ_DEVICE void decode(int step, u32 (&pairs)[4]) const {
      constexpr int kWordSteps = 8 / Codes::kBits;
      const int group = step / kGroupSteps;
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const int r = j % 2;
        const auto of_row = [&](u32 both) { return r ? broadcast<1>(both) : broadcast<0>(both); };
        pairs[j] = Codes::template pair<kHasZeros>(words[step / kWordSteps * 2 + r], step % kWordSteps * 2 + j / 2,
                                                   kHasZeros ? of_row(zeros[group]) : 0);
        if constexpr (Scale::kScales == Scaled::kWeights) {
          pairs[j] = multiply_pairs<T>(pairs[j], of_row(scales[group]));
        } else if constexpr (kLift > 0) {
          pairs[j] = multiply_pairs<T>(pairs[j], kPowerPair<T, kLift>);
        }
      }
    }
  };
};

}  // namespace mq
