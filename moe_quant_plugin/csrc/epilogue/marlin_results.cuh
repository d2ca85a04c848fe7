// Offers the Marlin main loop's accumulators to an epilogue.
//
// They pass through shared memory if warps share K, whose partial results must be added, or if the tile has so few
// tokens that most threads would have nothing to store. Otherwise they come straight from registers.
#pragma once
#include "epilogue/epilogue.cuh"
#include "mainloop/sm80/warp_tile.cuh"

namespace mq {

template <class Format_, class Tile>
struct MarlinResults {
  using Format = Format_;
  using T = typename Format::Activation;
  static constexpr int kBlockN = Tile::kBlockN, kVectorN = Tile::kVectorN, kThreads = Tile::kThreads;
  static constexpr bool kThroughSmem = Tile::kWarpsK > 1 || Tile::kBlockM <= 16, kIsSs = false;
  static_assert(!(Format::kHasTokenScales && Tile::kFp16Accum), "they would share Factors::of_token[token][1]");

  using Values = Vector<float, kVectorN>;
  // [warp_k][token][vector]. One vector of padding in each row avoids bank conflicts.
  using SmemAccumulators = Values[Tile::kWarpsK][kThroughSmem ? Tile::kBlockM : 1][kBlockN / kVectorN + 1];

  // What the epilogue needs from global memory. It is loaded into shared memory while the first stages are in flight.
  struct alignas(16) Factors {
    float scales[kBlockN];
    float biases[kBlockN];
    // [0] is the token's routing weight. [1] is its scale or, with FP16 accumulators, 1 if those failed for it.
    float of_token[Tile::kBlockM][1 + (Format::kHasTokenScales || Tile::kFp16Accum)];
    // With block scales, two more rows follow the slots. They are `amax`, for epilogue/activate_quant.cuh.
    int slots[Tile::kBlockM * (Format::kHasBlockScales ? 3 : 1)];
  };

  WarpTile<Format, Tile>& warp_tile;
  SmemAccumulators& smem_accum;
  Factors& factors;
  int n_block;
  int valid_m;
  bool is_retry = false;

  template <bool kGated, class SlotOf>
  MQ_DEVICE void load_factors(const Weights& weights, const Input& input, int expert, const float* routing_weights,
                              SlotOf slot_of) {
#pragma unroll 1
    for (u32 i = thread_index(); i < kBlockN; i += kThreads) {
      const i64 channel = weights.channel<kGated>(expert, Tile::first_n_idx(n_block, i / kVectorN) + i % kVectorN);
      const float scale = weights.row_scales && channel >= 0 ? weights.row_scales[channel] : 1.0f;
      factors.biases[i] = weights.bias_of<T>(channel);
      factors.scales[i] = scale * Format::kResultScale;
    }
    // The last threads take the tokens, since the first ones have just taken the rows.
#pragma unroll 1
    for (int token = kThreads - 1 - thread_index(); token < valid_m; token += kThreads) {
      const int slot = factors.slots[token] = slot_of(token);
      factors.of_token[token][0] = routing_weights ? routing_weights[slot] : 1.0f;
      if constexpr (Format::kHasTokenScales) factors.of_token[token][1] = *input.first_scale(slot);
      if constexpr (Tile::kFp16Accum) factors.of_token[token][1] = 0;
      if constexpr (Format::kHasBlockScales) amax(0)[token] = amax(1)[token] = 0;
    }
  }

  MQ_DEVICE int* amax(int block) { return factors.slots + (1 + block) * Tile::kBlockM; }

  // Whether FP16 accumulation failed for any token. If so, from now on only those tokens' fragments are offered: which
  // tokens share a tile varies from call to call, so the retry must not change the others' bits.
  MQ_DEVICE bool needs_fp32_retry() {
    bool failed = false;
    warp_tile.for_each_fp16_failure(valid_m, [&](int token) {
      factors.of_token[token][1] = 1;
      failed = true;
    });
    return is_retry = sync_block_any(failed);
  }

  // Moves the accumulators to shared memory, if they go through it. There they overwrite the pipeline's stages.
  MQ_DEVICE void collect() {
    if constexpr (kThroughSmem) {
      sync_block();  // all warps have read the last stage
      warp_tile.for_each_vector(
          [&](int warp_k, int token, int vector, const Values& values) { smem_accum[warp_k][token][vector] = values; });
      sync_block();
    }
  }

  // Shares the block's results out among all threads, as visit(token, vector, n_idx), so that stores coalesce.
  template <class Visit>
  MQ_DEVICE void distribute(int n, Visit visit) const {
    constexpr u32 kVectors = kBlockN / kVectorN;
    static_assert(kThreads % kVectors == 0, "a thread has the same rows for all its tokens");
    const int vector = thread_index() % kVectors, n_idx = Tile::first_n_idx(n_block, vector);
    if (n_idx >= n) return;
#pragma unroll 1
    for (int token = thread_index() / kVectors; token < valid_m; token += kThreads / kVectors) {
      visit(token, vector, n_idx);
    }
  }

  // The interface of RsResults::for_each_token.
  template <class Visit>
  MQ_DEVICE void for_each_token(Visit visit) {
    static_assert(!kThroughSmem, "changes are written back to registers");
    static_assert(!Format::kHasTokenScales, "each pass would apply them again");
    static_assert(Tile::kWarpTilesM % 2 == 0, "the calls come in fours");
    warp_tile.template for_each_vector<true>([&](int, int token, int vector, Values& values) {
      auto own = fragment(token, vector, values);
      if (token >= valid_m) own.slot = -1;
      visit(token, own);
      values = own.accum;
    });
  }

  template <class Visit>
  MQ_DEVICE void for_each_fragment(int n, Visit visit) const {
    const auto offer = [&](int token, int vector, const Values& values) {
      if (!is_retry || factors.of_token[token][Tile::kFp16Accum]) visit(fragment(token, vector, values));
    };
    if constexpr (kThroughSmem) {
      distribute(n, [&](int token, int vector, int) {
        Values total = smem_accum[0][token][vector];
#pragma unroll
        for (int warp_k = 1; warp_k < Tile::kWarpsK; ++warp_k) {  // in a fixed order, so that results repeat
          const Values more = smem_accum[warp_k][token][vector];
#pragma unroll
          for (int i = 0; i < kVectorN; ++i) total.at[i] += more.at[i];
        }
        offer(token, vector, total);
      });
    } else {
      warp_tile.for_each_vector([&](int, int token, int vector, const Values& values) {
        if (token < valid_m && Tile::first_n_idx(n_block, vector) < n) offer(token, vector, values);
      });
    }
  }

  MQ_DEVICE AccumFragment<kVectorN> fragment(int token, int vector, Values accum) const {
    if constexpr (Format::kHasTokenScales) {
#pragma unroll
      for (int i = 0; i < kVectorN; ++i) accum.at[i] *= factors.of_token[token][1];
    }
    const auto at = [&](const float* values) { return reinterpret_cast<const Values*>(values)[vector]; };
    const int n_idx = Tile::first_n_idx(n_block, vector);
    return {accum, at(factors.scales), at(factors.biases), factors.of_token[token][0], factors.slots[token], n_idx};
  }
};

}  // namespace mq
