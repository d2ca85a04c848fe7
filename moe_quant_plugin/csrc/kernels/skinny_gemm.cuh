// The GEMM on the skinny main loop, for a linear layer. The warps of a block share K.
//
// Such a call takes a few microseconds, so what counts is how few instructions lie between the PDL wait and the first
// loads, and between the last MMA and the stores.
#pragma once
#include "dequant/int4_by_fma.cuh"
#include "epilogue/store.cuh"
#include "mainloop/sm80/skinny_mainloop.cuh"
#include "ptx/pdl.cuh"
#include "scheduler/dense.cuh"

namespace mq {

template <class Format, class Tile>
struct SkinnyGemm {
  using Scheduler = DenseScheduler<Tile::kBlockM, Tile::kThreads>;
  using Epilogue = StoreEpilogue;
  using Mainloop = SkinnyMainloop<Format, Tile>;
  using Params = GemmParams<Scheduler, Epilogue>;
  using T = typename Format::Activation;
  static constexpr int kThreads = Tile::kThreads, kSmemBytes = Mainloop::kSmemBytes;
  static constexpr int kPairs = Mainloop::kPairs;
  static_assert(kHasCpAsync || kSmemBytes <= 64 * 1024, "Turing's shared memory");

  static MQ_DEVICE void run(const Params& params) {
    const Weights& weights = params.weights;
    const u32 m_block = block_x() / params.n_blocks, first_tile = block_x() % params.n_blocks * Tile::kTilesN;
    Mainloop mainloop(weights, params.input, first_tile, Mainloop::warp(), Tile::kWarps);
    prefetch_weights<Format, Tile::kTilesN, kThreads>(weights, 0, first_tile, {0, params.prefetch_chunks},
                                                      evict_first());
    pdl_wait();
    const Scheduler work(params.scheduler, m_block, /*smem=*/nullptr);
    pdl_launch_dependents();

    mainloop.set_expert(work.expert);
#pragma unroll
    for (int index = 0; index < Tile::kStages; ++index) {
      mainloop.start_weights(index);
      if (index == 0) mainloop.set_tokens(work.count, [&](int token) { return work.slot(token); });
      mainloop.start_tokens(index);
    }

    // A thread stores one pair of rows. It loads their factors now, so that the main loop hides the latency.
    const u32 pair = thread_index() % kPairs, first_token = thread_index() / kPairs;
    const int n_idx = mainloop.n_idx_of_pair(pair);
    float scales[2] = {1, 1};
    u32 biases[2] = {};
    if (first_token < work.count) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const i64 channel = weights.channel<Epilogue::kGated>(work.expert, n_idx + i);
        if (weights.row_scales && channel >= 0) scales[i] = weights.row_scales[channel];
        if (weights.bias && channel >= 0) biases[i] = weights.bias[channel];
      }
    }
    mainloop.run();
    mainloop.collect([](int, auto results) { return results; });
    if (n_idx >= weights.n) return;

    AccumFragment<2> fragment;
    fragment.n_idx = n_idx;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      fence_operand(scales[i]), fence_operand(biases[i]);
      fragment.scales.at[i] = scales[i] * Format::kResultScale;
      fragment.biases.at[i] = to_float<T>(biases[i]);
    }
#pragma unroll 1
    for (int token = first_token; token < work.count; token += kThreads / kPairs) {
      fragment.slot = work.slot(token);
      fragment.accum = Mainloop::total(token, pair);
      Epilogue::template store<T, false>(params.epilogue, fragment, weights.n);
    }
  }
};

}  // namespace mq
