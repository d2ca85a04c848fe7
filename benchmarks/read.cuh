// A kernel that only reads: no layer can go through its weights faster.
#pragma once
#include "ptx/thread.cuh"

namespace mq {

struct Read {
  struct Params {
    const Vector<u32, 4>* data;
    u32* found;
  };
  static constexpr int kThreads = 256;
  static constexpr int kSharedBytes = 0;
  static constexpr int kLoads = 4;

  static MQ_DEVICE void run(const Params& p) {
    wait_for_previous_kernel();
    const Vector<u32, 4>* mine = p.data + i64{block_x()} * kThreads * kLoads + thread_index();
    u32 folded = 0;
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const Vector<u32, 4> words = mine[i * kThreads];
      folded ^= words.at[0] ^ words.at[1] ^ words.at[2] ^ words.at[3];
    }
    if (folded == 1) *p.found = 1;  // all but never, yet the compiler must keep the loads
  }
};

}  // namespace mq
