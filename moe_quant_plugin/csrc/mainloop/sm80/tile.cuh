// The shape of a block in the Marlin main loop. kernels/mainloops/marlin.py lists the shapes in use.
#pragma once
#include "mainloop/operands.cuh"

namespace mq {

// A block computes kBlockM tokens by kBlockN rows of weights, through kStages pipeline stages of kBlockK columns. Its
// warps share all three axes. With kFp16Accum, they accumulate each chunk in FP16 before they add it in FP32.
template <int kBlockM_, int kBlockN_, int kBlockK_, int kWarpsM_, int kWarpsN_, int kWarpsK_, int kStages_,
          bool kFp16Accum_>
struct MarlinTile {
  static constexpr int kBlockM = kBlockM_, kBlockN = kBlockN_, kBlockK = kBlockK_;
  static constexpr int kWarpsM = kWarpsM_, kWarpsN = kWarpsN_, kWarpsK = kWarpsK_;
  static constexpr int kStages = kStages_;
  static constexpr bool kFp16Accum = kFp16Accum_;

  static constexpr int kThreads = 32 * kWarpsM * kWarpsN * kWarpsK;
  static constexpr int kTilesN = kBlockN / 16, kStageChunks = kBlockK / 64;
  // A warp's share: MMA tiles of 8 tokens and of 16 rows, and chunks of each stage.
  static constexpr int kWarpTilesM = kBlockM / 8 / kWarpsM, kWarpTilesN = kTilesN / kWarpsN;
  static constexpr int kWarpChunks = kStageChunks / kWarpsK;
  // The neighbouring rows for which a thread has accumulators: four from a pair of tiles, or two from a lone tile.
  static constexpr int kVectorN = kTilesN == 1 ? 2 : 4;

  static_assert(kBlockM % (8 * kWarpsM) == 0 && kBlockN % (16 * kWarpsN) == 0 && kBlockK % (64 * kWarpsK) == 0,
                "every warp gets whole MMA tiles and whole chunks");
  static_assert(kWarpTilesN % 2 == 0 || kTilesN == 1, "a warp has both tiles of an interleaved pair");
  static_assert(4 % kTilesN == 0 || kTilesN % 4 == 0, "a block takes whole panels, or part of one");
  static_assert(kThreads <= 1024, "the most that a block can have");

  // The n_idx at which vector `vector` of a block starts.
  static MQ_DEVICE int first_n_idx(int n_block, u32 vector) {
    return kTilesN == 1 ? n_idx_of(n_block, 4 * vector) : n_block * kBlockN + 4 * vector;
  }
};

}  // namespace mq
