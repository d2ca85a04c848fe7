// A weight format: codes, scales and zero points, turned into the A operands of the tensor cores.
#pragma once
#include "decode/floats.cuh"
#include "decode/integers.cuh"
#include "decode/scales.cuh"
#include "ptx/mma.cuh"

namespace mq {

// A pair's element for row r, in both halves.
MQ_DEVICE u32 of_row(u32 both, int r) { return r ? broadcast<1>(both) : broadcast<0>(both); }

template <class T, template <class> class CodesOf, template <class> class ScaleOf, int kGroupColumns, bool kHasZeros>
struct Format {
  using Activation = T;  // of the output and the bias too
  using Operands = T;
  using Codes = CodesOf<T>;
  using Scale = ScaleOf<T>;

  static constexpr int kStepColumns = 16, kGroup = kGroupColumns;
  static constexpr bool kIsFp8 = false, kIsInt8 = false, kIsDirect = kSame<Codes, DirectE4m3<T>>;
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

  // A lane's share of 16 rows by 64 columns.
  struct Stored {
    u32 words[Codes::kBits];
    typename Scale::template Stored<kGroups> scales;
    BytePairs<kGroups> zeros;
  };

  // Where a lane's parts of a tile and of its record lie. formats/marlin.py draws both orders.
  static MQ_DEVICE u32 direct_codes(u32 g, u32 piece) { return (g % 4 * 2 + g / 4) * 64 + (piece ^ g % 4) * 16; }
  static MQ_DEVICE u32 codes_of(u32 lane) { return kIsDirect ? direct_codes(lane / 4, lane % 4) : 16 * lane; }
  static MQ_DEVICE u32 zeros_of(u32 lane) { return kScaleBytes + lane / 4 * kGroups * 2; }
  static MQ_DEVICE u32 scales_of(u32 lane) {
    return kSame<Scale, FloatBlockScale<T>> ? 0 : lane / 4 * kGroups * Scale::kGroupBytes / 8;
  }

  static MQ_DEVICE void read_record(const u8* scales, const u8* zeros, Stored& to) {
    if constexpr (kScaleBytes > 0) to.scales = *reinterpret_cast<const decltype(to.scales)*>(scales);
    if constexpr (kHasZeros) to.zeros = *reinterpret_cast<const BytePairs<kGroups>*>(zeros);
  }

  // From global memory, at codes_of. In the direct order, lane t gets all of step t instead of its share of each: its
  // word for step s is what lane s would have for step t.
  static MQ_DEVICE void fetch_codes(const u8* codes, Stored& to) {
#pragma unroll
    for (int half = 0; half < Codes::kBits / 4; ++half) {
      const auto loaded = load_once(codes + 512 * half);
#pragma unroll
      for (int i = 0; i < 4; ++i) to.words[kIsDirect ? 2 * i + half : 4 * half + i] = loaded.at[i];
    }
  }

  // A lane's places in a stage in shared memory.
  struct Places {
    u32 codes, scales, zeros;

    MQ_DEVICE Places(u32 tile, u32 record) {
      const u32 lane = thread_index() % 32;
      codes = kept(tile + (kIsDirect ? lane / 8 % 2 * 512 + direct_codes(lane % 8, lane / 16) : 16 * lane));
      scales = kept(record + scales_of(lane));
      zeros = kHasZeros ? kept(record + zeros_of(lane)) : 0;
    }

    // `tile` and `record` count on from these.
    MQ_DEVICE Stored read(const u8* stage, int tile, int record) const {
      Stored stored;
#pragma unroll
      for (int half = 0; half < Codes::kBits / 4; ++half) {
        Vector<u32, 4> loaded;
        if constexpr (kIsDirect) {
          load_matrices(loaded.at, stage + (codes ^ 32 * half) + tile * kTileBytes);
        } else {
          loaded = reinterpret_cast<const Vector<u32, 4>*>(stage + codes + tile * kTileBytes)[32 * half];
        }
#pragma unroll
        for (int i = 0; i < 4; ++i) stored.words[4 * half + i] = loaded.at[i];
      }
      read_record(stage + scales + record * kRecordBytes, stage + zeros + record * kRecordBytes, stored);
      return stored;
    }
  };

  // The same share, ready to be decoded step by step.
  struct Fragment {
    u32 words[Codes::kBits];
    typename Scale::Pair scales[kGroups];
    u32 zeros[kGroups];

    MQ_DEVICE void prepare(const Stored& stored) {
#pragma unroll
      for (int i = 0; i < Codes::kBits; ++i) words[i] = stored.words[i];
#pragma unroll
      for (int i = 0; i < kGroups; ++i) {
        scales[i] = Scale::prepare(stored.scales, i);
        if constexpr (kHasZeros) zeros[i] = Codes::prepare_zeros(stored.zeros.pair(i));
      }
    }

    MQ_DEVICE void decode(int step, u32 (&pairs)[4]) const {
      constexpr int kWordSteps = 8 / Codes::kBits;
      const int group = step / kGroupSteps;
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const int r = j % 2;
        pairs[j] = Codes::template pair<kHasZeros>(words[step / kWordSteps * 2 + r], step % kWordSteps * 2 + j / 2,
                                                   kHasZeros ? of_row(zeros[group], r) : 0);
        if constexpr (Scale::kScales == Scaled::kWeights) {
          pairs[j] = multiply_pairs<T>(pairs[j], of_row(scales[group], r));
        } else if constexpr (kLift > 0) {
          pairs[j] = multiply_pairs<T>(pairs[j], kPowerPair<T, kLift>);
        }
      }
    }
  };
};

}  // namespace mq
