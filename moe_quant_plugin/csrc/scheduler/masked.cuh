// The scheduler of the masked grouped GEMM and of batched experts. Each group has `capacity` rows, of which the first
// counts[group] are in use.
#pragma once
#include "ptx/memory.cuh"
#include "scheduler/work_tile.cuh"

namespace mq {

template <int kBlockM, int kThreads>
struct MaskedScheduler : SchedulerTraits {
  struct Params {
    const int* counts;  // [groups]
    u32 groups;
    int capacity;
  };
  static constexpr bool kMayExceedBlockM = true;
  static constexpr bool kHasCheapFirstTile = false;  // count_m_blocks reads every count

  int expert;
  int count;

  // For MarlinGemm an M block is a whole group, since launching blocks for unused rows would cost time.
  MQ_DEVICE MaskedScheduler(const Params& params, int m_block, u8*)
      : expert(m_block), count(count_of(params, m_block)), first_(m_block * params.capacity) {}

  MQ_DEVICE int slot(int index) const { return first_ + index; }

  // For WgmmaGemm, every group gets as many M blocks as the fullest needs. All first blocks come before any second one.
  static MQ_DEVICE u32 count_m_blocks(const Params& params) {
    int most = 0;
#pragma unroll 1
    for (u32 group = thread_index() % 32; group < params.groups; group += 32) {
      const int count = count_of(params, group);
      if (count > most) most = count;
    }
#pragma unroll
    for (u32 bit = 1; bit < 32; bit *= 2) {
      const int other = shfl_xor(most, bit);
      if (other > most) most = other;
    }
    return (shfl(most, 0) + kBlockM - 1) / kBlockM * params.groups;
  }

  template <class Visit>
  static MQ_DEVICE void for_each_tile(const Params& params, u32 m_block, Visit visit) {
    const int group = m_block % params.groups, done = m_block / params.groups * kBlockM;
    const int count = count_of(params, group), first = group * params.capacity + done;
    if (count <= done) return;
    const int valid_m = count - done < kBlockM ? count - done : kBlockM;
    visit(WorkTile{group, valid_m, first}, [&](int token) { return token < valid_m ? first + token : -1; });
  }

 private:
  static MQ_DEVICE int count_of(const Params& params, u32 group) {
    const int count = load_cg(params.counts + group);
    return count < params.capacity ? count : params.capacity;
  }

  int first_;
};

}  // namespace mq
