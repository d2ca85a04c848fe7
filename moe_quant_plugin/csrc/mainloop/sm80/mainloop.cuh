// The Marlin main loop: a multistage cp.async pipeline that feeds mma.sync. It runs on every card from sm75.
//
// The weights are the MMA's A operand, dequantized in registers, and the tokens are its 8-wide B operand. So a call of
// one token is padded to 8, and not to 16. Every thread both loads and multiplies.
#pragma once
#include "mainloop/sm80/loader.cuh"
#include "mainloop/sm80/warp_tile.cuh"

namespace mq {

template <class Format, class Tile>
class MarlinMainloop : public WarpTile<Format, Tile> {
  using Base = WarpTile<Format, Tile>;
  using Base::accum_, Base::kTilesM, Base::kTilesN;
  using Base::first_chunk, Base::first_tile, Base::first_token, Base::lane, Base::token_of;
  using Fragment = typename Format::Fragment;

 public:
  using Loader = StageLoader<Format, Tile>;
  static constexpr int kSmemBytes = Tile::kStages * Loader::kStageBytes;

  MQ_DEVICE explicit MarlinMainloop(u8* stages) : stages_(stages) {}

  // Clears the accumulators, and starts the loads of all stages but one.
  MQ_DEVICE void prologue(Loader& loader) {
    accum_ = {};
#pragma unroll 1
    for (int stage = 0; stage < kMax<Tile::kStages - 1, 1>; ++stage) loader.load(stages_ + stage * Loader::kStageBytes);
  }

  template <bool kFp16Accum>
  MQ_DEVICE void run(Loader& loader, int chunks) {
    int read_offset = 0, write_offset = kSmemBytes - Loader::kStageBytes;
    for (int left = chunks; left > 0; left -= Tile::kStageChunks) {
      if constexpr (Tile::kStages == 1) sync_block();  // the only stage has been read, so Turing's wait may store to it
      loader.wait(stages_ + read_offset, left);
      sync_block();  // all threads' copies to this stage are complete, and none still reads the previous stage
      loader.load(stages_ + write_offset);
      if (left >= Tile::kStageChunks) {
#pragma unroll
        for (int i = 0; i < Tile::kWarpChunks; ++i) multiply_chunk<kFp16Accum>(stages_ + read_offset, i);
      } else if constexpr (Tile::kStageChunks > 1) {
#pragma unroll 1
        for (int i = 0; i < Tile::kWarpChunks && first_chunk() + i < left; ++i) {
          multiply_chunk<kFp16Accum>(stages_ + read_offset, i);
        }
      }
      write_offset = read_offset;
      read_offset = read_offset + Loader::kStageBytes == kSmemBytes ? 0 : read_offset + Loader::kStageBytes;
    }
  }

 private:
  static constexpr int kChunkSteps = 64 / Format::kMmaK;
  // The steps that are dequantized together. More take more registers; fewer mean more promotions.
  static constexpr int kSteps = kTilesN <= 2 ? kChunkSteps : 2;

  static MQ_DEVICE u32 first_tile_of_stage() { return first_chunk() * Tile::kTilesN + first_tile(); }

  // The swizzled offset that this lane gives to ldmatrix, for the activations of a slab's `step` and the next.
  static MQ_DEVICE u32 activation_offset(int step) {
    const u32 row = first_chunk() / Loader::kSlabChunks * Tile::kBlockM + first_token() + lane() % 8;
    return row * 128 + ((2 * step + lane() / 8) ^ lane() % 8) * 16;
  }

  // `chunk` counts from the warp's first in the stage.
  template <bool kFp16Accum>
  MQ_DEVICE void multiply_chunk(const u8* stage, int chunk) {
    Fragment fragments[kTilesN];
#pragma unroll
    for (int n = 0; n < kTilesN; ++n) {
      const int tile = chunk * Tile::kTilesN + n;
      fragments[n].prepare(weights_.read(stage, tile, tile));
    }
#pragma unroll
    for (int first = 0; first < kChunkSteps; first += kSteps) {
      u32 a[kTilesN][kSteps][4];
#pragma unroll
      for (int s = 0; s < kSteps; ++s) {
#pragma unroll
        for (int n = 0; n < kTilesN; ++n) fragments[n].dequant(first + s, a[n][s]);
      }
#pragma unroll
      for (int m = 0; m < kTilesM; ++m) {
        u32 b[kSteps / 2][4];
#pragma unroll
        for (int s = 0; s < kSteps; s += 2) {
          const int slab = chunk / Loader::kSlabChunks, step = chunk % Loader::kSlabChunks * kChunkSteps + first + s;
          ldmatrix_x4(b[s / 2],
                      stage + (step ? activations_[1] : activations_[0]) + (slab * Tile::kBlockM + 8 * m) * 128);
        }
        Vector<float, 2> scales = {};
        if constexpr (Format::kHasBlockScales) {
          const int token = (first_chunk() + chunk) / Loader::kSlabChunks * Tile::kBlockM + token_of(m, 0);
          scales = reinterpret_cast<const Vector<float, 2>*>(stage + Loader::kBlockScalesOffset)[token / 2];
        }
#pragma unroll
        for (int n = 0; n < kTilesN; ++n) {
          accum_.template multiply<kFp16Accum>(n, m, a[n], b, fragments[n], first, scales);
        }
      }
    }
  }

  u8* const stages_;
  // This thread's offsets in a stage.
  const typename Format::SmemOffsets weights_ = {Loader::kCodesOffset + first_tile_of_stage() * Format::kTileBytes,
                                                 Loader::kRecordsOffset + first_tile_of_stage() * Format::kRecordBytes};
  const u32 activations_[2] = {keep_in_register(activation_offset(0)), keep_in_register(activation_offset(2))};
};

}  // namespace mq
