// A kernel that only reads, 16 KiB a block. Copies to shared memory need no registers and are never optimized away.
#pragma once
#include "ptx/memory.cuh"

namespace mq {

struct Read {
  struct Params {
    const u8* data;
  };
  static constexpr int kThreads = 256;
  static constexpr int kSharedBytes = 16 << 10;

  static MQ_DEVICE void run(const Params& p) {
    wait_for_previous_kernel();
    const u8* from = p.data + i64{block_x()} * kSharedBytes;
#pragma unroll
    for (int pass = 0; pass < kSharedBytes / (16 * kThreads); ++pass) {
      const u32 offset = 16 * (pass * kThreads + thread_index());
      copy_async(shared_memory() + offset, from + offset);
    }
    commit_copies();
    wait_copies<0>();
  }
};

}  // namespace mq
