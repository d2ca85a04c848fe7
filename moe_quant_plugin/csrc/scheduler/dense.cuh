// The scheduler of a linear layer: one matrix, and consecutive rows of activations. A slot is a row.
#pragma once
#include "scheduler/work_tile.cuh"

namespace mq {

template <int kBlockM, int kThreads>
struct DenseScheduler : SchedulerTraits {
  struct Params {
    int m;
  };
  static constexpr bool kReadsRouting = false, kMayHalveTiles = true;

  static constexpr int expert = 0;
  int count;

  MQ_DEVICE DenseScheduler(const Params& params, int m_block, u8*) : first_(m_block * kBlockM) {
    count = params.m - first_ < kBlockM ? params.m - first_ : kBlockM;
  }

  MQ_DEVICE int slot(int index) const { return first_ + index; }

  static MQ_DEVICE u32 count_m_blocks(const Params& params) { return (params.m + kBlockM - 1) / kBlockM; }

  template <class Visit>
  static MQ_DEVICE void for_each_tile(const Params& params, u32 m_block, Visit visit) {
    const DenseScheduler block(params, m_block, nullptr);
    const auto slot_of = [&](int token) { return token < block.count ? block.slot(token) : -1; };
    visit(WorkTile{0, block.count, block.first_}, slot_of);
  }

 private:
  int first_;
};

}  // namespace mq
