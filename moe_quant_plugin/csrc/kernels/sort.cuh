// Lists the slots by expert, and cuts each expert's into runs of a tile. A block serves kExperts experts, and needs no
// other block's result: it counts the slots of all earlier experts itself.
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
  static constexpr int kMaxExperts = 4096, kExperts = 8;

  struct Shared {
    int counts[kMaxExperts];
    int next_slot[kExperts];  // where each of the block's experts puts it
  };
  static constexpr int kThreads = 1024, kSharedBytes = sizeof(Shared);

  static MQ_DEVICE u32 count_blocks(const Params& params) { return (params.routing.experts + kExperts - 1) / kExperts; }

  static MQ_DEVICE void run(const Params& params) {
    const Routing& routing = params.routing;
    const u32 first_expert = kExperts * block_x(), end_expert = first_expert + kExperts;
    Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
#pragma unroll 1
    for (u32 i = thread_index(); i < end_expert; i += kThreads) shared.counts[i] = 0;
    wait_for_previous_kernel();
    release_next_kernel();
    sync_block();
    each_slot(routing, [&](int, u32 chosen) {
      if (chosen < end_expert) add_shared(shared.counts + chosen, 1);
    });
    sync_block();

    const u32 warp = thread_index() / 32;
    if (warp < kExperts && first_expert + warp < routing.experts) {
      const int first = list_runs(params, shared.counts, first_expert + warp);
      if (thread_index() % 32 == 0) shared.next_slot[warp] = first;
    }
    sync_block();
    each_slot(routing, [&](int slot, u32 chosen) {
      const u32 own = chosen - first_expert;
      if (own < kExperts) params.lists.sorted[add_shared(shared.next_slot + own, 1)] = slot;
    });
  }

 private:
  // For a warp. Returns where the expert's slots begin.
  static MQ_DEVICE int list_runs(const Params& params, const int* counts, u32 expert) {
    const auto runs_of = [&](int count) -> int { return (count + params.tile - 1) / params.tile; };
    const u32 lane = thread_index() % 32;
    int begin = 0;
#pragma unroll 1
    for (u32 i = lane; i < expert; i += 32) begin += runs_of(counts[i]);
#pragma unroll
    for (u32 bit = 1; bit < 32; bit *= 2) begin += from_partner(begin, bit);

    // The last expert also empties the unused entries.
    const bool is_last = expert == params.routing.experts - 1;
    const int count = counts[expert], end = begin + runs_of(count), tile = params.tile;
    if (is_last && lane == 0) *params.lists.counters = {static_cast<u32>(end), 0};
#pragma unroll 1
    for (int i = begin + lane; i < (is_last ? params.most_runs : end); i += 32) {
      const int left = i < end ? count - (i - begin) * tile : 0;
      params.lists.runs[i] = {static_cast<int>(expert), left < tile ? left : tile};
    }
#pragma unroll 1
    for (int i = begin * tile + count + lane; i < end * tile; i += 32) params.lists.sorted[i] = -1;
    return begin * tile;
  }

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
