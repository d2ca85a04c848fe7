// Hopper's asynchronous MMA, which the four warps of a warpgroup issue together. Needs sm90a.
#pragma once
#include "ptx/barriers.cuh"

namespace mq {

// Names a B operand: 32 bytes of each token, starting here for token 0. Tokens lie 128 bytes apart, from a multiple
// of 1024 on, with the 16-byte pieces of each permuted by token % 8. Adding 1 moves the start by 16 bytes.
MQ_DEVICE u32 describe_tokens(const void* start) { return (shared_address(start) & 0x3ffff) >> 4; }

// Must come between writing registers and a wgmma that reads them.
MQ_DEVICE void open_wgmma_group() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
MQ_DEVICE void commit_wgmma_group() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for all but the latest kPending groups. Until then, they own their registers and shared memory.
template <int kPending>
MQ_DEVICE void wait_wgmma_groups() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// A warpgroup hands registers back, or waits to take up what others handed back.
template <int kRegisters>
MQ_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
MQ_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

#define MQ_BIND_EIGHT(as, i)                                                                       \
  as(sums[i]), as(sums[i + 1]), as(sums[i + 2]), as(sums[i + 3]), as(sums[i + 4]), as(sums[i + 5]), \
      as(sums[i + 6]), as(sums[i + 7])
#define MQ_SUMS_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define MQ_SUMS_32 MQ_SUMS_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define MQ_SUMS_48 MQ_SUMS_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define MQ_SUMS_64 MQ_SUMS_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define MQ_SUMS_80 MQ_SUMS_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define MQ_SUMS_96 MQ_SUMS_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define MQ_SUMS_112 MQ_SUMS_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define MQ_SUMS_128 MQ_SUMS_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define MQ_BIND_16(as) MQ_BIND_EIGHT(as, 0)
#define MQ_BIND_32(as) MQ_BIND_16(as), MQ_BIND_EIGHT(as, 8)
#define MQ_BIND_48(as) MQ_BIND_32(as), MQ_BIND_EIGHT(as, 16)
#define MQ_BIND_64(as) MQ_BIND_48(as), MQ_BIND_EIGHT(as, 24)
#define MQ_BIND_80(as) MQ_BIND_64(as), MQ_BIND_EIGHT(as, 32)
#define MQ_BIND_96(as) MQ_BIND_80(as), MQ_BIND_EIGHT(as, 40)
#define MQ_BIND_112(as) MQ_BIND_96(as), MQ_BIND_EIGHT(as, 48)
#define MQ_BIND_128(as) MQ_BIND_112(as), MQ_BIND_EIGHT(as, 56)

#define MQ_WGMMA(width, types, as, inputs, options)                                                            \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #width types " {" MQ_SUMS_##width "}, " inputs options ";" \
               : MQ_BIND_##width(as)                                                                           \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(descriptor), "n"(kAdds ? 1 : 0))

#define MQ_WGMMA_OF_WIDTH(width, inputs)                                                                     \
  if constexpr (kWidth == width) {                                                                           \
    if constexpr (kSame<Operands, F16>) MQ_WGMMA(width, "k16.f32.f16.f16", "+f", inputs, ", 1, 1, 0");       \
    if constexpr (kSame<Operands, BF16>) MQ_WGMMA(width, "k16.f32.bf16.bf16", "+f", inputs, ", 1, 1, 0");    \
    if constexpr (kSame<Operands, E4m3ByE4m3>) MQ_WGMMA(width, "k32.f32.e4m3.e4m3", "+f", inputs, ", 1, 1"); \
    if constexpr (kSame<Operands, E5m2ByE4m3>) MQ_WGMMA(width, "k32.f32.e5m2.e4m3", "+f", inputs, ", 1, 1"); \
    if constexpr (kSame<Operands, Int8ByInt8>) MQ_WGMMA(width, "k32.s32.s8.s8", "+r", inputs, "");           \
  }

// For each warp, sums[16 x kWidth] = a[16 x 32 bytes] b[32 bytes x kWidth], added to the old sums if kAdds.
//   a[i]:    row g + 8 (i % 2), the four bytes from 4t + 16 (i / 2) on
//   sums[i]: row g + 8 (i / 2 % 2), token 8 (i / 4) + 2t + i % 2
template <class Operands, int kWidth, bool kAdds, int kSums>
MQ_DEVICE void wgmma(typename SumOf<Operands>::Type (&sums)[kSums], const u32 (&a)[4], u32 b) {
  static_assert(kWidth % 16 == 0 && kWidth <= 128 && kWidth <= 2 * kSums);
  // The 128-byte permutation, and 1024 bytes from one eight tokens to the next.
  const u64 descriptor = 1ull << 62 | 64ull << 32 | b;
  MQ_WGMMA_OF_WIDTH(16, "{%8, %9, %10, %11}, %12, %13")
  MQ_WGMMA_OF_WIDTH(32, "{%16, %17, %18, %19}, %20, %21")
  MQ_WGMMA_OF_WIDTH(48, "{%24, %25, %26, %27}, %28, %29")
  MQ_WGMMA_OF_WIDTH(64, "{%32, %33, %34, %35}, %36, %37")
  MQ_WGMMA_OF_WIDTH(80, "{%40, %41, %42, %43}, %44, %45")
  MQ_WGMMA_OF_WIDTH(96, "{%48, %49, %50, %51}, %52, %53")
  MQ_WGMMA_OF_WIDTH(112, "{%56, %57, %58, %59}, %60, %61")
  MQ_WGMMA_OF_WIDTH(128, "{%64, %65, %66, %67}, %68, %69")
}

// The same for E4M3 operands that are both in shared memory: 64 tokens, of which a warp takes 16, by 128 rows.
// `tokens` is as describe_tokens says. `rows` names its start alike: rows lie 64 bytes apart, from a multiple of 512
// on, with the 16-byte pieces of each permuted by row / 2 % 4.
//   sums[i]: token g + 8 (i / 2 % 2), row 8 (i / 4) + 2t + i % 2
template <bool kAdds>
MQ_DEVICE void wgmma_direct(float (&sums)[64], u32 tokens, u32 rows) {
  asm volatile("wgmma.mma_async.sync.aligned.m64n128k32.f32.e4m3.e4m3 {" MQ_SUMS_128 "}, %64, %65, %66, 1, 1;"
               : MQ_BIND_128("+f")
               : "l"(1ull << 62 | 64ull << 32 | tokens), "l"(2ull << 62 | 32ull << 32 | rows), "n"(kAdds ? 1 : 0));
}

}  // namespace mq
