// The host twin of csrc/ptx/memory.cuh.
#pragma once
#include "ptx/l2_policy.cuh"
#include "ptx/thread.cuh"

namespace mq {

MQ_DEVICE void cp_async(void* to, const void* from, NoL2Policy = {}) {
  host::require_global("cp_async", from, 16);
  host::start_copy(to, from, 16);
}

MQ_DEVICE void cp_async_zfill(void* to, const void* from, bool inside, NoL2Policy = {}) {
  static constexpr u8 kZeros[16] = {};
  if (inside) host::require_global("cp_async_zfill", from, 16);
  host::start_copy(to, inside ? from : kZeros, 16);
}

MQ_DEVICE u8* copy_destination(u8* to, NoL2Policy) { return to; }

template <int kOffset>
MQ_DEVICE void cp_async_row_zfill(u8* to, const void* first, u32 row, u32 row_bytes, u32 rows) {
  const u8* from = row < rows ? static_cast<const u8*>(first) + static_cast<u64>(row) * row_bytes : nullptr;
  cp_async_zfill(to + kOffset, from, row < rows);
}

MQ_DEVICE void cp_async_float(float* to, const float* from) {
  host::require_global("cp_async_float", from, 4);
  host::start_copy(to, from, 4);
}

MQ_DEVICE void cp_async_commit() { host::cp_async_commit(); }

template <int kPending>
MQ_DEVICE void cp_async_wait() {
  host::cp_async_wait(kPending);
}

// Reads both ends, so that a range outside its tensor is caught like any other access.
MQ_DEVICE void prefetch_l2(const void* from, u32 bytes, NoL2Policy = {}) {
  host::require_global("prefetch_l2", from, 16);
  if (bytes % 16) host::fail("prefetch_l2: %u bytes is not a multiple of 16", bytes);
  if (bytes == 0) return;
  const volatile u8* range = static_cast<const u8*>(from);
  [[maybe_unused]] const u8 first = range[0], last = range[bytes - 1];
}

MQ_DEVICE void prefetch_sector(const void* at) {
  host::require_global("prefetch_sector", at, 1);
  [[maybe_unused]] const u8 byte = *static_cast<const volatile u8*>(at);
}

MQ_DEVICE Vector<u32, 4> load_streaming(const void* from) {
  host::require_global("load_streaming", from, 16);
  return *static_cast<const Vector<u32, 4>*>(from);
}

template <int N>
MQ_DEVICE void store_if(bool wanted, void* to, const Vector<u32, N>& words) {
  if (!wanted) return;
  host::require_global("store_if", to, sizeof words);
  __builtin_memcpy(to, &words, sizeof words);
}

MQ_DEVICE void store_byte_if(bool wanted, u8* to, u32 word) {
  if (!wanted) return;
  host::require_global("store_byte_if", to, 1);
  *to = word;
}

MQ_DEVICE Quad load_cg(const float* from) {
  host::require_global("load_cg", from, 16);
  return {{from[0], from[1], from[2], from[3]}};
}

MQ_DEVICE int load_cg(const int* from) {
  host::require_global("load_cg", from, 4);
  return *from;
}

MQ_DEVICE int atomic_arrive(int* counter) {
  host::require_global("atomic_arrive", counter, 4);
  return (*counter)++;
}

MQ_DEVICE u32 atomic_increment(u32* counter) {
  host::require_global("atomic_increment", counter, 4);
  return (*counter)++;
}

MQ_DEVICE int atomic_add_smem(int* counter, int amount) {
  host::require_shared("atomic_add_smem", counter, 4, 4);
  const int old = *counter;
  *counter += amount;
  return old;
}

MQ_DEVICE void atomic_max_smem(int* largest, int value) {
  host::require_shared("atomic_max_smem", largest, 4, 4);
  if (value > *largest) *largest = value;
}

}  // namespace mq
