// The host twin of csrc/ptx/barriers.cuh.
#pragma once
#include "ptx/memory.cuh"

namespace mq {

struct Barrier {
  u64 state;
};

MQ_DEVICE void init_barrier(Barrier* barrier, u32 arrivals) { host::init_barrier(barrier, arrivals); }
MQ_DEVICE void fence_for_async_units() {}
MQ_DEVICE void arrive_at(Barrier* barrier) { host::arrive_at(barrier, 0); }
MQ_DEVICE void arrive_expecting(Barrier* barrier, u32 bytes) { host::arrive_at(barrier, bytes); }
MQ_DEVICE void arrive_after_copies(Barrier* barrier) { host::arrive_after_copies(barrier); }
MQ_DEVICE void wait_at(Barrier* barrier, u32 parity) { host::wait_at(barrier, parity); }

MQ_DEVICE bool is_elected() { return thread_index() % 32 == 0; }

MQ_DEVICE void copy_bulk(void* to, const void* from, u32 bytes, Barrier* barrier) {
  host::require_global("copy_bulk", from, 16);
  host::copy_bulk(to, from, bytes, barrier);
}

}  // namespace mq
