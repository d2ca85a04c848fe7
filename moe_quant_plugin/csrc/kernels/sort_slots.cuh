// A counting sort of the slots by expert, which also cuts each expert's slots into M blocks.
//
// A thread block serves kExperts experts. It counts the slots of all earlier experts itself, so it needs no other
// block's result, and the sort is one launch.
//
// The order within an expert varies from call to call. No result does, since a GEMM treats all its tokens alike.
#pragma once
#include "ptx/pdl.cuh"
#include "scheduler/routing.cuh"

namespace mq {

struct SortSlots {
  struct Params {
    Routing routing;
    SortedSlots sorted;
    u32 block_m;
    int max_m_blocks;
  };
  static constexpr int kMaxExperts = 4096;  // MAX_EXPERTS in formats/limits.py
  static constexpr int kExperts = 8;        // of a block

  struct Smem {
    int counts[kMaxExperts];
    int next_slot[kExperts];  // the next free entry of sorted.slots, for each of the block's experts
  };
  static constexpr int kThreads = 1024, kSmemBytes = sizeof(Smem);
  static_assert(kExperts <= kThreads / 32, "a warp lists each expert's M blocks");
  static_assert(kMaxExperts % kExperts == 0, "the last block zeroes the counts of a whole kExperts");

  static MQ_DEVICE u32 count_blocks(const Params& params) { return (params.routing.experts + kExperts - 1) / kExperts; }

  static MQ_DEVICE void run(const Params& params) {
    const Routing& routing = params.routing;
    const u32 first_expert = kExperts * block_x(), end_expert = first_expert + kExperts;
    Smem& smem = *reinterpret_cast<Smem*>(dynamic_smem());
#pragma unroll 1
    for (u32 i = thread_index(); i < end_expert; i += kThreads) smem.counts[i] = 0;
    pdl_wait();
    pdl_launch_dependents();
    sync_block();

    // Count. A slot with no expert here has -1, which as an unsigned number is past them all.
    for_each_slot(routing, [&](int, u32 chosen) {
      if (chosen < end_expert) atomic_add_smem(smem.counts + chosen, 1);
    });
    sync_block();

    // Every expert's M blocks begin after those of the experts before it.
    const u32 warp = thread_index() / 32;
    if (warp < kExperts && first_expert + warp < routing.experts) {
      const int first = list_m_blocks(params, smem.counts, first_expert + warp);
      if (thread_index() % 32 == 0) smem.next_slot[warp] = first;
    }
    sync_block();

    // Scatter the slots.
    for_each_slot(routing, [&](int slot, u32 chosen) {
      const u32 own = chosen - first_expert;
      if (own < kExperts) params.sorted.slots[atomic_add_smem(smem.next_slot + own, 1)] = slot;
    });
  }

 private:
  // One warp writes an expert's MBlocks and their padding. Returns where the expert's slots begin.
  static MQ_DEVICE int list_m_blocks(const Params& params, const int* counts, u32 expert) {
    const auto m_blocks_of = [&](int count) -> int { return (count + params.block_m - 1) / params.block_m; };
    const u32 lane = thread_index() % 32;
    int begin = 0, first_row = 0;
#pragma unroll 1
    for (u32 i = lane; i < expert; i += 32) begin += m_blocks_of(counts[i]), first_row += counts[i];
#pragma unroll
    for (u32 bit = 1; bit < 32; bit *= 2) begin += shfl_xor(begin, bit), first_row += shfl_xor(first_row, bit);

    // The last expert's warp also writes the counters, and marks the unused M blocks as empty.
    const bool is_last = expert == params.routing.experts - 1;
    const int count = counts[expert], end = begin + m_blocks_of(count), block_m = params.block_m;
    if (is_last && lane == 0) *params.sorted.counters = {end, first_row + count};
#pragma unroll 1
    for (int i = begin + lane; i < (is_last ? params.max_m_blocks : end); i += 32) {
      const int left = i < end ? count - (i - begin) * block_m : 0;
      const int own = left < block_m ? left : block_m;
      params.sorted.m_blocks[i] = {static_cast<int>(expert), own, first_row + count - left, own == count};
    }
#pragma unroll 1
    for (int i = begin * block_m + count + lane; i < end * block_m; i += 32) params.sorted.slots[i] = -1;
    return begin * block_m;
  }

  // Calls visit(slot, its local expert) for all slots, with several loads in flight for each thread.
  template <class Visit>
  static MQ_DEVICE void for_each_slot(const Routing& routing, Visit visit) {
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
