// The host twin of csrc/ptx/wgmma.cuh.
#pragma once
#include "ptx/barriers.cuh"

namespace mq {

MQ_DEVICE u32 describe_tokens(const void* start) { return (static_cast<const u8*>(start) - shared_memory()) >> 4; }

MQ_DEVICE void open_wgmma_group() { host::open_wgmma_group(); }
MQ_DEVICE void commit_wgmma_group() { host::commit_wgmma_group(); }

template <int kPending>
MQ_DEVICE void wait_wgmma_groups() {
  host::wait_wgmma_groups(kPending);
}

template <int kRegisters>
MQ_DEVICE void shrink_registers() {}

template <int kRegisters>
MQ_DEVICE void grow_registers() {}

template <class Operands, int kWidth, bool kAdds, int kSums>
MQ_DEVICE void wgmma(typename SumOf<Operands>::Type (&sums)[kSums], const u32 (&a)[4], u32 b) {
  static_assert(kWidth % 16 == 0 && kWidth <= 128 && kWidth <= 2 * kSums);
  using Type = host::Wgmma::Type;
  constexpr Type kFp8 = kSame<Operands, E4m3ByE4m3> ? Type::kE4m3 : Type::kE5m2;
  constexpr Type k8Bit = kSame<Operands, Int8ByInt8> ? Type::kInt8 : kFp8;
  constexpr Type kA = kSame<Operands, F16> ? Type::kF16 : kSame<Operands, BF16> ? Type::kBf16 : k8Bit;
  host::start_wgmma({kA, kA == Type::kE5m2 ? Type::kE4m3 : kA, kWidth, kAdds, sums, a, 16 * b});
}

template <bool kAdds>
MQ_DEVICE void wgmma_direct(float (&sums)[64], u32 tokens, u32 rows) {
  using Type = host::Wgmma::Type;
  host::start_wgmma({Type::kE4m3, Type::kE4m3, 128, kAdds, sums, nullptr, 16 * rows, 16 * tokens});
}

}  // namespace mq
