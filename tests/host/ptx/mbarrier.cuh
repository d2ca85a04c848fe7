// The host twin of csrc/ptx/mbarrier.cuh.
#pragma once
#include "ptx/memory.cuh"

namespace mq {

struct Mbarrier {
  u64 state;
};

MQ_DEVICE void mbarrier_init(Mbarrier* barrier, u32 arrivals) { host::mbarrier_init(barrier, arrivals); }
MQ_DEVICE void fence_proxy_async() {}
MQ_DEVICE void mbarrier_arrive(Mbarrier* barrier) { host::mbarrier_arrive(barrier, 0); }
MQ_DEVICE void mbarrier_arrive_expect_tx(Mbarrier* barrier, u32 bytes) { host::mbarrier_arrive(barrier, bytes); }
MQ_DEVICE void cp_async_mbarrier_arrive(Mbarrier* barrier) { host::cp_async_mbarrier_arrive(barrier); }
MQ_DEVICE void mbarrier_wait(Mbarrier* barrier, u32 parity) { host::mbarrier_wait(barrier, parity); }

MQ_DEVICE bool elect_one() { return thread_index() % 32 == 0; }

}  // namespace mq
