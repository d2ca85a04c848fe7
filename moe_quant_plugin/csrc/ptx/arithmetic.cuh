// Bit operations, arithmetic on pairs of 16-bit floats, and the math of the activation functions.
#pragma once
#include "ptx/thread.cuh"

namespace mq {

MQ_DEVICE int count_bits(u32 word) { return __popc(word); }
MQ_DEVICE int count_leading_zeros(u32 word) { return __clz(word); }
MQ_DEVICE u32 rotate_right(u32 word, int bits) { return __funnelshift_r(word, word, bits); }

// Byte i of the result is byte (selector >> 4 i) & 7 of the eight bytes high:low.
MQ_DEVICE u32 permute_bytes(u32 low, u32 high, u32 selector) { return __byte_perm(low, high, selector); }

// prmt in full: as permute_bytes, but a selector digit of 8 or more gives eight copies of the selected byte's sign bit.
MQ_DEVICE u32 permute_bytes_or_signs(u32 low, u32 high, u32 selector) {
  u32 result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selector));
  return result;
}

// (a & mask) ^ b as one lop3. The compiler would use two instructions when `mask` and `b` are both constants.
MQ_DEVICE u32 and_xor(u32 a, u32 mask, u32 b) {
  u32 result;
  asm("lop3.b32 %0, %1, %2, %3, 0x6a;" : "=r"(result) : "r"(a), "r"(mask), "r"(b));
  return result;
}

// a * b + c as one mad. The compiler would split it in two, to factor out the constants.
MQ_DEVICE u32 multiply_add(u32 a, u32 b, u32 c) {
  u32 result;
  asm("mad.lo.u32 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

MQ_DEVICE float float_from_bits(u32 bits) { return __uint_as_float(bits); }
MQ_DEVICE u32 bits_of(float value) { return __float_as_uint(value); }

// Unlike fminf and fmaxf, these propagate NaN, so that clamping cannot hide one.
MQ_DEVICE float min_nan(float a, float b) {
#if __CUDA_ARCH__ >= 800
  float result;
  asm("min.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
#else
  return a < b || a != a ? a : b;
#endif
}

MQ_DEVICE float max_nan(float a, float b) {
#if __CUDA_ARCH__ >= 800
  float result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
#else
  return a > b || a != a ? a : b;
#endif
}

// Pair arithmetic rounds to nearest even and keeps subnormals. Before sm90, BF16 has only fma.
template <class T>
MQ_DEVICE u32 multiply_pairs(u32 a, u32 b) {
  u32 result;
  if constexpr (T::kIsBf16) {
#if __CUDA_ARCH__ >= 900
    asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
#else
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(0x80008000u));
#endif
  } else {
    asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
  }
  return result;
}

template <class T>
MQ_DEVICE u32 subtract_pairs(u32 a, u32 b) {
  u32 result;
  if constexpr (T::kIsBf16) {
#if __CUDA_ARCH__ >= 900
    asm("sub.rn.bf16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
#else
    asm("fma.rn.bf16x2 %0, %2, %3, %1;" : "=r"(result) : "r"(a), "r"(b), "r"(0xbf80bf80u));
#endif
  } else {
    asm("sub.rn.f16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
  }
  return result;
}

// a * b + c, rounded once.
MQ_DEVICE u32 multiply_add_bf16_pairs(u32 a, u32 b, u32 c) {
  u32 result;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

// Element kWhich of a pair, in both halves. As moves it is free: ptxas folds them into the consumer's operand selector.
template <int kWhich>
MQ_DEVICE u32 broadcast(u32 pair) {
  u16 half[2];
  u32 result;
  asm("mov.b32 {%0, %1}, %2;" : "=h"(half[0]), "=h"(half[1]) : "r"(pair));
  asm("mov.b32 %0, {%1, %1};" : "=r"(result) : "h"(half[kWhich]));
  return result;
}

template <class T>
MQ_DEVICE u32 round_to_pair(float first, float second) {
  u32 result;
  if constexpr (T::kIsBf16) {
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(result) : "f"(first), "f"(second));
  } else {
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(result) : "f"(first), "f"(second));
#else
    asm("{\n.reg .f16 a, b;\ncvt.rn.f16.f32 a, %1;\ncvt.rn.f16.f32 b, %2;\nmov.b32 %0, {a, b};\n}"
        : "=r"(result)
        : "f"(first), "f"(second));
#endif
  }
  return result;
}

// Rounds to two E4M3 bytes, with `first` in the low one. It saturates at 448. Needs sm89.
MQ_DEVICE u32 round_to_e4m3(float first, float second) {
  u16 result;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(result) : "f"(first), "f"(second));
  return result;
}

// Converts two E4M3 bytes, exactly. Needs sm89.
MQ_DEVICE u32 e4m3_to_f16_pair(u16 bytes) {
  u32 result;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(result) : "h"(bytes));
  return result;
}

template <class T>
MQ_DEVICE float to_float(u16 bits) {
  if constexpr (T::kIsBf16) {
    return float_from_bits(static_cast<u32>(bits) << 16);
  } else {
    float result;
    asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(bits));
    return result;
  }
}

// Accurate to 2 ulp, for magnitudes from 2^-126 to 2^126.
MQ_DEVICE float reciprocal(float x) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

MQ_DEVICE float exponential(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x * 1.44269504f));
  return power;
}

MQ_DEVICE float sigmoid(float x) { return reciprocal(1.0f + exponential(-x)); }
MQ_DEVICE float hyperbolic_tangent(float x) { return tanhf(x); }
MQ_DEVICE float error_function(float x) { return erff(x); }

// kValue, in a register that stays live for as long as it is used. ptxas gives a prmt's second constant a mov of its
// own at every use, and does not see that this one ignores `anything`.
template <u32 kValue>
MQ_DEVICE u32 constant_in_register(u32 anything) {
  return permute_bytes_or_signs(anything, kValue, 0x7654);
}

}  // namespace mq
