// Split-K for a linear layer, so that a call of few tokens can still give every SM a wide tile. Only for WgmmaGemm.
//
// Each part of K of each token is a slot. The combine epilogue stores its partial, and kernels/reduce_partials.cuh adds
// a token's parts just as it adds a token's experts.
#pragma once
#include "scheduler/dense.cuh"

namespace mq {

template <int kBlockM, int kThreads>
struct SplitKScheduler : SchedulerTraits {
  using Dense = DenseScheduler<kBlockM, kThreads>;
  struct Params {
    int m;
    u32 parts;
    int part_chunks;  // even; the last part may have fewer
  };
  static constexpr bool kReadsRouting = false;

  static MQ_DEVICE u32 count_m_blocks(const Params& params) { return Dense::count_m_blocks({params.m}) * params.parts; }

  template <class Visit>
  static MQ_DEVICE void for_each_tile(const Params& params, u32 m_block, Visit visit) {
    const int parts = params.parts, part = m_block % params.parts;
    const Dense block({params.m}, m_block / params.parts, nullptr);
    const auto slot_of = [&](int token) { return token < block.count ? block.slot(token) * parts + part : -1; };
    visit(WorkTile{0, block.count, block.slot(0), {part * params.part_chunks, (part + 1) * params.part_chunks}},
          slot_of);
  }
};

}  // namespace mq
