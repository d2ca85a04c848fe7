// Each group has `capacity` rows, of which the first counts[group] are in use.
// See schedule/dense.cuh for the interface.
#pragma once
#include "ptx/memory.cuh"
#include "schedule/run.cuh"

namespace mq {

template <int kTokens, int kThreads>
struct Masked {
  struct Params {
    const int* counts;
    u32 groups;
    int capacity;
  };
  static constexpr int kSharedBytes = 0;
  static constexpr bool kMayExceedTile = true, kIsKnownEarly = false, kRowsAreConsecutive = true, kDrawsTurns = false;

  int expert;
  int count;

  // For the mma.sync kernel, an item is a whole group: blocks for the tiles of unused rows would cost time.
  MQ_DEVICE Masked(const Params& params, int item, u8*)
      : expert(item), count(count_of(params, item)), first_(item * params.capacity) {}

  MQ_DEVICE int slot(int index) const { return first_ + index; }

  // Every group's first tile comes before any second one, as far as the fullest group reaches.
  static MQ_DEVICE u32 count_items(const Params& params) {
    int most = 0;
#pragma unroll 1
    for (u32 group = thread_index() % 32; group < params.groups; group += 32) {
      const int count = count_of(params, group);
      if (count > most) most = count;
    }
#pragma unroll
    for (u32 bit = 1; bit < 32; bit *= 2) {
      const int other = from_partner(most, bit);
      if (other > most) most = other;
    }
    return (from_lane(most, 0) + kTokens - 1) / kTokens * params.groups;
  }

  template <class Visit>
  static MQ_DEVICE void each_run(const Params& params, u32 item, Visit visit) {
    const int group = item % params.groups, done = item / params.groups * kTokens;
    const int count = count_of(params, group), first = group * params.capacity + done;
    if (count <= done) return;
    const int tokens = count - done < kTokens ? count - done : kTokens;
    visit(Run{group, tokens, first}, [&](int token) { return token < tokens ? first + token : -1; });
  }

 private:
  static MQ_DEVICE int count_of(const Params& params, u32 group) {
    const int count = load_fresh(params.counts + group);
    return count < params.capacity ? count : params.capacity;
  }

  int first_;
};

}  // namespace mq
