// One matrix, and consecutive rows of activations.
//
// A schedule tells a block which expert and which slots are its own. Blocks with the same `item` get the same
// answer and differ in their weight rows.
#pragma once
#include "ptx/thread.cuh"

namespace mq {

template <int kTokens, int kThreads>
struct Dense {
  struct Params {
    int slots;
  };
  static constexpr int kSharedBytes = 0;
  static constexpr bool kMayExceedTile = false;  // whether `count` can be above kTokens

  static constexpr int expert = 0;
  int count;

  MQ_DEVICE Dense(const Params& params, int item, u8*) : first_(item * kTokens) {
    count = params.slots - first_ < kTokens ? params.slots - first_ : kTokens;
  }

  MQ_DEVICE int slot(int index) const { return first_ + index; }

 private:
  int first_;
};

}  // namespace mq
