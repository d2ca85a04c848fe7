// Warp-wide matrix instructions. Lane l has g = l / 4 and t = l % 4.
#pragma once
#include "ptx/memory.cuh"

namespace mq {

// Loads four 8x8 matrices of 16-bit values from shared memory. Lane l points at the 16 bytes of row l % 8 of
// matrix l / 8, and receives in to[i] elements 2t and 2t + 1 of row g of matrix i.
MQ_DEVICE void load_matrices(u32 (&to)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(shared_address(row))
               : "memory");
}

// sums[16 x 8] += a[16 x 16] b[16 x 8].
//   a[i]:    row g + 8 (i % 2), columns 2t + 8 (i / 2) and the next
//   b0, b1:  column g, rows 2t (b0) or 2t + 8 (b1) and the next
//   sums[i]: row g + 8 (i / 2), column 2t + i % 2
template <class T>
MQ_DEVICE void mma(float (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1) {
#define MQ_MMA(type)                                                            \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "            \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"         \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])              \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (T::kIsBf16) {
    MQ_MMA("bf16");
  } else {
    MQ_MMA("f16");
  }
#undef MQ_MMA
}

}  // namespace mq
