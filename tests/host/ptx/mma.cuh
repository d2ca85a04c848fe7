// The host twin of csrc/ptx/mma.cuh.
#pragma once
#include "ptx/memory.cuh"

namespace mq {

MQ_DEVICE void load_matrices(u32 (&to)[4], const void* row) {
  host::require_shared("load_matrices", row, 16, 16);
  host::MatrixOperands operands{to, row};
  host::across_warp(host::load_matrices, &operands);
}

template <class T>
MQ_DEVICE void mma(float (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  host::MmaOperands operands{sums, a, {b0, b1}};
  host::across_warp(T::kIsBf16 ? host::mma_bf16 : host::mma_f16, &operands);
}

}  // namespace mq
