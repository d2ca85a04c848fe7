// One matrix whose columns are cut into parts, so that few tokens still give every SM a wide block.
// See schedule/dense.cuh for the interface. Only the wgmma kernel has this schedule.
//
// Each part of a token is a slot, whose term kernels/sum.cuh adds to the others as if they were its experts'.
#pragma once
#include "schedule/dense.cuh"

namespace mq {

template <int kTokens, int kThreads>
struct Split {
  using Whole = Dense<kTokens, kThreads>;
  struct Params {
    typename Whole::Params whole;
    u32 parts;
    int part_chunks;  // even; the last part may have fewer
  };
  static constexpr bool kIsKnownEarly = true, kRowsAreConsecutive = true, kDrawsTurns = false;

  static MQ_DEVICE u32 count_items(const Params& params) { return Whole::count_items(params.whole) * params.parts; }

  template <class Visit>
  static MQ_DEVICE void each_run(const Params& params, u32 item, Visit visit) {
    const int parts = params.parts, part = item % params.parts;
    const Whole run(params.whole, item / params.parts, nullptr);
    const auto slot_of = [&](int token) { return token < run.count ? run.slot(token) * parts + part : -1; };
    visit(Run{0, run.count, run.slot(0), {part * params.part_chunks, (part + 1) * params.part_chunks}}, slot_of);
  }
};

}  // namespace mq
