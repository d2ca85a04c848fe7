// Offers the SS main loop's accumulators to an epilogue, straight from registers. A thread has two tokens for each
// wgmma along M, and eight fragments of four rows for each token.
#pragma once
#include "epilogue/epilogue.cuh"
#include "mainloop/sm90/shared_storage.cuh"

namespace mq {

template <class Format_, class Tile, int kMmasM>
class SsResults {
 public:
  using Format = Format_;
  using T = typename Format::Activation;
  using TileInfo = typename SharedStorage<Format, Tile>::TileInfo;
  static constexpr int kBlockN = Tile::kBlockN, kThreads = Tile::kConsumers;
  static constexpr int kOwnTokens = 2 * kMmasM, kFragmentsPerToken = 8;
  static constexpr bool kIsSs = true;
  static_assert(Format::kResultScale == 1.0f, "it is not applied here");

  MQ_DEVICE SsResults(float (&accum)[kMmasM][64], TileInfo& info) : info_(info), accum_(accum) {
    u32 thread = thread_index();
    fence_operand(thread);  // or what follows from it would be computed before the main loop, and take its registers
    token_ = Tile::first_token(thread / 128 - 1) + Tile::own_token(thread);
    n_offset_ = 64 * Tile::first_panel(thread / 128 - 1) + thread % 4 * 4;
  }

  MQ_DEVICE int* amax(int block) { return info_.amax[block]; }
  MQ_DEVICE int token(int own) const { return token_ + own / 2 * 64 + own % 2 * 8; }

  // Fragment `index` of this thread's token `own`. Fragments lie 16 rows apart.
  MQ_DEVICE AccumFragment<4> fragment(int own, int index) const {
    const auto at = [&](const float* values) {
      return *reinterpret_cast<const Quad*>(values + n_offset_ + 16 * index);
    };
    AccumFragment<4> fragment = {{},
                                 at(info_.scales),
                                 at(info_.biases),
                                 info_.routing_weights[token(own)],
                                 info_.slots[token(own)],
                                 info_.first_n_idx + n_offset_ + 16 * index};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      fragment.accum.at[i] = accum_[own / 2][index / 2 * 16 + 4 * i + own % 2 * 2 + index % 2];
      if constexpr (Format::kHasTokenScales) fragment.accum.at[i] *= info_.token_scales[token(own)];
    }
    return fragment;
  }

  template <class Visit>
  MQ_DEVICE void for_each_fragment(int n, Visit visit) const {
#pragma unroll
    for (int i = 0; i < kOwnTokens * kFragmentsPerToken; ++i) {
      AccumFragment<4> own = fragment(i % kOwnTokens, i / kOwnTokens);
      if (own.n_idx >= n) own.slot = -1;
      visit(own);
    }
  }

 private:
  TileInfo& info_;
  float (&accum_)[kMmasM][64];
  int token_, n_offset_;
};

}  // namespace mq
