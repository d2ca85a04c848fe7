// The host twin of csrc/ptx/mma.cuh.
#pragma once
#include "ptx/arithmetic.cuh"
#include "ptx/memory.cuh"

namespace mq {

MQ_DEVICE void ldmatrix_x4(u32 (&to)[4], const void* row) {
  host::require_shared("ldmatrix_x4", row, 16, 16);
  host::MatrixOperands operands{to, row};
  host::across_warp(host::ldmatrix_x4, &operands);
}

template <class T>
MQ_DEVICE void mma(float (&accum)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  host::MmaOperands operands{accum, a, {b0, b1}};
  host::across_warp(T::kIsBf16 ? host::mma_bf16 : host::mma_f16, &operands);
}

MQ_DEVICE void mma_fp16_accum(u32 (&accum)[2], const u32 (&a)[4], u32 b0, u32 b1) {
  for (int half = 0; half < 2; ++half) {
    float wide[4];
    for (int i = 0; i < 4; ++i) wide[i] = host::to_float(false, accum[i / 2] >> 16 * (i % 2));
    mma<F16>(wide, {a[2 * half], a[2 * half + 1], 0, 0}, half ? b1 : b0, 0);
    for (int i = 0; i < 2; ++i) accum[i] = host::round_to_pair(false, wide[2 * i], wide[2 * i + 1]);
  }
}

// Each half of the bytes is exact in FP16, and the order of the 32 products does not matter.
MQ_DEVICE void mma_fp8(float (&accum)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  for (int shift = 0; shift < 32; shift += 16) {
    const auto wide = [&](u32 word) { return e4m3_to_f16_pair(word >> shift); };
    mma<F16>(accum, {wide(a[0]), wide(a[1]), wide(a[2]), wide(a[3])}, wide(b0), wide(b1));
  }
}

MQ_DEVICE void mma_int8(int (&accum)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  host::IntegerMmaOperands operands{accum, a, {b0, b1}};
  host::across_warp(host::mma_int8, &operands);
}

}  // namespace mq
