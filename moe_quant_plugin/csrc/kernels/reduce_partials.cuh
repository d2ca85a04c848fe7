// Adds up each token's partials: the top-k sum of a sorted MoE call, or the reduction of split-K.
// Block (x, y) takes token x, and 4 * kThreads columns of it.
#pragma once
#include "epilogue/partials.cuh"
#include "ptx/pdl.cuh"
#include "scheduler/routing.cuh"

namespace mq {

template <class T, class Partial>
struct ReducePartials {
  struct Params {
    Routing routing;  // without ids, every slot has a partial
    Partials<Partial> partials;
    int n;
  };
  static constexpr int kMaxTopK = 64;  // MAX_TOP_K in formats/limits.py
  static constexpr int kThreads = 128, kSmemBytes = kMaxTopK;
  static_assert(kMaxTopK <= kThreads, "a thread looks up one slot");

  static MQ_DEVICE void run(const Params& params) {
    const u32 token = block_x(), first = token * params.partials.per_token;
    u8* is_served = dynamic_smem();
    // The ids may be read before the PDL wait, since the GEMMs before this kernel have waited for them.
    if (thread_index() < params.partials.per_token) {
      is_served[thread_index()] = !params.routing.ids || params.routing.expert_of(first + thread_index()) >= 0;
    }
    sync_block();
    pdl_wait();
    pdl_launch_dependents();
    const int n_idx = (block_y() * kThreads + thread_index()) * 4;
    if (n_idx >= params.n) return;
    const auto has_partial = [&](u32 slot) { return is_served[slot - first]; };
    params.partials.template reduce<T>(token, n_idx, params.n, has_partial);
  }
};

}  // namespace mq
