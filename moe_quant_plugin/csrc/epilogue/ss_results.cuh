// Offers the SS main loop's accumulators to an epilogue, straight from registers. A thread has two tokens for each
// wgmma along M, and a fragment of four rows in every 16 for each token.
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
  static constexpr int kOwnTokens = 2 * kMmasM, kFragmentsPerToken = Tile::kMmaN / 16;
  static constexpr bool kIsSs = true;
  static_assert(Format::kResultScale == 1.0f, "it is not applied here");

  MQ_DEVICE SsResults(float (&accum)[kMmasM][Tile::kMmaN / 2], TileInfo& info) : info_(info), accum_(accum) {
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

  // Rounds values_of(fragment) to Output and stores it, if `rows` are whole 16-byte vectors; says whether they are.
  //
  // A token's four lanes hold only 32 bytes of a fragment, and L2 takes such stores slowly. So neighbouring lanes swap
  // halves of two fragments, and each then stores 16 bytes of one.
  template <class Output, class ValuesOf>
  MQ_DEVICE bool try_wide_stores(const OutputRows& rows, ValuesOf values_of) const {
    if (rows.width % 8 || reinterpret_cast<u64>(rows.matrix) % 16) return false;
    const bool is_odd = n_offset_ & 4;
#pragma unroll
    for (int i = 0; i < kOwnTokens * kFragmentsPerToken / 2; ++i) {
      const int own = i % kOwnTokens, index = i / kOwnTokens * 2;
      const AccumFragment<4> first = fragment(own, index);
      const auto near = round_to_pairs<Output>(values_of(first));
      const auto far = round_to_pairs<Output>(values_of(fragment(own, index + 1)));
      Vector<u32, 4> words;
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        const u32 received = shfl_xor(is_odd ? near.at[j] : far.at[j], 1);
        words.at[j] = is_odd ? received : near.at[j];
        words.at[2 + j] = is_odd ? far.at[j] : received;
      }
      const int column = first.n_idx + is_odd * (16 - 4);
      store_if(first.slot >= 0 && column < rows.width, element_at(rows.matrix, rows.width, first.slot, column), words);
    }
    return true;
  }

 private:
  TileInfo& info_;
  float (&accum_)[kMmasM][Tile::kMmaN / 2];
  int token_, n_offset_;
};

}  // namespace mq
