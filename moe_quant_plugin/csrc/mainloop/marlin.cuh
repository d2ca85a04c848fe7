// The mma.sync main loop. Both operands come through a ring of stages in shared memory.
#pragma once
#include "mainloop/stages.cuh"
#include "mainloop/warps.cuh"

namespace mq {

template <class Format, class Tile>
class MarlinLoop : public WarpSums<Format, Tile> {
  using Base = WarpSums<Format, Tile>;
  using Base::first_chunk, Base::first_tile, Base::first_token, Base::lane, Base::token_of;
  using Base::kRowTiles, Base::kTokenTiles, Base::sums_;
  using Fragment = typename Format::Fragment;

 public:
  using Loader = StageLoader<Format, Tile>;
  static constexpr int kSharedBytes = Tile::kStages * Loader::kStageBytes;

  MQ_DEVICE explicit MarlinLoop(u8* ring) : ring_(ring) {}

  MQ_DEVICE void start(Loader& loader) {
    sums_ = {};
#pragma unroll 1
    for (int stage = 0; stage < kMax<Tile::kStages - 1, 1>; ++stage) loader.fill(ring_ + stage * Loader::kStageBytes);
  }

  template <bool kShort>
  MQ_DEVICE void run(Loader& loader, int chunks) {
    int reading = 0, filling = kSharedBytes - Loader::kStageBytes;
    for (int left = chunks; left > 0; left -= Tile::kStageChunks) {
      if constexpr (Tile::kStages == 1) sync_block();
      // Past the barrier, everyone's copies into this stage have landed and no one still reads the one before.
      loader.land(ring_ + reading, left);
      sync_block();
      loader.fill(ring_ + filling);
      if (left >= Tile::kStageChunks) {
#pragma unroll
        for (int i = 0; i < Tile::kWarpChunks; ++i) multiply_chunk<kShort>(ring_ + reading, i);
      } else if constexpr (Tile::kStageChunks > 1) {
#pragma unroll 1
        for (int i = 0; i < Tile::kWarpChunks && first_chunk() + i < left; ++i) {
          multiply_chunk<kShort>(ring_ + reading, i);
        }
      }
      filling = reading;
      reading = reading + Loader::kStageBytes == kSharedBytes ? 0 : reading + Loader::kStageBytes;
    }
  }

 private:
  static constexpr int kChunkSteps = 64 / Format::kStepColumns;
  // Steps decoded at a time. More take registers; fewer promote more often.
  static constexpr int kSteps = kRowTiles <= 2 ? kChunkSteps : 2;

  static MQ_DEVICE u32 first_tile_of_stage() { return first_chunk() * Tile::kRowTiles + first_tile(); }

  // Where the row lies that this lane names to load_matrices, for a slab's `step` and the next.
  static MQ_DEVICE u32 activations_of(int step) {
    const u32 row = first_chunk() / Loader::kSlabChunks * Tile::kTokens + first_token() + lane() % 8;
    return row * 128 + ((2 * step + lane() / 8) ^ lane() % 8) * 16;
  }

  // `chunk` counts from the warp's first.
  template <bool kShort>
  MQ_DEVICE void multiply_chunk(const u8* stage, int chunk) {
    Fragment fragments[kRowTiles];
#pragma unroll
    for (int r = 0; r < kRowTiles; ++r) {
      const int tile = chunk * Tile::kRowTiles + r;
      fragments[r].prepare(weights_.read(stage, tile, tile));
    }
#pragma unroll
    for (int first = 0; first < kChunkSteps; first += kSteps) {
      u32 a[kRowTiles][kSteps][4];
#pragma unroll
      for (int s = 0; s < kSteps; ++s) {
#pragma unroll
        for (int r = 0; r < kRowTiles; ++r) fragments[r].decode(first + s, a[r][s]);
      }
#pragma unroll
      for (int t = 0; t < kTokenTiles; ++t) {
        u32 b[kSteps / 2][4];
#pragma unroll
        for (int s = 0; s < kSteps; s += 2) {
          const int slab = chunk / Loader::kSlabChunks, step = chunk % Loader::kSlabChunks * kChunkSteps + first + s;
          load_matrices(b[s / 2],
                        stage + (step ? activations_[1] : activations_[0]) + (slab * Tile::kTokens + 8 * t) * 128);
        }
        Vector<float, 2> scales = {};
        if constexpr (Format::kScalesTokens) {
          const int token = (first_chunk() + chunk) / Loader::kSlabChunks * Tile::kTokens + token_of(t, 0);
          scales = reinterpret_cast<const Vector<float, 2>*>(stage + Loader::kTokenScalesAt)[token / 2];
        }
#pragma unroll
        for (int r = 0; r < kRowTiles; ++r) sums_.template add<kShort>(r, t, a[r], b, fragments[r], first, scales);
      }
    }
  }

  u8* const ring_;
  // This thread's places in a stage.
  const typename Format::Places weights_ = {Loader::kCodesAt + first_tile_of_stage() * Format::kTileBytes,
                                            Loader::kRecordsAt + first_tile_of_stage() * Format::kRecordBytes};
  const u32 activations_[2] = {kept(activations_of(0)), kept(activations_of(2))};
};

}  // namespace mq
