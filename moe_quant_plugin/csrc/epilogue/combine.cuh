// The epilogue of the experts' second GEMM, and of split-K: it stores each slot's weighted result as a partial.
//
// kernels/reduce_partials.cuh then adds them up. An unsorted call saves that launch: blocks count their arrivals for
// each token, and the one that brings the last partial reduces them all.
#pragma once
#include "epilogue/partials.cuh"

namespace mq {

template <class Partial>
struct CombineEpilogue : EpilogueBase {
  struct Params {
    Partials<Partial> partials;
    const float* routing_weights;  // [slot]; null if they multiplied the input, and with split-K
    int* counters;                 // [token][n_block], zero at the start; null unless the call is unsorted
  };

  static MQ_DEVICE const float* routing_weights(const Params& params) { return params.routing_weights; }

  template <class, class Results>
  static MQ_DEVICE void finish(const Params& params, Results& results, int n) {
    const Partials<Partial>& partials = params.partials;
    const auto partial_of = [](const auto& fragment) {
      auto partial = fragment.accum;
#pragma unroll
      for (int i = 0; i < sizeof partial / sizeof(float); ++i) {
        partial.at[i] = (fragment.scaled(i) + fragment.biases.at[i]) * fragment.routing_weight;
      }
      return partial;
    };
    if constexpr (Results::kIsSs && Partials<Partial>::kIsBf16) {
      const OutputRows rows = {static_cast<u16*>(partials.values), partials.stride};
      if (results.template try_wide_stores<BF16>(rows, partial_of)) return;
    }
    results.for_each_fragment(
        n, [&](const auto& fragment) { partials.store(fragment.slot, fragment.n_idx, partial_of(fragment)); });
  }

  template <class Results, class Scheduler>
  static MQ_DEVICE void end(const Params& params, Results& results, const Scheduler& scheduler, int n) {
    constexpr bool kIsBf16 = Partials<Partial>::kIsBf16;
    static_assert(!kIsBf16 || !Scheduler::kMayBeUnsorted, "BF16 partials are loaded through L1, so not in this kernel");
    static_assert(Results::kVectorN == 4, "Partials::reduce takes four columns");
    if (kIsBf16 || !params.counters) return;
    const Partials<Partial>& partials = params.partials;
    const auto is_served = [&](u32 slot) { return scheduler.is_served(slot); };
    // Each slot is replaced by its token if that now has all its partials, and else by -1.
    int* completed = results.factors.slots;
    sync_block();  // so that each arrival below publishes all of the block's stores
#pragma unroll 1
    for (int i = thread_index(); i < results.valid_m; i += Results::kThreads) {
      const u32 token = completed[i] / partials.per_token, n_blocks = (n + Results::kBlockN - 1) / Results::kBlockN;
      const int earlier = atomic_arrive(params.counters + token * n_blocks + results.n_block);
      completed[i] = earlier + 1 == scheduler.count_served(token * partials.per_token, partials.per_token) ? token : -1;
    }
    sync_block();
    results.distribute(n, [&](int i, int, int n_idx) {
      if (completed[i] >= 0) partials.template reduce<typename Results::T>(completed[i], n_idx, n, is_served);
    });
  }
};

}  // namespace mq
