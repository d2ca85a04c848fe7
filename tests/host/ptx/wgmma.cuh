// The host twin of csrc/ptx/wgmma.cuh.
#pragma once
#include "ptx/mbarrier.cuh"

namespace mq {

MQ_DEVICE u32 smem_descriptor(const void* start) { return (static_cast<const u8*>(start) - dynamic_smem()) >> 4; }

MQ_DEVICE void wgmma_fence() { host::wgmma_fence(); }
MQ_DEVICE void wgmma_commit() { host::wgmma_commit(); }

template <int kPending>
MQ_DEVICE void wgmma_wait() {
  host::wgmma_wait(kPending);
}

template <int kRegisters>
MQ_DEVICE void setmaxnreg_dec() {}

template <int kRegisters>
MQ_DEVICE void setmaxnreg_inc() {}

template <class Operands, int kMmaN, bool kAccumulates, int kAccums>
MQ_DEVICE void wgmma_rs(typename AccumOf<Operands>::Type (&accum)[kAccums], const u32 (&a)[4], u32 b) {
  static_assert(kMmaN % 16 == 0 && kMmaN <= 128 && kMmaN <= 2 * kAccums);
  using Type = host::Wgmma::Type;
  constexpr Type kFp8 = kSame<Operands, E4m3ByE4m3> ? Type::kE4m3 : Type::kE5m2;
  constexpr Type k8Bit = kSame<Operands, Int8ByInt8> ? Type::kInt8 : kFp8;
  constexpr Type kA = kSame<Operands, F16> ? Type::kF16 : kSame<Operands, BF16> ? Type::kBf16 : k8Bit;
  host::start_wgmma({kA, kA == Type::kE5m2 ? Type::kE4m3 : kA, kMmaN, kAccumulates, accum, a, 16 * b});
}

template <bool kAccumulates, int kAccums>
MQ_DEVICE void wgmma_ss(float (&accum)[kAccums], u32 tokens, u32 rows) {
  using Type = host::Wgmma::Type;
  host::start_wgmma({Type::kE4m3, Type::kE4m3, 2 * kAccums, kAccumulates, accum, nullptr, 16 * rows, 16 * tokens});
}

}  // namespace mq
