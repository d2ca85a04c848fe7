// The scheduler of the contiguous grouped GEMM: consecutive rows, each with the id of its group. Only for WgmmaGemm.
//
// An M block is kBlockM rows. It yields a work tile for each group among them, so just one if groups are aligned.
#pragma once
#include "ptx/arithmetic.cuh"
#include "scheduler/work_tile.cuh"

namespace mq {

template <int kBlockM, int kThreads>
struct ContiguousScheduler : SchedulerTraits {
  static_assert(kBlockM % 32 == 0, "a warp reads the ids of 32 rows at a time");

  struct Params {
    const int* group_ids;  // [m]
    u32 groups;
    int m;
  };

  static MQ_DEVICE u32 count_m_blocks(const Params& params) { return (params.m + kBlockM - 1) / kBlockM; }

  template <class Visit>
  static MQ_DEVICE void for_each_tile(const Params& params, u32 m_block, Visit visit) {
    const int first = m_block * kBlockM;
    const auto group_of = [&](int token) -> u32 {
      return first + token < params.m ? params.group_ids[first + token] : -1;
    };
#pragma unroll 1
    for (u32 lowest = 0;;) {
      // Find the lowest group that has not been visited. As unsigned numbers, negative ids come last.
      u32 group = ~0u;
#pragma unroll
      for (int token = 0; token < kBlockM; token += 32) {
        const u32 id = group_of(token + thread_index() % 32);
        if (id >= lowest && id < group) group = id;
      }
#pragma unroll
      for (u32 bit = 1; bit < 32; bit *= 2) {
        const u32 other = shfl_xor(group, bit);
        if (other < group) group = other;
      }
      group = shfl(group, 0);
      if (group >= params.groups) return;

      // Its tile reaches to its last row. Rows of other groups in between get no slot.
      int valid_m = 0;
#pragma unroll
      for (int token = 0; token < kBlockM; token += 32) {
        const u32 members = ballot(group_of(token + thread_index() % 32) == group);
        if (members) valid_m = token + 32 - count_leading_zeros(members);
      }
      const auto slot_of = [&](int token) { return group_of(token) == group ? first + token : -1; };
      visit(WorkTile{static_cast<int>(group), valid_m, first}, slot_of);
      lowest = group + 1;
    }
  }
};

}  // namespace mq
