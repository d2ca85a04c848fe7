// Each warp's share of a block in the mma.sync loop, and its sums.
// Weights are the A operand, decoded in registers; tokens are the 8-wide B operand.
#pragma once
#include "mainloop/operands.cuh"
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
  // Two tiles share 32 rows, and give a thread four neighbouring ones. A lone tile gives it two.
  static constexpr int kPieceRows = kRowTiles == 1 ? 2 : 4;
  static_assert(kWarpRowTiles % 2 == 0 || kRowTiles == 1);
  static_assert(4 % kRowTiles == 0 || kRowTiles % 4 == 0, "a block takes whole panels, or part of one");

  static MQ_DEVICE int first_row(int row_block, u32 piece) {
    return kRowTiles == 1 ? row_in_block(row_block, 4 * piece) : row_block * kRows + 4 * piece;
  }
};

template <class Format, class Tile>
class WarpSums {
 public:
  // Calls visit(token) for those of the first `tokens` whose runs FP16 did not hold in this thread.
  template <class Visit>
  MQ_DEVICE void each_misfit(int tokens, Visit visit) const {
#pragma unroll
    for (int j = 0; j < 2 * kTokenTiles; ++j) {
      if (token_of(j / 2, j % 2) < tokens && !sums_.short_runs_held(j / 2, j % 2)) visit(token_of(j / 2, j % 2));
    }
  }

  // Calls visit(part, token, which piece of the block's rows, its sums). The kDepthWarps parts are yet to be added.
  // With kChanges, changes to the sums are kept.
  template <bool kChanges = false, class Visit>
  MQ_DEVICE void each_piece(Visit visit) {
    constexpr int kRows = Tile::kPieceRows;
    int token = token_of(0, 0);
    if constexpr (Tile::kShortSums) pin(token);  // or what follows from it would be kept through the repeat
#pragma unroll
    for (int r = 0; r < kRowTiles; r += 2) {
#pragma unroll
      for (int t = 0; t < kTokenTiles; ++t) {
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          Vector<float, kRows> piece;
#pragma unroll
          for (int j = 0; j < kRows; ++j) piece.at[j] = sums_.at(r + j / 2, t, i + j % 2 * 2);
          visit(depth_warp(), token + 8 * t + i, row_in_block(first_tile() + r, lane()) / 4, piece);
#pragma unroll
          for (int j = 0; j < kRows * kChanges; ++j) sums_.set(r + j / 2, t, i + j % 2 * 2, piece.at[j]);
        }
      }
    }
  }

 protected:
  static constexpr int kRowTiles = Tile::kWarpRowTiles, kTokenTiles = Tile::kWarpTokenTiles;

  static MQ_DEVICE u32 lane() { return thread_index() % 32; }
  static MQ_DEVICE u32 warp() { return thread_index() / 32; }
  static MQ_DEVICE int first_tile() { return warp() % Tile::kRowWarps * kRowTiles; }
  static MQ_DEVICE int first_token() { return warp() / Tile::kRowWarps % Tile::kTokenWarps * kTokenTiles * 8; }
  static MQ_DEVICE int depth_warp() {
    return Tile::kDepthWarps > 1 ? warp() / (Tile::kRowWarps * Tile::kTokenWarps) : 0;
  }

  static MQ_DEVICE int token_of(int t, int i) { return first_token() + 8 * t + lane() % 4 * 2 + i; }
  static MQ_DEVICE int first_chunk() { return depth_warp() * Tile::kWarpChunks; }

  MarlinSums<Format, kRowTiles, kTokenTiles> sums_;
};

}  // namespace mq
