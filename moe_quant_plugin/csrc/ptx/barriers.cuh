// Barriers in shared memory, and the copies that report to them. Needs sm90.
//
// A barrier's phase ends when all its arrivals have come, and all the bytes that they announced.
#pragma once
#include "ptx/memory.cuh"

namespace mq {

struct Barrier {
  u64 state;
};

// The block may use it after fence_for_async_units and sync_block.
MQ_DEVICE void init_barrier(Barrier* barrier, u32 arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(barrier)), "r"(arrivals) : "memory");
}

// Orders ordinary accesses to shared memory, which this thread has made or seen, before those of bulk copies and wgmma.
MQ_DEVICE void fence_for_async_units() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

MQ_DEVICE void arrive_at(Barrier* barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(barrier)) : "memory");
}

MQ_DEVICE void arrive_expecting(Barrier* barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)), "r"(bytes)
               : "memory");
}

// Arrives once all of this thread's earlier copy_async calls have landed.
MQ_DEVICE void arrive_after_copies(Barrier* barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(barrier)) : "memory");
}

// Waits until the current phase does not have this parity. The first phase has parity 0.
MQ_DEVICE void wait_at(Barrier* barrier, u32 parity) {
  asm volatile(
      "{\n"
      ".reg .pred done;\n"
      "again:\n"
      "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra again;\n"
      "}" ::"r"(shared_address(barrier)),
      "r"(parity)
      : "memory");
}

// True in one lane. All 32 must call it. Unlike a test of the lane, it keeps operands in uniform registers.
MQ_DEVICE bool is_elected() {
  u32 elected;
  asm volatile("{\n.reg .pred p;\nelect.sync _|p, 0xffffffff;\nselp.u32 %0, 1, 0, p;\n}" : "=r"(elected));
  return elected;
}

// Copies from global to shared memory. Both addresses and the size are multiples of 16.
MQ_DEVICE void copy_bulk(void* to, const void* from, u32 bytes, Barrier* barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                   shared_address(to)),
               "l"(from), "r"(bytes), "r"(shared_address(barrier))
               : "memory");
}

// The driver's description of a matrix of 16-bit values, and of how many rows a tile of it has. It must be a parameter.
struct alignas(64) RowMap {
  u64 words[16];
};

MQ_DEVICE void prefetch_map(const RowMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }

// Copies 64 columns of a tile's rows, with zeros for whatever the matrix lacks. `to` is a multiple of 1024. There the
// rows lie 128 bytes apart, with the 16-byte pieces of each permuted by its number % 8.
MQ_DEVICE void copy_tile(void* to, const RowMap& map, int row, int column, Barrier* barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];"
      :
      : "r"(shared_address(to)), "l"(&map), "r"(column), "r"(row), "r"(shared_address(barrier))
      : "memory");
}

}  // namespace mq
