// A circular pipeline between producer and consumer warps, with a full and an empty mbarrier for each stage.
#pragma once
#include "ptx/mbarrier.cuh"

// One lane releases a stage for its whole warp. compute-sanitizer's racecheck does not follow a warp barrier into an
// mbarrier, and would report the other 31 lanes. So the racecheck test compiles with 32.
#ifndef MQ_RELEASING_LANES
#define MQ_RELEASING_LANES 1
#endif

namespace mq {

// A position in a pipeline. Producers and consumers each keep their own.
template <int kStages>
struct PipelineState {
  u32 index = 0, phase = 0;

  // By at most kStages.
  MQ_DEVICE void advance(u32 stages = 1) {
    if ((index += stages) >= kStages) index -= kStages, phase ^= 1;
  }

  // By any number.
  MQ_DEVICE void skip(u32 stages) {
    phase ^= stages / kStages % 2;
    advance(stages % kStages);
  }

  // If stage i always belongs to owner i % kOwners, how many stages on the next one of `owner` is.
  template <u32 kOwners>
  MQ_DEVICE u32 distance_to(u32 owner) const {
    static_assert(kStages % kOwners == 0, "or the owners would change with each phase");
    return (owner + kStages - index) % kOwners;
  }
};

template <int kStages>
struct Pipeline {
  using State = PipelineState<kStages>;

  Mbarrier full[kStages];
  Mbarrier empty[kStages];

  MQ_DEVICE void init(u32 producer_arrivals, u32 consumer_warps) {
    if (thread_index() >= kStages) return;
    mbarrier_init(full + thread_index(), producer_arrivals);
    mbarrier_init(empty + thread_index(), consumer_warps * MQ_RELEASING_LANES);
  }

  // The inverted parity lets the first pass through the stages go without waiting.
  MQ_DEVICE void producer_acquire(const State& state) { mbarrier_wait(empty + state.index, state.phase ^ 1); }

  MQ_DEVICE void consumer_wait(const State& state) { mbarrier_wait(full + state.index, state.phase); }

  // For a whole warp, which must have finished with the stage.
  MQ_DEVICE void consumer_release(u32 index) {
    sync_warp();
    if (MQ_RELEASING_LANES == 32 || elect_one()) mbarrier_arrive(empty + index);
  }
};

}  // namespace mq
