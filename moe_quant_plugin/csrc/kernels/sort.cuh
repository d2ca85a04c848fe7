// Lists the slots by expert, and cuts each expert's into runs of a tile. Block e serves expert e, and needs no other
// block's result: it counts the slots of all lower experts itself.
//
// The order within an expert varies from call to call. No result does, as the GEMMs treat all tokens of a tile alike.
#pragma once
#include "schedule/routing.cuh"

namespace mq {

struct SortSlots {
  struct Params {
    Routing routing;
    int* sorted;
    SlotRun* runs;  // slots / tile + experts of them
    u32 tile;
  };
  static constexpr int kThreads = 1024, kSharedBytes = 8;

  static MQ_DEVICE void run(const Params& params) {
    const Routing& routing = params.routing;
    const int expert = block_x();
    int* totals = reinterpret_cast<int*>(shared_memory());
    if (thread_index() < 2) totals[thread_index()] = 0;
    wait_for_previous_kernel();
    release_next_kernel();
    sync_block();

    int lower = 0, own = 0;
    each_slot(routing, [&](int, int chosen) {
      lower += static_cast<u32>(chosen) < expert;
      own += chosen == expert;
    });
    add_shared(totals, lower);
    int place = own ? add_shared(totals + 1, own) : 0;
    sync_block();

    const int first = totals[0], count = totals[1];
    if (own) {
      each_slot(routing, [&](int slot, int chosen) {
        if (chosen == expert) params.sorted[first + place++] = slot;
      });
    }

    // One spare run an expert makes room for its last, short one.
    const int begin = first / params.tile + expert;
    const int end = (expert == routing.experts - 1 ? routing.slots : first + count) / params.tile + expert + 1;
    for (int i = thread_index(); i < end - begin; i += kThreads) {
      const int done = i * params.tile, left = count > done ? count - done : 0;
      params.runs[begin + i] = {expert, first + done, left < params.tile ? left : static_cast<int>(params.tile)};
    }
  }

 private:
  template <class Visit>
  static MQ_DEVICE void each_slot(const Routing& routing, Visit visit) {
    constexpr int kInFlight = 16;
    for (int first = thread_index(); first < routing.slots; first += kInFlight * kThreads) {
      int ids[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) ids[i] = first + i * kThreads < routing.slots ? routing.ids[first + i * kThreads] : -1;
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) ids[i] = routing.local(ids[i]);
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) visit(first + i * kThreads, ids[i]);
    }
  }
};

}  // namespace mq
