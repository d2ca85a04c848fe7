// A thread's 16-byte copies from global to shared memory, which are in flight while it computes.
//
// From sm80 they are cp.async. Turing has none, so `start` loads into registers, and `land` must store them later.
// A copy of weights takes an L2 policy. One of activations takes `inside`, and writes zeros if that is false.
#pragma once
#include "ptx/memory.cuh"

namespace mq {

constexpr bool kHasCpAsync = __CUDA_ARCH__ >= 800;

// `index` numbers the kCopies of one group. It selects registers, so it must be a constant once loops are unrolled.
template <int kCopies>
struct Copies {
#if __CUDA_ARCH__ >= 800
  template <class Policy>
  MQ_DEVICE void start(int, void* to, const void* from, Policy policy) {
    cp_async(to, from, policy);
  }

  MQ_DEVICE void start(int, void* to, const void* from, bool inside) { cp_async_zfill(to, from, inside); }
  MQ_DEVICE void commit() { cp_async_commit(); }
#else
  Vector<u32, 4> held[kCopies];

  MQ_DEVICE void start(int index, void*, const void* from, bool inside) {
    u32* words = held[index].at;
    held[index] = {};
    if (!inside) return;
    asm volatile("ld.global.cg.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "l"(from)
                 : "memory");
  }

  MQ_DEVICE void start(int index, void* to, const void* from, NoL2Policy) { start(index, to, from, true); }
  MQ_DEVICE void commit() {}
  MQ_DEVICE void land(int index, void* to) const { *static_cast<Vector<u32, 4>*>(to) = held[index]; }
#endif
};

// A simpler form, for loops whose warps hide one another's latency. On Turing, a copy is complete at once.
#if __CUDA_ARCH__ >= 800
MQ_DEVICE void start_copy(void* to, const void* from, u64 policy) { cp_async(to, from, policy); }
MQ_DEVICE void start_copy(void* to, const void* from, bool inside) { cp_async_zfill(to, from, inside); }
#else
MQ_DEVICE void start_copy(void* to, const void* from, bool inside) {
  *static_cast<Vector<u32, 4>*>(to) = inside ? *static_cast<const Vector<u32, 4>*>(from) : Vector<u32, 4>{};
}

MQ_DEVICE void start_copy(void* to, const void* from, NoL2Policy) { start_copy(to, from, true); }
#endif

}  // namespace mq
