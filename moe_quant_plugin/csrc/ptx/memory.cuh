// cp.async, loads and stores with cache hints or predicates, prefetches and atomics.
#pragma once
#include "ptx/l2_policy.cuh"
#include "ptx/thread.cuh"

namespace mq {

MQ_DEVICE u32 smem_address(const void* pointer) { return static_cast<u32>(__cvta_generic_to_shared(pointer)); }

// Starts copying 16 aligned bytes from global to shared memory.
MQ_DEVICE void cp_async(void* to, const void* from, NoL2Policy = {}) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(smem_address(to)), "l"(from) : "memory");
}

// The same if `inside`. Otherwise it writes zeros and does not touch `from`.
MQ_DEVICE void cp_async_zfill(void* to, const void* from, bool inside) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(smem_address(to)), "l"(from), "r"(inside ? 16 : 0)
               : "memory");
}

// A copy with a policy must go to a result of this function, plus a constant. Otherwise ptxas may move a part of that
// address to a uniform register, and then it emits an illegal instruction. The minimum changes no address, but ptxas
// cannot see through it. tests/kernels/test_compiled_kernels.py checks the machine code.
MQ_DEVICE u8* copy_destination(u8* to, NoL2Policy) { return to; }
MQ_DEVICE u8* copy_destination(u8* to, u64) {
  u32 address;
  asm("min.u32 %0, %1, 0x7ffffff0;" : "=r"(address) : "r"(smem_address(to)));
  return static_cast<u8*>(__cvta_shared_to_generic(address));
}

MQ_DEVICE void cp_async(void* to, const void* from, u64 policy) {
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;" ::"r"(smem_address(to)), "l"(from),
               "l"(policy)
               : "memory");
}

MQ_DEVICE void cp_async_zfill(void* to, const void* from, bool inside, u64 policy) {
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(smem_address(to)), "l"(from),
               "r"(inside ? 16 : 0), "l"(policy)
               : "memory");
}

// cp_async_zfill(to + kOffset, first + row * row_bytes, row < rows). As one asm block it stays three instructions.
template <int kOffset>
MQ_DEVICE void cp_async_row_zfill(u8* to, const void* first, u32 row, u32 row_bytes, u32 rows) {
  asm volatile(
      "{\n"
      ".reg .pred outside;\n"
      ".reg .b32 low, high;\n"
      ".reg .b64 from;\n"
      "setp.ge.u32 outside, %2, %4;\n"
      "mov.b64 {low, high}, %1;\n"
      "mad.lo.cc.u32 low, %2, %3, low;\n"
      "madc.hi.u32 high, %2, %3, high;\n"
      "mov.b64 from, {low, high};\n"
      "cp.async.cg.shared.global [%0 + %5], [from], 16, outside;\n"
      "}" ::"r"(smem_address(to)),
      "l"(first), "r"(row), "r"(row_bytes), "r"(rows), "n"(kOffset)
      : "memory");
}

MQ_DEVICE void cp_async_float(float* to, const float* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(smem_address(to)), "l"(from) : "memory");
}

// Closes this thread's group of copies, which may be empty.
MQ_DEVICE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but the latest kPending of this thread's groups.
template <int kPending>
MQ_DEVICE void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Asks L2 for `bytes` (a multiple of 16) at an aligned address. One thread calls it for a range.
// It gains only before the PDL wait, so before sm90 it does nothing.
MQ_DEVICE void prefetch_l2(const void* from, u32 bytes, NoL2Policy = {}) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes) : "memory");
#endif
}

MQ_DEVICE void prefetch_l2(const void* from, u32 bytes, u64 policy) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(from), "r"(bytes), "l"(policy)
               : "memory");
#endif
}

// The same for the 32-byte sector around any address.
MQ_DEVICE void prefetch_sector(const void* at) {
#if __CUDA_ARCH__ >= 900
  asm volatile("prefetch.global.L2 [%0];" ::"l"(at) : "memory");
#endif
}

// Loads 16 aligned bytes that are read only once. L1 does not keep them, and L2 evicts them first.
MQ_DEVICE Vector<u32, 4> load_streaming(const void* from) {
  Vector<u32, 4> words;
#if __CUDA_ARCH__ >= 800
  asm volatile("ld.global.L1::no_allocate.L2::cache_hint.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
               : "=r"(words.at[0]), "=r"(words.at[1]), "=r"(words.at[2]), "=r"(words.at[3])
               : "l"(from), "l"(evict_first())
               : "memory");
#else
  asm volatile("ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.at[0]), "=r"(words.at[1]), "=r"(words.at[2]), "=r"(words.at[3])
               : "l"(from)
               : "memory");
#endif
  return words;
}

// A predicated store of one, two or four aligned words. A branch around the store would keep the compiler from
// interleaving the arithmetic of one store with that of the next.
template <int N>
MQ_DEVICE void store_if(bool wanted, void* to, const Vector<u32, N>& words) {
#define MQ_STORE(operands)                                                                                          \
  asm volatile("{\n.reg .pred p;\nsetp.ne.u32 p, %0, 0;\n@p st.global" operands ";\n}" ::"r"(u32{wanted}), "l"(to), \
               "r"(words.at[0]), "r"(words.at[1 % N]), "r"(words.at[2 % N]), "r"(words.at[3 % N]))
  if constexpr (N == 1) MQ_STORE(".b32 [%1], %2");
  if constexpr (N == 2) MQ_STORE(".v2.b32 [%1], {%2, %3}");
  if constexpr (N == 4) MQ_STORE(".v4.b32 [%1], {%2, %3, %4, %5}");
#undef MQ_STORE
}

// The same for the low byte of a word.
MQ_DEVICE void store_byte_if(bool wanted, u8* to, u32 word) {
  asm volatile("{\n.reg .pred p;\nsetp.ne.u32 p, %0, 0;\n@p st.global.u8 [%1], %2;\n}" ::"r"(u32{wanted}), "l"(to),
               "r"(word));
}

// Loads from L2, bypassing L1, which may hold an older value than another block or an overlapping kernel has written.
MQ_DEVICE int load_cg(const int* from) {
  int value;
  asm volatile("ld.global.cg.s32 %0, [%1];" : "=r"(value) : "l"(from) : "memory");
  return value;
}

MQ_DEVICE Quad load_cg(const float* from) {
  Quad q;
  asm volatile("ld.global.cg.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(q.at[0]), "=f"(q.at[1]), "=f"(q.at[2]), "=f"(q.at[3])
               : "l"(from)
               : "memory");
  return q;
}

// Adds 1 to a global counter, with acquire and release semantics, and returns its old value. Whoever arrives later sees
// this thread's earlier writes, and the whole block's if a barrier came between.
MQ_DEVICE int atomic_arrive(int* counter) {
  int old;
  asm volatile("atom.acq_rel.gpu.global.add.s32 %0, [%1], 1;" : "=r"(old) : "l"(counter) : "memory");
  return old;
}

// The same with no ordering. Unlike atomicAdd, this is not aggregated over the warp, which would wait for the result.
MQ_DEVICE u32 atomic_increment(u32* counter) { return atomicInc(counter, ~0u); }

// Adds to a counter in shared memory and returns its old value.
MQ_DEVICE int atomic_add_smem(int* counter, int amount) { return atomicAdd(counter, amount); }

MQ_DEVICE void atomic_max_smem(int* largest, int value) { atomicMax(largest, value); }

}  // namespace mq
