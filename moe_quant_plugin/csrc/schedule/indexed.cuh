// The slots that the router sent to one expert, wherever their rows lie. See schedule/dense.cuh for the interface.
//
// Up to kMaxUnsorted slots, each block finds its own in the router's ids, which saves a launch. Beyond that,
// and for tiles of more than 16 tokens, kernels/sort.cuh lists them first.
#pragma once
#include "ptx/arithmetic.cuh"
#include "schedule/routing.cuh"
#include "schedule/run.cuh"

namespace mq {

template <int kTokens, int kThreads>
struct Indexed {
  struct Params {
    Routing routing;
    SlotLists lists;  // null if unsorted
  };
  static constexpr int kMaxUnsorted = 128;
  static constexpr bool kMayExceedTile = kTokens <= 16;  // only unsorted slots can
  static constexpr bool kIsKnownEarly = true, kRowsAreConsecutive = false, kDrawsTurns = true;

  struct Shared {
    int slots[kMaxUnsorted];
    u32 mine[kMaxUnsorted / 32];  // a bit a slot, like the next
    u32 served[kMaxUnsorted / 32];
  };
  static constexpr int kSharedBytes = sizeof(Shared);

  int expert;
  int count;

  MQ_DEVICE Indexed(const Params& params, int item, u8* memory) : shared_(*reinterpret_cast<Shared*>(memory)) {
    if (!kMayExceedTile || params.lists.sorted) {
      read_run(params, item);
    } else {
      search(params.routing, item);
    }
    sync_block();
  }

  MQ_DEVICE int slot(int index) const { return shared_.slots[index]; }

  // Whether any expert here serves this slot. Known only when unsorted.
  MQ_DEVICE bool is_served(u32 slot) const { return shared_.served[slot / 32] >> slot % 32 & 1; }

  MQ_DEVICE int count_served(u32 first, u32 slots) const {
    int served = 0;
#pragma unroll 1
    for (u32 word = first / 32; 32 * word < first + slots; ++word) {
      u32 bits = shared_.served[word];
      if (32 * word < first) bits &= ~0u << first % 32;
      if (32 * word + 32 > first + slots) bits &= ~(~0u << (first + slots) % 32);
      served += count_bits(bits);
    }
    return served;
  }

  static MQ_DEVICE u32 count_items(const Params& params) { return params.lists.counters->runs; }
  static MQ_DEVICE u32* turn_counter(const Params& params) { return &params.lists.counters->turns; }

  template <class Visit>
  static MQ_DEVICE void each_run(const Params& params, u32 item, Visit visit) {
    const SlotRun run = params.lists.runs[item];
    visit(Run{run.expert, run.count}, [&](int token) { return params.lists.sorted[item * kTokens + token]; });
  }

 private:
  MQ_DEVICE void read_run(const Params& params, int item) {
    expert = load_fresh(&params.lists.runs[item].expert);
    count = load_fresh(&params.lists.runs[item].count);
    static_assert(kTokens <= kThreads);
    const u32 token = thread_index();
    if (token < kTokens) shared_.slots[token] = load_fresh(params.lists.sorted + item * kTokens + token);
  }

  // There is an item for each expert or, if they are fewer, for each slot. Then an expert's first slot takes them all.
  MQ_DEVICE void search(const Routing& routing, int item) {
    const u32 lane = thread_index() % 32, words = (routing.slots + 31) / 32;
    const bool by_slot = routing.slots < routing.experts;
    const int item_id = by_slot ? load_fresh(routing.ids + item) : 0;
    const int own_id = thread_index() < routing.slots ? load_fresh(routing.ids + thread_index()) : -1;
    expert = by_slot ? routing.local(item_id) : item;
#pragma unroll 1
    for (u32 slot = thread_index(); slot < 32 * words; slot += kThreads) {
      const int chosen = slot < kThreads ? routing.local(own_id) : slot < routing.slots ? routing.expert_of(slot) : -1;
      const u32 served = ballot(chosen >= 0), mine = ballot(chosen == expert);
      if (lane == 0) {
        shared_.served[slot / 32] = served;
        shared_.mine[slot / 32] = mine & served;
      }
    }
    sync_block();

    count = 0;
    bool is_first = true;
#pragma unroll 1
    for (u32 word = 0; word < words; ++word) {
      const u32 mine = shared_.mine[word];
      if (by_slot && word == item / 32) is_first = count == 0 && (mine & ((1u << item % 32) - 1)) == 0;
      if (thread_index() < 32 && (mine >> lane & 1)) {
        shared_.slots[count + count_bits(mine & ((1u << lane) - 1))] = 32 * word + lane;
      }
      count += count_bits(mine);
    }
    if (!is_first) count = 0;
  }

  Shared& shared_;
};

}  // namespace mq
