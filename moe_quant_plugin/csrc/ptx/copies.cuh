// A thread's 16-byte copies from global to shared memory, which are in flight while it computes.
//
// From sm80 on they go straight there. Turing loads them into registers, and `land` must then store each one.
#pragma once
#include "ptx/memory.cuh"

namespace mq {

constexpr bool kHasAsyncCopies = __CUDA_ARCH__ >= 800;

// `index` tells the kCopies of one group apart, and must be a constant once loops are unrolled.
template <int kCopies>
struct Copies {
#if __CUDA_ARCH__ >= 800
  MQ_DEVICE void start(int, void* to, const void* from) { copy_async(to, from); }
  MQ_DEVICE void start(int, void* to, const void* from, bool inside) { copy_async_or_zero(to, from, inside); }
  MQ_DEVICE void commit() { commit_copies(); }
#else
  Vector<u32, 4> held[kCopies];

  MQ_DEVICE void start(int index, void*, const void* from, bool inside = true) {
    u32* words = held[index].at;
    held[index] = {};
    if (!inside) return;
    asm volatile("ld.global.cg.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "l"(from)
                 : "memory");
  }

  MQ_DEVICE void commit() {}
  MQ_DEVICE void land(int index, void* to) const { *static_cast<Vector<u32, 4>*>(to) = held[index]; }
#endif
};

}  // namespace mq
