// Consecutive rows, each with the id of its group. See schedule/dense.cuh for the interface.
//
// An item is a tile of rows. It takes a run for each group among them, so one if groups start on multiples of a tile.
#pragma once
#include "ptx/arithmetic.cuh"
#include "schedule/run.cuh"

namespace mq {

template <int kTokens, int kThreads>
struct Contiguous {
  struct Params {
    const int* group_ids;
    u32 groups;
    int rows;
  };
  static constexpr bool kIsKnownEarly = false, kRowsAreConsecutive = true, kDrawsTurns = false;

  static MQ_DEVICE u32 count_items(const Params& params) { return (params.rows + kTokens - 1) / kTokens; }

  template <class Visit>
  static MQ_DEVICE void each_run(const Params& params, u32 item, Visit visit) {
    const int first = item * kTokens;
    const auto group_of = [&](int token) -> u32 {
      return first + token < params.rows ? params.group_ids[first + token] : -1;
    };
#pragma unroll 1
    for (u32 lowest = 0;;) {
      // The lowest group that is left, then its last token.
      u32 group = ~0u;
#pragma unroll
      for (int token = 0; token < kTokens; token += 32) {
        const u32 id = group_of(token + thread_index() % 32);
        if (id >= lowest && id < group) group = id;
      }
#pragma unroll
      for (u32 bit = 1; bit < 32; bit *= 2) {
        const u32 other = from_partner(group, bit);
        if (other < group) group = other;
      }
      group = from_lane(group, 0);
      if (group >= params.groups) return;
      int tokens = 0;
#pragma unroll
      for (int token = 0; token < kTokens; token += 32) {
        const u32 members = ballot(group_of(token + thread_index() % 32) == group);
        if (members) tokens = token + 32 - count_leading_zeros(members);
      }
      const auto slot_of = [&](int token) { return group_of(token) == group ? first + token : -1; };
      visit(Run{static_cast<int>(group), tokens, first}, slot_of);
      lowest = group + 1;
    }
  }
  static_assert(kTokens % 32 == 0);
};

}  // namespace mq
