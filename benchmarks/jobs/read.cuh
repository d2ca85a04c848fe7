// A kernel that only reads, 16 KiB a block. cp.async to smem needs no registers and is never optimized away.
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
#if __CUDA_ARCH__ >= 800
#pragma unroll
    for (int pass = 0; pass < kSharedBytes / (16 * kThreads); ++pass) {
      const u32 offset = 16 * (pass * kThreads + thread_index());
      copy_async(shared_memory() + offset, from + offset);
    }
    commit_copies();
    wait_copies<0>();
#else
    // Turing has no cp.async. A volatile store of the words' sum keeps the compiler from removing the loads.
    u32 sum = 0;
#pragma unroll
    for (int pass = 0; pass < kSharedBytes / (16 * kThreads); ++pass) {
      const auto words = reinterpret_cast<const Vector<u32, 4>*>(from)[pass * kThreads + thread_index()];
      sum += words.at[0] + words.at[1] + words.at[2] + words.at[3];
    }
    reinterpret_cast<volatile u32*>(shared_memory())[thread_index()] = sum;
#endif
  }
};

}  // namespace mq
