// Adds up each token's terms: those of its experts in a sorted call, or those of schedule/split.cuh.
// Block (x, y) takes piece y of token x.
#pragma once
#include "epilogue/terms.cuh"
#include "schedule/routing.cuh"

namespace mq {

template <class T, bool kNarrow = false>
struct SumTerms {
  struct Params {
    Routing routing;  // without ids, all terms count
    Terms terms;
    int rows;
  };
  static constexpr int kThreads = 128, kSharedBytes = 64;  // a byte for each of a token's slots

  static MQ_DEVICE void run(const Params& params) {
    const u32 token = block_x(), first = token * params.terms.top_k;
    u8* is_served = shared_memory();
    // The routing was complete before the first GEMM began.
    if (thread_index() < params.terms.top_k) {
      is_served[thread_index()] = !params.routing.ids || params.routing.expert_of(first + thread_index()) >= 0;
    }
    sync_block();
    wait_for_previous_kernel();
    release_next_kernel();
    const int column = (block_y() * kThreads + thread_index()) * 4;
    if (column >= params.rows) return;
    const auto counts = [&](u32 slot) { return is_served[slot - first]; };
    params.terms.template add_up<T, kNarrow>(token, column, params.rows, counts);
  }
};

}  // namespace mq
