// One matrix, and consecutive rows of activations.
//
// A schedule cuts the work into items, which differ in their expert or their slots. Each goes with every block of rows.
// A block of the mma.sync kernel constructs the schedule for its one item. The wgmma kernel's producer calls
// `count_items`, then `each_run`, which answers with visit(run, slot_of); slot_of gives -1 for no token.
#pragma once
#include "schedule/run.cuh"

namespace mq {

template <int kTokens, int kThreads>
struct Dense {
  struct Params {
    int slots;
  };
  static constexpr int kSharedBytes = 0;
  static constexpr bool kMayExceedTile = false;  // whether `count` can be above kTokens
  // For the wgmma kernel:
  static constexpr bool kIsKnownEarly = true;        // false if the kernel before may be writing what this reads
  static constexpr bool kRowsAreConsecutive = true;  // then they come through a RowMap
  static constexpr bool kDrawsTurns = false;         // if true, from `turn_counter`; see schedule/turns.cuh

  static constexpr int expert = 0;
  int count;

  MQ_DEVICE Dense(const Params& params, int item, u8*) : first_(item * kTokens) {
    count = params.slots - first_ < kTokens ? params.slots - first_ : kTokens;
  }

  MQ_DEVICE int slot(int index) const { return first_ + index; }

  static MQ_DEVICE u32 count_items(const Params& params) { return (params.slots + kTokens - 1) / kTokens; }

  template <class Visit>
  static MQ_DEVICE void each_run(const Params& params, u32 item, Visit visit) {
    const Dense run(params, item, nullptr);
    visit(Run{0, run.count, run.first_}, [&](int token) { return token < run.count ? run.slot(token) : -1; });
  }

 private:
  int first_;
};

}  // namespace mq
