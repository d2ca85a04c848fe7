// Asynchronous copies, prefetches and atomics.
#pragma once
#include "ptx/thread.cuh"

namespace mq {

MQ_DEVICE u32 shared_address(const void* pointer) { return static_cast<u32>(__cvta_generic_to_shared(pointer)); }

// Starts copying 16 aligned bytes from global to shared memory.
MQ_DEVICE void copy_async(void* to, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to)), "l"(from) : "memory");
}

// The same if `inside`. Otherwise it writes zeros and does not touch `from`.
MQ_DEVICE void copy_async_or_zero(void* to, const void* from, bool inside) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
               "r"(inside ? 16 : 0)
               : "memory");
}

// copy_async_or_zero(to + kOffset, first + row * row_bytes, row < rows). As one statement, it stays three instructions.
template <int kOffset>
MQ_DEVICE void copy_from_row_async(u8* to, const void* first, u32 row, u32 row_bytes, u32 rows) {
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
      "}" ::"r"(shared_address(to)),
      "l"(first), "r"(row), "r"(row_bytes), "r"(rows), "n"(kOffset)
      : "memory");
}

MQ_DEVICE void copy_float_async(float* to, const float* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(to)), "l"(from) : "memory");
}

// Closes this thread's group of copies, which may be empty.
MQ_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but the latest kPending of this thread's groups.
template <int kPending>
MQ_DEVICE void wait_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Asks L2 for `bytes` (a multiple of 16) at an aligned address. One thread calls it for a range.
// It pays only while the previous kernel is still running, so before sm90 it does nothing.
MQ_DEVICE void prefetch(const void* from, u32 bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes) : "memory");
#endif
}

// 16 aligned bytes that no one else on this SM will read, and that L1 need not keep.
MQ_DEVICE Vector<u32, 4> load_once(const void* from) {
  Vector<u32, 4> words;
  asm volatile("ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.at[0]), "=r"(words.at[1]), "=r"(words.at[2]), "=r"(words.at[3])
               : "l"(from)
               : "memory");
  return words;
}

// Writes one, two or four aligned words if `wanted`. A branch around the store would keep the compiler from
// interleaving the work that leads to it with the next store's.
template <int N>
MQ_DEVICE void store_if(bool wanted, void* to, const Vector<u32, N>& words) {
#define MQ_STORE(operands)                                                                                   \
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

// Reads past L1, which may hold an older value than another block or kernel has written.
MQ_DEVICE int load_fresh(const int* from) {
  int value;
  asm volatile("ld.global.cg.s32 %0, [%1];" : "=r"(value) : "l"(from) : "memory");
  return value;
}

MQ_DEVICE Quad load_fresh(const float* from) {
  Quad q;
  asm volatile("ld.global.cg.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(q.at[0]), "=f"(q.at[1]), "=f"(q.at[2]), "=f"(q.at[3])
               : "l"(from)
               : "memory");
  return q;
}

// Adds 1 to a global counter and returns its old value. Writes before it, the block's too if a barrier lies
// between, are visible to whoever counts later.
MQ_DEVICE int arrive(int* counter) {
  int old;
  asm volatile("atom.acq_rel.gpu.global.add.s32 %0, [%1], 1;" : "=r"(old) : "l"(counter) : "memory");
  return old;
}

// Adds 1 to a global counter, modulo `period`, and returns its old value.
MQ_DEVICE u32 draw(u32* counter, u32 period) { return atomicInc(counter, period - 1); }

// Adds to a counter in shared memory and returns its old value.
MQ_DEVICE int add_shared(int* counter, int amount) { return atomicAdd(counter, amount); }

MQ_DEVICE void raise_shared(int* largest, int value) { atomicMax(largest, value); }

}  // namespace mq
