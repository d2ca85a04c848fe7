// The host twin of csrc/ptx/copies.cuh.
#pragma once
#include "ptx/memory.cuh"

namespace mq {

constexpr bool kHasCpAsync = __CUDA_ARCH__ >= 800;

template <int kCopies>
struct Copies {
#if __CUDA_ARCH__ >= 800
  MQ_DEVICE void start(int, void* to, const void* from, NoL2Policy) { cp_async(to, from); }
  MQ_DEVICE void start(int, void* to, const void* from, bool inside) { cp_async_zfill(to, from, inside); }
  MQ_DEVICE void commit() { cp_async_commit(); }
#else
  Vector<u32, 4> held[kCopies];
  void* targets[kCopies] = {};

  MQ_DEVICE void start(int index, void* to, const void* from, bool inside) {
    if (index >= kCopies || targets[index]) host::fail("Copies::start: copy %d is out of range or in flight", index);
    if (inside) host::require_global("Copies::start", from, 16);
    held[index] = inside ? *static_cast<const Vector<u32, 4>*>(from) : Vector<u32, 4>{};
    targets[index] = to;
  }

  MQ_DEVICE void start(int index, void* to, const void* from, NoL2Policy) { start(index, to, from, true); }
  MQ_DEVICE void commit() {}

  MQ_DEVICE void land(int index, void* to) {
    if (targets[index] != to) host::fail("Copies::land: copy %d was not started for this address", index);
    host::require_shared("Copies::land", to, 16, 16);
    *static_cast<Vector<u32, 4>*>(to) = held[index];
    targets[index] = nullptr;
  }
#endif
};

#if __CUDA_ARCH__ >= 800
MQ_DEVICE void start_copy(void* to, const void* from, NoL2Policy) { cp_async(to, from); }
MQ_DEVICE void start_copy(void* to, const void* from, bool inside) { cp_async_zfill(to, from, inside); }
#else
MQ_DEVICE void start_copy(void* to, const void* from, bool inside) {
  if (inside) host::require_global("start_copy", from, 16);
  host::require_shared("start_copy", to, 16, 16);
  *static_cast<Vector<u32, 4>*>(to) = inside ? *static_cast<const Vector<u32, 4>*>(from) : Vector<u32, 4>{};
}

MQ_DEVICE void start_copy(void* to, const void* from, NoL2Policy) { start_copy(to, from, true); }
#endif

}  // namespace mq
