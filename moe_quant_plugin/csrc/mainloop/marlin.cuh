// The mma.sync main loop. Weights are the A operand, decoded in registers; tokens are the 8-wide B operand.
#pragma once
#include "mainloop/stages.cuh"
#include "mainloop/sums.cuh"

namespace mq {

// A block's share of a GEMM. Its warps are laid out over rows, tokens and depth. Each takes kWarpRowTiles x 16 rows
// by kWarpTokenTiles x 8 tokens, and kWarpChunks of the chunks in every stage. With kShortSums, it adds short runs of
// products in FP16 first.
template <int kRowWarps_, int kTokenWarps_, int kDepthWarps_, int kWarpRowTiles_, int kWarpTokenTiles_,
          int kWarpChunks_, int kStages_, bool kShortSums_>
struct MarlinTile {
  static constexpr int kRowWarps = kRowWarps_, kTokenWarps = kTokenWarps_, kDepthWarps = kDepthWarps_;
  static constexpr int kWarpRowTiles = kWarpRowTiles_, kWarpTokenTiles = kWarpTokenTiles_, kWarpChunks = kWarpChunks_;
  static constexpr int kStages = kStages_;
  static constexpr bool kShortSums = kShortSums_;
  static constexpr int kThreads = 32 * kRowWarps * kTokenWarps * kDepthWarps;
  static constexpr int kRowTiles = kRowWarps * kWarpRowTiles, kRows = 16 * kRowTiles;
  static constexpr int kTokens = 8 * kTokenWarps * kWarpTokenTiles;
  static constexpr int kStageChunks = kDepthWarps * kWarpChunks;
  static_assert(kWarpRowTiles % 2 == 0, "two tiles share 32 rows");
  static_assert(4 % kRowTiles == 0 || kRowTiles % 4 == 0, "a block takes whole panels, or part of one");
};

template <class Format, class Tile>
class MarlinLoop {
  using Fragment = typename Format::Fragment;
  static constexpr int kRowTiles = Tile::kWarpRowTiles, kTokenTiles = Tile::kWarpTokenTiles;

 public:
  using Loader = StageLoader<Format, Tile>;
  static constexpr int kRingBytes = Tile::kStages * Loader::kStageBytes;

  MQ_DEVICE explicit MarlinLoop(u8* ring) : ring_(ring) {}

  MQ_DEVICE void start(Loader& loader) {
    sums_ = {};
#pragma unroll 1
    for (int stage = 0; stage < kMax<Tile::kStages - 1, 1>; ++stage) loader.fill(ring_ + stage * Loader::kStageBytes);
  }

  template <bool kShort>
  MQ_DEVICE void run(Loader& loader, int chunks) {
    int reading = 0, filling = kRingBytes - Loader::kStageBytes;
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
      reading = reading + Loader::kStageBytes == kRingBytes ? 0 : reading + Loader::kStageBytes;
    }
  }

  // Calls visit(token) for those of the first `tokens` whose runs FP16 did not hold in this thread.
  template <class Visit>
  MQ_DEVICE void each_misfit(int tokens, Visit visit) const {
#pragma unroll
    for (int j = 0; j < 2 * kTokenTiles; ++j) {
      if (token_of(j / 2, j % 2) < tokens && !sums_.short_runs_held(j / 2, j % 2)) visit(token_of(j / 2, j % 2));
    }
  }

  // Calls visit(part, token, which four rows of the block, their sums). The kDepthWarps parts are yet to be added.
  // With kChanges, changes to the sums are kept.
  template <bool kChanges = false, class Visit>
  MQ_DEVICE void each_quad(Visit visit) {
    int token = token_of(0, 0);
    if constexpr (Tile::kShortSums) pin(token);  // or what follows from it would be kept through the repeat
#pragma unroll
    for (int r = 0; r < kRowTiles; r += 2) {
#pragma unroll
      for (int t = 0; t < kTokenTiles; ++t) {
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          Quad quad = {{sums_.at(r, t, i), sums_.at(r, t, i + 2), sums_.at(r + 1, t, i), sums_.at(r + 1, t, i + 2)}};
          visit(depth_warp(), token + 8 * t + i, row_in_block(first_tile() + r, lane()) / 4, quad);
          if constexpr (kChanges) {
#pragma unroll
            for (int j = 0; j < 4; ++j) sums_.set(r + j / 2, t, i + j % 2 * 2, quad.at[j]);
          }
        }
      }
    }
  }

 private:
  static constexpr int kChunkSteps = 64 / Format::kStepColumns;
  // Steps decoded at a time. More take registers; fewer promote more often.
  static constexpr int kSteps = kRowTiles <= 2 ? kChunkSteps : 2;

  static MQ_DEVICE u32 lane() { return thread_index() % 32; }
  static MQ_DEVICE u32 warp() { return thread_index() / 32; }
  static MQ_DEVICE int first_tile() { return warp() % Tile::kRowWarps * kRowTiles; }
  static MQ_DEVICE int first_token() { return warp() / Tile::kRowWarps % Tile::kTokenWarps * kTokenTiles * 8; }
  static MQ_DEVICE int depth_warp() {
    return Tile::kDepthWarps > 1 ? warp() / (Tile::kRowWarps * Tile::kTokenWarps) : 0;
  }

  static MQ_DEVICE int token_of(int t, int i) { return first_token() + 8 * t + lane() % 4 * 2 + i; }
  static MQ_DEVICE int first_chunk() { return depth_warp() * Tile::kWarpChunks; }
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
      fragments[r].load(stage, weights_, tile, tile);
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
  MarlinSums<Format, kRowTiles, kTokenTiles> sums_;
};

}  // namespace mq
