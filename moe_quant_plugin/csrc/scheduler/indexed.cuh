// The scheduler of routed experts. An M block is slots that chose the same expert, wherever their rows lie.
//
// In a small call, each block searches the router's ids for its own slots, which saves the launch of a sort. In a
// larger one, kernels/sort_slots.cuh has listed them. must_sort in kernels/plans.py decides, by the two limits below.
#pragma once
#include "ptx/arithmetic.cuh"
#include "scheduler/routing.cuh"
#include "scheduler/work_tile.cuh"

namespace mq {

constexpr int kMaxUnsortedSlots = 128, kMaxUnsortedBlockM = 16;

template <int kBlockM, int kThreads>
struct IndexedScheduler : SchedulerTraits {
  static_assert(kBlockM <= kThreads && kBlockM <= kMaxUnsortedSlots, "a thread loads one slot into Smem::slots");
  static_assert(kThreads % 32 == 0, "whole warps vote on the ids");

  struct Params {
    Routing routing;
    SortedSlots sorted;  // null in an unsorted call
    u32 late_m_blocks;   // the second GEMM may begin all others while the first still runs; see scheduler/work_tile.cuh
  };
  struct Smem {
    int slots[kMaxUnsortedSlots];
    u32 mine[kMaxUnsortedSlots / 32];    // a bit for each slot: it chose this block's expert
    u32 served[kMaxUnsortedSlots / 32];  // it chose any expert on this device
  };
  static constexpr int kSmemBytes = sizeof(Smem);
  static constexpr bool kMayBeUnsorted = kBlockM <= kMaxUnsortedBlockM;
  static constexpr bool kMayExceedBlockM = kMayBeUnsorted;  // one block then takes all of an expert's slots
  static constexpr bool kRowsAreConsecutive = false, kIsDynamic = true, kOverlapsGemms = true;

  int expert;
  int count;
  bool is_early = false;

  MQ_DEVICE IndexedScheduler(const Params& params, int m_block, u8* smem) : smem_(*reinterpret_cast<Smem*>(smem)) {
    if (!kMayBeUnsorted || params.sorted.slots) {
      load_sorted(params, m_block);
    } else {
      search(params.routing, m_block);
    }
    sync_block();
  }

  MQ_DEVICE int slot(int index) const { return smem_.slots[index]; }

  // Whether an expert on this device serves this slot. This and count_served are valid only in an unsorted call.
  MQ_DEVICE bool is_served(u32 slot) const { return smem_.served[slot / 32] >> slot % 32 & 1; }

  MQ_DEVICE int count_served(u32 first, u32 slots) const {
    int served = 0;
#pragma unroll 1
    for (u32 word = first / 32; 32 * word < first + slots; ++word) {
      u32 bits = smem_.served[word];
      if (32 * word < first) bits &= ~0u << first % 32;
      if (32 * word + 32 > first + slots) bits &= ~(~0u << (first + slots) % 32);
      served += count_bits(bits);
    }
    return served;
  }

  static MQ_DEVICE u32 count_m_blocks(const Params& params) {
    static_assert(!kMayBeUnsorted, "WgmmaGemm reads only sorted slots");
    return params.sorted.counters->m_blocks;
  }

  static MQ_DEVICE u32* tile_counter(const Params& params, RoutingState routing) {
    return params.sorted.counters->next_tile + (routing == RoutingState::kSettled);
  }

  static MQ_DEVICE u32 count_early(const Params& params, u32 m_blocks) {
    return m_blocks > params.late_m_blocks ? m_blocks - params.late_m_blocks : 0;
  }

  template <class Visit>
  static MQ_DEVICE void for_each_tile(const Params& params, u32 m_block, Visit visit) {
    const MBlock block = params.sorted.m_blocks[m_block];
    const auto slot_of = [&](int token) { return params.sorted.slots[m_block * kBlockM + token]; };
    WorkTile tile = {block.expert, block.count, block.first_row};
    tile.is_only_m_block = block.is_only;
    visit(tile, slot_of);
  }

 private:
  MQ_DEVICE void load_sorted(const Params& params, int m_block) {
    expert = load_cg(&params.sorted.m_blocks[m_block].expert);
    count = load_cg(&params.sorted.m_blocks[m_block].count);
    is_early = m_block < count_early(params, load_cg(&params.sorted.counters->m_blocks));
    const u32 token = thread_index();
    if (token < kBlockM) smem_.slots[token] = load_cg(params.sorted.slots + m_block * kBlockM + token);
  }

  // The grid has an M block for each expert or, if there are fewer slots than experts, for each slot. In that case the
  // block of an expert's first slot takes all its slots, and the blocks of the others get none.
  MQ_DEVICE void search(const Routing& routing, int m_block) {
    const u32 lane = thread_index() % 32, words = (routing.slots + 31) / 32;
    const bool by_slot = routing.slots < routing.experts;
    const int block_id = by_slot ? load_cg(routing.ids + m_block) : 0;
    const int own_id = thread_index() < routing.slots ? load_cg(routing.ids + thread_index()) : -1;
    expert = by_slot ? routing.local(block_id) : m_block;
#pragma unroll 1
    for (u32 slot = thread_index(); slot < 32 * words; slot += kThreads) {
      const int chosen = slot < kThreads ? routing.local(own_id) : slot < routing.slots ? routing.expert_of(slot) : -1;
      const u32 served = ballot(chosen >= 0), mine = ballot(chosen == expert);
      if (lane == 0) {
        smem_.served[slot / 32] = served;
        smem_.mine[slot / 32] = mine & served;
      }
    }
    sync_block();

    // The first warp compacts the bits into a list.
    count = 0;
    bool is_first = true;
#pragma unroll 1
    for (u32 word = 0; word < words; ++word) {
      const u32 mine = smem_.mine[word];
      if (by_slot && word == m_block / 32) is_first = count == 0 && (mine & ((1u << m_block % 32) - 1)) == 0;
      if (thread_index() < 32 && (mine >> lane & 1)) {
        smem_.slots[count + count_bits(mine & ((1u << lane) - 1))] = 32 * word + lane;
      }
      count += count_bits(mine);
    }
    if (!is_first) count = 0;
  }

  Smem& smem_;
};

// A pair for WgmmaGemm, which keeps the hidden activations in sorted order. An M block's rows are then consecutive, so
// the second GEMM loads them by TMA.
template <int kBlockM, int kThreads>
struct ToSortedScheduler : IndexedScheduler<kBlockM, kThreads> {
  static constexpr bool kStoresSorted = true;
};

template <int kBlockM, int kThreads>
struct FromSortedScheduler : IndexedScheduler<kBlockM, kThreads> {
  static constexpr bool kRowsAreConsecutive = true;
};

}  // namespace mq
