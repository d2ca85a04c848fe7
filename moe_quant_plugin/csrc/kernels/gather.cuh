// Puts activations into the column order of packed weights that have their own. Block x takes slot x.
#pragma once
#include "schedule/routing.cuh"

namespace mq {

struct GatherColumns {
  struct Params {
    Routing routing;  // without ids, each expert has `slots` consecutive slots
    const u16* x;
    const int* columns;  // [expert][depth]; -1 for padding
    u16* out;            // [slot][depth]
    i64 stride;
    int depth;
    u32 slots_per_row;
  };
  static constexpr int kThreads = 256, kSharedBytes = 0;

  static MQ_DEVICE void run(const Params& params) {
    wait_for_previous_kernel();
    release_next_kernel();
    const u32 slot = block_x();
    const i64 expert =
        params.routing.ids ? params.routing.expert_of(slot) : static_cast<int>(slot) / params.routing.slots;
    if (expert < 0) return;
    const u16* row = params.x + slot / params.slots_per_row * params.stride;
    const int* columns = params.columns + expert * params.depth;
    u16* out = params.out + static_cast<i64>(slot) * params.depth;
#pragma unroll 8
    for (int i = thread_index(); i < params.depth; i += kThreads) out[i] = columns[i] < 0 ? 0 : row[columns[i]];
  }
};

}  // namespace mq
