// A kernel that only reads, 16 KiB a block. cp.async to smem needs no registers and is never optimized away.
#pragma once
#include "ptx/memory.cuh"
#include "ptx/pdl.cuh"

namespace mq {

struct Read {
  struct Params {
    const u8* data;
  };
  static constexpr int kThreads = 256;
  static constexpr int kSmemBytes = 16 << 10;

  static MQ_DEVICE void run(const Params& p) {
    pdl_wait();
    const u8* from = p.data + i64{block_x()} * kSmemBytes;
#if __CUDA_ARCH__ >= 800
#pragma unroll
    for (int pass = 0; pass < kSmemBytes / (16 * kThreads); ++pass) {
      const u32 offset = 16 * (pass * kThreads + thread_index());
      cp_async(dynamic_smem() + offset, from + offset);
    }
    cp_async_commit();
    cp_async_wait<0>();
#else
    // Turing has no cp.async. A volatile store of the words' sum keeps the compiler from removing the loads.
    u32 sum = 0;
#pragma unroll
    for (int pass = 0; pass < kSmemBytes / (16 * kThreads); ++pass) {
      const auto words = reinterpret_cast<const Vector<u32, 4>*>(from)[pass * kThreads + thread_index()];
      sum += words.at[0] + words.at[1] + words.at[2] + words.at[3];
    }
    reinterpret_cast<volatile u32*>(dynamic_smem())[thread_index()] = sum;
#endif
  }
};

}  // namespace mq
