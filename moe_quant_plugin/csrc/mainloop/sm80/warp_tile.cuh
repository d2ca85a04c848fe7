// A warp's share of a block in the Marlin main loop, and the way in which the epilogue reads its accumulators.
#pragma once
#include "mainloop/sm80/accumulators.cuh"
#include "mainloop/sm80/tile.cuh"

namespace mq {

template <class Format, class Tile>
class WarpTile {
 public:
  // Calls visit(token) for each of the first `valid_m` tokens whose FP16 accumulation failed in this thread.
  template <class Visit>
  MQ_DEVICE void for_each_fp16_failure(int valid_m, Visit visit) const {
#pragma unroll
    for (int j = 0; j < 2 * kTilesM; ++j) {
      if (token_of(j / 2, j % 2) < valid_m && !accum_.fp16_sufficed(j / 2, j % 2)) visit(token_of(j / 2, j % 2));
    }
  }

  // Calls visit(warp_k, token, vector, values) for each of this thread's vectors of accumulators. `vector` counts along
  // the block's N. The kWarpsK partial results are not added up yet. With kWritesBack, changes to `values` are kept.
  template <bool kWritesBack = false, class Visit>
  MQ_DEVICE void for_each_vector(Visit visit) {
    constexpr int kVectorN = Tile::kVectorN;
    int token = token_of(0, 0);
    // Otherwise the compiler keeps every address that follows from `token` in registers, through the FP32 retry.
    if constexpr (Tile::kFp16Accum) fence_operand(token);
#pragma unroll
    for (int n = 0; n < kTilesN; n += 2) {
#pragma unroll
      for (int m = 0; m < kTilesM; ++m) {
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          Vector<float, kVectorN> values;
#pragma unroll
          for (int j = 0; j < kVectorN; ++j) values.at[j] = accum_.at(n + j / 2, m, i + j % 2 * 2);
          visit(warp_k(), token + 8 * m + i, n_idx_of(first_tile() + n, lane()) / 4, values);
#pragma unroll
          for (int j = 0; j < kVectorN * kWritesBack; ++j) accum_.set(n + j / 2, m, i + j % 2 * 2, values.at[j]);
        }
      }
    }
  }

 protected:
  static constexpr int kTilesN = Tile::kWarpTilesN, kTilesM = Tile::kWarpTilesM;

  // Warps are numbered along N first, then M, then K.
  static MQ_DEVICE u32 lane() { return thread_index() % 32; }
  static MQ_DEVICE u32 warp() { return thread_index() / 32; }
  static MQ_DEVICE int first_tile() { return warp() % Tile::kWarpsN * kTilesN; }
  static MQ_DEVICE int first_token() { return warp() / Tile::kWarpsN % Tile::kWarpsM * kTilesM * 8; }
  static MQ_DEVICE int warp_k() { return Tile::kWarpsK > 1 ? warp() / (Tile::kWarpsN * Tile::kWarpsM) : 0; }
  static MQ_DEVICE int first_chunk() { return warp_k() * Tile::kWarpChunks; }

  // Token i of this thread's two in MMA tile m.
  static MQ_DEVICE int token_of(int m, int i) { return first_token() + 8 * m + lane() % 4 * 2 + i; }

  MarlinAccumulators<Format, kTilesN, kTilesM> accum_;
};

}  // namespace mq
