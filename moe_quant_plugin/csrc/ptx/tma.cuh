// Loads from global to shared memory by the Tensor Memory Accelerator (TMA). Needs sm90.
//
// One thread issues a load, and the mbarrier counts its bytes as they arrive.
#pragma once
#include "ptx/l2_policy.cuh"
#include "ptx/mbarrier.cuh"

namespace mq {

// A bulk copy of contiguous bytes. Both addresses and the size are multiples of 16.
MQ_DEVICE void tma_load_1d(void* to, const void* from, u32 bytes, Mbarrier* barrier, NoL2Policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(smem_address(to)),
      "l"(from), "r"(bytes), "r"(smem_address(barrier))
      : "memory");
}

MQ_DEVICE void tma_load_1d(void* to, const void* from, u32 bytes, Mbarrier* barrier, u64 policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;"
      :
      : "r"(smem_address(to)), "l"(from), "r"(bytes), "r"(smem_address(barrier)), "l"(policy)
      : "memory");
}

// A CUtensorMap of a matrix of 16-bit values, from runtime/driver.py. It must lie in the kernel's parameters.
struct alignas(64) TensorMap {
  u64 words[16];
};

MQ_DEVICE void prefetch_tensor_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Loads a box of 64 columns, with zeros out of bounds. `to` is a multiple of 1024. The box gets the 128-byte swizzle:
// rows lie 128 bytes apart, and the index of each 16-byte vector is XORed with row % 8.
MQ_DEVICE void tma_load_2d(void* to, const TensorMap& map, int row, int column, Mbarrier* barrier) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];"
               :
               : "r"(smem_address(to)), "l"(&map), "r"(column), "r"(row), "r"(smem_address(barrier))
               : "memory");
}

}  // namespace mq
