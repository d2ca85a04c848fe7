// The host twin of csrc/ptx/arithmetic.cuh.
#pragma once
#include "ptx/thread.cuh"

namespace mq {

MQ_DEVICE int count_bits(u32 word) { return __builtin_popcount(word); }
MQ_DEVICE int count_leading_zeros(u32 word) { return word ? __builtin_clz(word) : 32; }
MQ_DEVICE u32 rotate_right(u32 word, int bits) { return (u64{word} << 32 | word) >> bits; }

MQ_DEVICE u32 permute_bytes(u32 low, u32 high, u32 selector) {
  const auto byte = [&](int i) {
    const u32 which = selector >> 4 * i & 7;
    return ((which < 4 ? low : high) >> 8 * (which % 4) & 0xff) << 8 * i;
  };
  return byte(0) | byte(1) | byte(2) | byte(3);
}

MQ_DEVICE u32 permute_bytes_or_signs(u32 low, u32 high, u32 selector) {
  u32 bytes = permute_bytes(low, high, selector);
  for (int i = 0; i < 4; ++i) {
    if (selector >> 4 * i & 8) bytes = bytes >> 8 * i & 0x80 ? bytes | 0xffu << 8 * i : bytes & ~(0xffu << 8 * i);
  }
  return bytes;
}

MQ_DEVICE u32 and_xor(u32 a, u32 mask, u32 b) { return (a & mask) ^ b; }

MQ_DEVICE u32 multiply_add(u32 a, u32 b, u32 c) { return a * b + c; }

MQ_DEVICE float float_from_bits(u32 bits) { return __builtin_bit_cast(float, bits); }
MQ_DEVICE u32 bits_of(float value) { return __builtin_bit_cast(u32, value); }

MQ_DEVICE float min_nan(float a, float b) { return a != a || b != b ? float_from_bits(0x7fffffff) : a < b ? a : b; }
MQ_DEVICE float max_nan(float a, float b) { return a != a || b != b ? float_from_bits(0x7fffffff) : a < b ? b : a; }

template <class T>
MQ_DEVICE u32 multiply_pairs(u32 a, u32 b) {
  return host::multiply_pairs(T::kIsBf16, a, b);
}

template <class T>
MQ_DEVICE u32 subtract_pairs(u32 a, u32 b) {
  return host::subtract_pairs(T::kIsBf16, a, b);
}

// Exact in FP32 for the sizes that kernels use, so rounding through it changes nothing.
MQ_DEVICE u32 multiply_add_bf16_pairs(u32 a, u32 b, u32 c) {
  const auto of = [&](int shift) {
    const auto half = [&](u32 pair) { return host::to_float(true, pair >> shift); };
    return __builtin_fmaf(half(a), half(b), half(c));
  };
  return host::round_to_pair(true, of(0), of(16));
}

template <int kWhich>
MQ_DEVICE u32 broadcast(u32 pair) {
  return (pair >> 16 * kWhich & 0xffff) * 0x10001;
}

template <class T>
MQ_DEVICE u32 round_to_pair(float first, float second) {
  return host::round_to_pair(T::kIsBf16, first, second);
}

MQ_DEVICE u32 round_to_e4m3(float first, float second) {
  return host::round_to_e4m3(first) | host::round_to_e4m3(second) << 8;
}

MQ_DEVICE u32 e4m3_to_f16_pair(u16 bytes) {
  return host::round_to_pair(false, host::e4m3_to_float(bytes), host::e4m3_to_float(bytes >> 8));
}

template <class T>
MQ_DEVICE float to_float(u16 bits) {
  return host::to_float(T::kIsBf16, bits);
}

MQ_DEVICE float reciprocal(float x) { return 1.0f / x; }
MQ_DEVICE float exponential(float x) { return __builtin_expf(x); }
MQ_DEVICE float sigmoid(float x) { return 1.0f / (1.0f + __builtin_expf(-x)); }
MQ_DEVICE float hyperbolic_tangent(float x) { return __builtin_tanhf(x); }
MQ_DEVICE float error_function(float x) { return __builtin_erff(x); }

template <u32 kValue>
MQ_DEVICE u32 constant_in_register(u32) {
  return kValue;
}

}  // namespace mq
