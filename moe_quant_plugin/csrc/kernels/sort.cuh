// Lists the slots by expert, and cuts each expert's into runs of a tile. Block e serves expert e, and needs no other
// block's result: it counts the slots of all experts itself.
//
// The order within an expert varies from call to call. No result does, as the GEMMs treat all tokens of a tile alike.
#pragma once
#include "schedule/routing.cuh"

namespace mq {

struct SortSlots {
  struct Params {
    Routing routing;
    SlotLists lists;
    u32 tile;
    int most_runs;
  };
  static constexpr int kMaxExperts = 4096;

  struct Shared {
    int counts[kMaxExperts];
    int slots_before;
    int runs_before;
    int placed;
  };
  static constexpr int kThreads = 1024, kSharedBytes = sizeof(Shared);

  static MQ_DEVICE void run(const Params& params) {
    const Routing& routing = params.routing;
    const int expert = block_x();
    Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
#pragma unroll 1
    for (int i = thread_index(); i <= expert; i += kThreads) shared.counts[i] = 0;
    if (thread_index() == 0) shared.slots_before = shared.runs_before = shared.placed = 0;
    wait_for_previous_kernel();
    release_next_kernel();
    sync_block();

    int own = 0;
    each_slot(routing, [&](int, int chosen) {
      if (static_cast<u32>(chosen) <= expert) add_shared(shared.counts + chosen, 1);
      own += chosen == expert;
    });
    int place = own ? add_shared(&shared.placed, own) : 0;
    sync_block();
#pragma unroll 1
    for (int i = thread_index(); i < expert; i += kThreads) {
      add_shared(&shared.slots_before, shared.counts[i]);
      add_shared(&shared.runs_before, (shared.counts[i] + params.tile - 1) / params.tile);
    }
    sync_block();

    const int first = shared.slots_before, count = shared.counts[expert];
    if (own) {
      each_slot(routing, [&](int slot, int chosen) {
        if (chosen == expert) params.lists.sorted[first + place++] = slot;
      });
    }

    // The last block also empties the unused entries.
    const bool is_last = expert == routing.experts - 1;
    const int begin = shared.runs_before, end = begin + (count + params.tile - 1) / params.tile;
    if (is_last && thread_index() == 0) *params.lists.run_count = end;
#pragma unroll 1
    for (int i = begin + thread_index(); i < (is_last ? params.most_runs : end); i += kThreads) {
      const int done = (i - begin) * params.tile, left = i < end ? count - done : 0;
      params.lists.runs[i] = {expert, first + done, left < params.tile ? left : static_cast<int>(params.tile)};
    }
  }

 private:
  template <class Visit>
  static MQ_DEVICE void each_slot(const Routing& routing, Visit visit) {
    constexpr int kInFlight = 8;
#pragma unroll 1
    for (int first = thread_index(); first < routing.slots; first += kInFlight * kThreads) {
      int ids[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        ids[i] = first + i * kThreads < routing.slots ? routing.ids[first + i * kThreads] : -1;
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) ids[i] = routing.local(ids[i]);
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) visit(first + i * kThreads, ids[i]);
    }
  }
};

}  // namespace mq
