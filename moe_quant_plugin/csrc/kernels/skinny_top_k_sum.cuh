// The experts' second GEMM for a few tokens, with the top-k sum inside the block.
//
// A block takes one token, and its warps take that token's experts. So there are no partials in global memory, and no
// counters. An expert that two tokens chose is read twice, but at about the same time, and so from L2.
#pragma once
#include "dequant/int4_by_fma.cuh"
#include "epilogue/epilogue.cuh"
#include "mainloop/sm80/skinny_mainloop.cuh"
#include "ptx/pdl.cuh"
#include "scheduler/routing.cuh"

namespace mq {

// This kernel is its own scheduler and epilogue. These two only give its parameters the shape of the other GEMMs'.
struct ByTokenScheduler {
  struct Params {
    Routing routing;  // with a top-k of at most the block's warps
  };
};

struct TopKSumEpilogue {
  struct Params {
    u16* out;                      // [token][n]
    const float* routing_weights;  // [slot]; null if they multiplied the input
  };
};

template <class Format, class Tile>
struct SkinnyTopKSum {
  using Mainloop = SkinnyMainloop<Format, Tile>;
  using Pair = typename Mainloop::Pair;
  using Params = GemmParams<ByTokenScheduler, TopKSumEpilogue>;
  using T = typename Format::Activation;
  static constexpr int kThreads = Tile::kThreads, kSmemBytes = Mainloop::kSmemBytes;
  static_assert(Tile::kBlockM == 1, "a block takes one token");
  static_assert(kHasCpAsync || kSmemBytes <= 64 * 1024, "Turing's shared memory");

  static MQ_DEVICE void run(const Params& params) {
    const Weights& weights = params.weights;
    const Routing& routing = params.scheduler.routing;
    const u32 tokens = grid_x() / params.n_blocks, token = block_x() % tokens;

    // Each choice gets the same number of warps, which share its K. Any that are left over add zeros.
    const u32 warp = Mainloop::warp(), parts = Tile::kWarps / routing.top_k, part = warp / routing.top_k;
    const u32 slot = token * routing.top_k + warp % routing.top_k;
    Mainloop mainloop(weights, params.input, block_x() / tokens * Tile::kTilesN, part, parts);

    // All but the hidden activations may be read before the PDL wait, by rule 2 of ptx/pdl.cuh.
    const int expert = part < parts ? routing.expert_of(slot) : -1;
    Pair scales[Tile::kTilesN] = {}, biases[Tile::kTilesN] = {};
    float routing_weight = 1;
    if (expert >= 0) {
      mainloop.set_expert(expert);
#pragma unroll
      for (int index = 0; index < Tile::kStages; ++index) mainloop.start_weights(index);
      mainloop.set_tokens(1, [&](int) { return slot; });
      if (params.epilogue.routing_weights) routing_weight = params.epilogue.routing_weights[slot];
#pragma unroll
      for (int i = 0; i < 2 * Tile::kTilesN; ++i) {
        const u32 n_idx = mainloop.n_idx_of_pair(i / 2 * 8 + Mainloop::lane() / 4) + i % 2;
        const i64 channel = weights.channel<false>(expert, n_idx);
        scales[i / 2].at[i % 2] = weights.row_scales && channel >= 0 ? weights.row_scales[channel] : 1.0f;
        biases[i / 2].at[i % 2] = part == 0 ? weights.bias_of<T>(channel) : 0.0f;
      }
    }
    pdl_wait();
    pdl_launch_dependents();

    if (expert >= 0) {
#pragma unroll
      for (int index = 0; index < Tile::kStages; ++index) mainloop.start_tokens(index);
      mainloop.run();
    }
    mainloop.collect([&](int tile, Pair results) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const float scale = scales[tile].at[i] * Format::kResultScale;
        results.at[i] = (results.at[i] * scale + biases[tile].at[i]) * routing_weight;
      }
      return results;
    });
    const u32 pair = thread_index(), n_idx = mainloop.n_idx_of_pair(pair);
    if (pair >= Mainloop::kPairs || n_idx >= weights.n) return;
    store_values<T, false>(params.epilogue.out, weights.n, token, n_idx, Mainloop::total(0, pair));
  }
};

}  // namespace mq
