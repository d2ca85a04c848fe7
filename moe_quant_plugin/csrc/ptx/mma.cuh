// ldmatrix and mma.sync. Throughout csrc/, lane l has g = l / 4 and t = l % 4, as in the PTX manual's figures.
#pragma once
#include "ptx/memory.cuh"

namespace mq {

// Loads four 8x8 matrices of 16-bit values from shared memory. Lane l points at the 16 bytes of row l % 8 of
// matrix l / 8, and receives in to[i] elements 2t and 2t + 1 of row g of matrix i.
MQ_DEVICE void ldmatrix_x4(u32 (&to)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(smem_address(row))
               : "memory");
}

// accum[16 x 8] += a[16 x 16] b[16 x 8].
//   a[i]:     row g + 8 (i % 2), columns 2t + 8 (i / 2) and the next
//   b0, b1:   column g, rows 2t (b0) or 2t + 8 (b1) and the next
//   accum[i]: row g + 8 (i / 2), column 2t + i % 2
template <class T>
MQ_DEVICE void mma(float (&accum)[4], const u32 (&a)[4], u32 b0, u32 b1) {
#if __CUDA_ARCH__ < 800
  static_assert(!T::kIsBf16, "Turing has no BF16 MMA");
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+f"(accum[0]), "+f"(accum[1]), "+f"(accum[2]), "+f"(accum[3])
        : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(half ? b1 : b0));
  }
#else
#define MQ_MMA(type)                                                    \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "    \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(accum[0]), "+f"(accum[1]), "+f"(accum[2]), "+f"(accum[3])  \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (T::kIsBf16) {
    MQ_MMA("bf16");
  } else {
    MQ_MMA("f16");
  }
#undef MQ_MMA
#endif
}

// The same with FP16 accumulators, which is twice as fast on Turing. accum[i]: row g + 8 i, columns 2t and 2t + 1.
MQ_DEVICE void mma_fp16_accum(u32 (&accum)[2], const u32 (&a)[4], u32 b0, u32 b1) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    asm("mma.sync.aligned.m16n8k8.row.col.f16.f16.f16.f16 {%0, %1}, {%2, %3}, {%4}, {%0, %1};"
        : "+r"(accum[0]), "+r"(accum[1])
        : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(half ? b1 : b0));
  }
}

// accum[16 x 8] += a[16 x 32] b[32 x 8], for E4M3 bytes laid out as in mma_int8. Needs sm89.
MQ_DEVICE void mma_fp8(float (&accum)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(accum[0]), "+f"(accum[1]), "+f"(accum[2]), "+f"(accum[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// accum[16 x 8] += a[16 x 32] b[32 x 8], for signed bytes. A register holds four where `mma` has two values.
MQ_DEVICE void mma_int8(int (&accum)[4], const u32 (&a)[4], u32 b0, u32 b1) {
#if __CUDA_ARCH__ < 800
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    asm("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"
        : "+r"(accum[i % 2 * 2]), "+r"(accum[i % 2 * 2 + 1])
        : "r"(a[i]), "r"(i / 2 ? b1 : b0));
  }
#else
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+r"(accum[0]), "+r"(accum[1]), "+r"(accum[2]), "+r"(accum[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#endif
}

}  // namespace mq
