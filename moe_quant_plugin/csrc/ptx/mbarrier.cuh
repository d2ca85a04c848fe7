// mbarriers: barriers in shared memory, which asynchronous copies can also arrive at. Needs sm90.
//
// A phase completes when all expected arrivals have come, and all the bytes of TMA loads that they announced.
#pragma once
#include "ptx/memory.cuh"

namespace mq {

struct Mbarrier {
  u64 state;
};

// The block may use it after fence_proxy_async and sync_block.
MQ_DEVICE void mbarrier_init(Mbarrier* barrier, u32 arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(smem_address(barrier)), "r"(arrivals) : "memory");
}

// Orders the ordinary accesses to shared memory that this thread has made or observed before those of TMA and wgmma.
MQ_DEVICE void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

MQ_DEVICE void mbarrier_arrive(Mbarrier* barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(smem_address(barrier)) : "memory");
}

MQ_DEVICE void mbarrier_arrive_expect_tx(Mbarrier* barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(smem_address(barrier)), "r"(bytes)
               : "memory");
}

// Arrives once all of this thread's earlier cp_async calls have landed.
MQ_DEVICE void cp_async_mbarrier_arrive(Mbarrier* barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(smem_address(barrier)) : "memory");
}

// Waits until the phase with this parity has completed. The first phase has parity 0.
MQ_DEVICE void mbarrier_wait(Mbarrier* barrier, u32 parity) {
  asm volatile(
      "{\n"
      ".reg .pred done;\n"
      "again:\n"
      "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra again;\n"
      "}" ::"r"(smem_address(barrier)),
      "r"(parity)
      : "memory");
}

// True in one lane. All 32 must call it. Unlike `lane == 0`, it lets TMA operands stay in uniform registers.
MQ_DEVICE bool elect_one() {
  u32 elected;
  asm volatile("{\n.reg .pred p;\nelect.sync _|p, 0xffffffff;\nselp.u32 %0, 1, 0, p;\n}" : "=r"(elected));
  return elected;
}

}  // namespace mq
