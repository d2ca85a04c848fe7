// Permutes the columns of activations to match weights that are in activation order, or otherwise gathered: see
// formats/columns.py. Each expert has its own order, so the result has a row for each slot. Block x takes slot x.
#pragma once
#include "ptx/pdl.cuh"
#include "scheduler/routing.cuh"

namespace mq {

struct GatherColumns {
  struct Params {
    Routing routing;  // without ids, each expert has `slots` consecutive slots
    const u16* x;
    const int* columns;  // [expert][padded_k]; -1 for padding
    u16* out;            // [slot][padded_k]
    i64 x_stride;
    int padded_k;
    u32 slots_per_row;
  };
  static constexpr int kThreads = 256, kSmemBytes = 0;

  static MQ_DEVICE void run(const Params& params) {
    pdl_wait();
    pdl_launch_dependents();
    const u32 slot = block_x();
    const i64 expert =
        params.routing.ids ? params.routing.expert_of(slot) : static_cast<int>(slot) / params.routing.slots;
    if (expert < 0) return;
    const u16* row = params.x + slot / params.slots_per_row * params.x_stride;
    const int* columns = params.columns + expert * params.padded_k;
    u16* out = params.out + static_cast<i64>(slot) * params.padded_k;
#pragma unroll 8
    for (int i = thread_index(); i < params.padded_k; i += kThreads) out[i] = columns[i] < 0 ? 0 : row[columns[i]];
  }
};

}  // namespace mq
