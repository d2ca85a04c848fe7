// Hopper's asynchronous MMA, which the four warps of a warpgroup issue together. Needs sm90a.
#pragma once
#include "ptx/mbarrier.cuh"

namespace mq {

// The address field of the matrix descriptor for an operand in shared memory, in units of 16 bytes. The wgmma functions
// below add the strides and the swizzle mode.
MQ_DEVICE u32 smem_descriptor(const void* start) { return (smem_address(start) & 0x3ffff) >> 4; }

// Must come between writing registers and a wgmma that reads them.
MQ_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
MQ_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for all but the latest kPending groups. Until then, they own their registers and shared memory.
template <int kPending>
MQ_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// A warpgroup gives up registers, or waits to take over those that another has given up.
template <int kRegisters>
MQ_DEVICE void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
MQ_DEVICE void setmaxnreg_inc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

#define MQ_BIND_EIGHT(as, i)                                                                              \
  as(accum[i]), as(accum[i + 1]), as(accum[i + 2]), as(accum[i + 3]), as(accum[i + 4]), as(accum[i + 5]), \
      as(accum[i + 6]), as(accum[i + 7])
#define MQ_ACCUM_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define MQ_ACCUM_32 MQ_ACCUM_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define MQ_ACCUM_48 MQ_ACCUM_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define MQ_ACCUM_64 MQ_ACCUM_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define MQ_ACCUM_80 MQ_ACCUM_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define MQ_ACCUM_96 MQ_ACCUM_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define MQ_ACCUM_112 MQ_ACCUM_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define MQ_ACCUM_128 MQ_ACCUM_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define MQ_ACCUM_192 \
  MQ_ACCUM_128       \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79" \
  ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define MQ_BIND_16(as) MQ_BIND_EIGHT(as, 0)
#define MQ_BIND_32(as) MQ_BIND_16(as), MQ_BIND_EIGHT(as, 8)
#define MQ_BIND_48(as) MQ_BIND_32(as), MQ_BIND_EIGHT(as, 16)
#define MQ_BIND_64(as) MQ_BIND_48(as), MQ_BIND_EIGHT(as, 24)
#define MQ_BIND_80(as) MQ_BIND_64(as), MQ_BIND_EIGHT(as, 32)
#define MQ_BIND_96(as) MQ_BIND_80(as), MQ_BIND_EIGHT(as, 40)
#define MQ_BIND_112(as) MQ_BIND_96(as), MQ_BIND_EIGHT(as, 48)
#define MQ_BIND_128(as) MQ_BIND_112(as), MQ_BIND_EIGHT(as, 56)
#define MQ_BIND_192(as) \
  MQ_BIND_128(as), MQ_BIND_EIGHT(as, 64), MQ_BIND_EIGHT(as, 72), MQ_BIND_EIGHT(as, 80), MQ_BIND_EIGHT(as, 88)

#define MQ_WGMMA(width, types, as, inputs, options)                                                            \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #width types " {" MQ_ACCUM_##width "}, " inputs options ";" \
               : MQ_BIND_##width(as)                                                                           \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(descriptor), "n"(kAccumulates ? 1 : 0))

#define MQ_WGMMA_OF_WIDTH(width, inputs)                                                                     \
  if constexpr (kMmaN == width) {                                                                            \
    if constexpr (kSame<Operands, F16>) MQ_WGMMA(width, "k16.f32.f16.f16", "+f", inputs, ", 1, 1, 0");       \
    if constexpr (kSame<Operands, BF16>) MQ_WGMMA(width, "k16.f32.bf16.bf16", "+f", inputs, ", 1, 1, 0");    \
    if constexpr (kSame<Operands, E4m3ByE4m3>) MQ_WGMMA(width, "k32.f32.e4m3.e4m3", "+f", inputs, ", 1, 1"); \
    if constexpr (kSame<Operands, E5m2ByE4m3>) MQ_WGMMA(width, "k32.f32.e5m2.e4m3", "+f", inputs, ", 1, 1"); \
    if constexpr (kSame<Operands, Int8ByInt8>) MQ_WGMMA(width, "k32.s32.s8.s8", "+r", inputs, "");           \
  }

// RS: A from registers, and B from shared memory. A is the weights, so the MMA's N is the GEMM's M. For each warp,
// accum[16 x kMmaN] = a[16 x 32 bytes] b[32 bytes x kMmaN], plus the old accumulators if kAccumulates.
//   b:        tokens of 128 bytes with the 128-byte swizzle, as ptx/tma.cuh describes it
//   a[i]:     row g + 8 (i % 2), the four bytes from 4t + 16 (i / 2) on
//   accum[i]: row g + 8 (i / 2 % 2), token 8 (i / 4) + 2t + i % 2
template <class Operands, int kMmaN, bool kAccumulates, int kAccums>
MQ_DEVICE void wgmma_rs(typename AccumOf<Operands>::Type (&accum)[kAccums], const u32 (&a)[4], u32 b) {
  static_assert(kMmaN % 16 == 0 && kMmaN <= 128, "the macros above spell out only these shapes");
  static_assert(kMmaN <= 2 * kAccums, "a thread has an accumulator for every second token");
  // The 128-byte swizzle, and a stride of 1024 bytes for each eight tokens.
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

#define MQ_WGMMA_SS(width, inputs)                                                                                \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #width "k32.f32.e4m3.e4m3 {" MQ_ACCUM_##width "}, " inputs ";" \
               : MQ_BIND_##width("+f")                                                                            \
               : "l"(1ull << 62 | 64ull << 32 | tokens), "l"(2ull << 62 | 32ull << 32 | rows),                    \
                 "n"(kAccumulates ? 1 : 0))

// SS: both E4M3 operands from shared memory. A is 64 tokens, of which each warp takes 16, and B is 128 or 192 rows of
// weights.
//   tokens:   with the 128-byte swizzle, as above
//   rows:     with the 64-byte swizzle: 64 bytes apart from a multiple of 512, and vector indices XOR row / 2 % 4
//   accum[i]: token g + 8 (i / 2 % 2), row 8 (i / 4) + 2t + i % 2
template <bool kAccumulates, int kAccums>
MQ_DEVICE void wgmma_ss(float (&accum)[kAccums], u32 tokens, u32 rows) {
  static_assert(kAccums == 64 || kAccums == 96, "the macros above spell out only these shapes");
  if constexpr (kAccums == 64) MQ_WGMMA_SS(128, "%64, %65, %66, 1, 1");
  if constexpr (kAccums == 96) MQ_WGMMA_SS(192, "%96, %97, %98, 1, 1");
}

}  // namespace mq
