// Offers the accumulators of the RS or the mma.sync main loop to an epilogue, straight from registers. Packing gives
// each thread neighbouring rows, so stores are vectorized with no transpose through shared memory.
#pragma once
#include "epilogue/epilogue.cuh"
#include "mainloop/sm90/shared_storage.cuh"

namespace mq {

template <class Format_, class Tile, int kM>
class RsResults {
 public:
  using Format = Format_;
  using T = typename Format::Activation;
  using TileInfo = typename SharedStorage<Format, Tile>::TileInfo;
  using Accumulators = float[Tile::kWarpTilesN][kM / 2];
  static constexpr int kBlockN = Tile::kBlockN, kVectorN = 2 * Tile::kWarpTilesN, kThreads = Tile::kConsumers;
  static constexpr bool kIsSs = false;
  static_assert(kM % 8 == 0, "a thread has two of every 8 tokens");
  static_assert(kM % 16 == 0 || !Format::kHasBlockScales, "ActivateQuantEpilogue takes a thread's tokens in fours");

  MQ_DEVICE RsResults(Accumulators& accum, TileInfo& info) : info_(info), accum_(accum) {
    fence_operand(thread_);  // or what follows from it would be computed before the main loop, and take its registers
    const u32 n_offset = n_idx_of(Tile::first_tile(thread_), thread_ % 32);
    common_.n_idx = info.first_n_idx + n_offset;
#pragma unroll
    for (int i = 0; i < kVectorN; ++i) {
      common_.scales.at[i] = info.scales[n_offset + i] * Format::kResultScale;
      common_.biases.at[i] = info.biases[n_offset + i];
    }
  }

  MQ_DEVICE int* amax(int block) { return info_.amax[block]; }

  // Calls visit(token, fragment) kM / 4 times and in all lanes, even for fragments with no slot, so that
  // `visit` may shuffle. Changes to a fragment's accumulators are kept.
  template <class Visit>
  MQ_DEVICE void for_each_token(Visit visit) {
    AccumFragment<kVectorN> fragment = common_;
#pragma unroll
    for (int first = 0; first < kM; first += 16) {
#pragma unroll
      for (int j = 0; j < 4 && first + j / 2 * 8 < kM; ++j) {
        const int token = first + j / 2 * 8 + thread_ % 4 * 2 + j % 2, at = first / 2 + j / 2 * 4 + j % 2;
        fragment.slot = info_.slots[token];
        fragment.routing_weight = info_.routing_weights[token];
#pragma unroll
        for (int i = 0; i < kVectorN; ++i) fragment.accum.at[i] = accum_[i / 2][at + i % 2 * 2];
        if constexpr (Format::kHasTokenScales) {
#pragma unroll
          for (int i = 0; i < kVectorN; ++i) fragment.accum.at[i] *= info_.token_scales[token];
        }
        visit(token, fragment);
#pragma unroll
        for (int i = 0; i < kVectorN; ++i) accum_[i / 2][at + i % 2 * 2] = fragment.accum.at[i];
      }
    }
  }

  template <class Visit>
  MQ_DEVICE void for_each_fragment(int n, Visit visit) {
    if (common_.n_idx >= n) return;
    for_each_token([&](int, const auto& fragment) { visit(fragment); });
  }

 private:
  TileInfo& info_;
  Accumulators& accum_;
  u32 thread_ = thread_index();
  AccumFragment<kVectorN> common_ = {};  // what all of this thread's fragments share
};

}  // namespace mq
