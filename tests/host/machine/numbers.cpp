// Arithmetic on 16-bit floats and the warp's matrix instructions. Built once, with the optimizer on.
#include <cstring>

#include "machine.h"

namespace mq::host {
namespace {

constexpr unsigned kNan = 0x7fff;  // the only NaN that a GPU produces, in either type

float from_bits(unsigned bits) { return __builtin_bit_cast(float, bits); }
unsigned to_bits(float value) { return __builtin_bit_cast(unsigned, value); }

struct F16Table {
  float values[1 << 16];

  F16Table() {
    for (unsigned bits = 0; bits < 1 << 15; ++bits) {
      const unsigned exponent = bits >> 10, fraction = bits & 0x3ff;
      if (exponent == 31) {
        values[bits] = fraction ? __builtin_nanf("") : __builtin_inff();
      } else {
        values[bits] = exponent ? __builtin_ldexpf(1024 + fraction, int(exponent) - 25) : fraction * 0x1p-24f;
      }
      values[bits | 0x8000] = -values[bits];
    }
  }
} const f16_table;

float first_of(bool is_bf16, unsigned pair) {
  return is_bf16 ? from_bits(pair << 16) : f16_table.values[pair & 0xffff];
}
float second_of(bool is_bf16, unsigned pair) { return first_of(is_bf16, pair >> 16); }

// Drops the low bits, rounding to nearest and ties to even. A carry moves into the exponent, as it should.
unsigned round_off(unsigned bits, int dropped) {
  return (bits + (1u << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
}

unsigned narrow(bool is_bf16, float value) {
  if (value != value) return kNan;
  if (is_bf16) return round_off(to_bits(value), 16);
  const unsigned sign = to_bits(value) >> 16 & 0x8000;
  const float size = __builtin_fabsf(value);
  if (size >= 0x1p16f) return sign | 0x7c00;
  // Floats just above 0.5 lie 2^-24 apart, as FP16's subnormals do, so this addition does the rounding.
  if (size < 0x1p-14f) return sign | (to_bits(size + 0.5f) - to_bits(0.5f));
  return sign | round_off(to_bits(size) - ((127 - 15) << 23), 13);
}

unsigned narrow_pair(bool is_bf16, float first, float second) {
  return narrow(is_bf16, first) | narrow(is_bf16, second) << 16;
}

template <bool kIsBf16>
void mma(void* const* operands_by_lane) {
  using Row = float __attribute__((vector_size(8 * sizeof(float))));
  float a[16][16];
  Row b[16], accum[16];
  for (int lane = 0; lane < kLanes; ++lane) {
    const MmaOperands& operands = *static_cast<MmaOperands*>(operands_by_lane[lane]);
    const int g = lane / 4, t = lane % 4;
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) {
      a[g + 8 * (i % 2)][2 * t + 8 * (i / 2)] = first_of(kIsBf16, operands.a[i]);
      a[g + 8 * (i % 2)][2 * t + 8 * (i / 2) + 1] = second_of(kIsBf16, operands.a[i]);
      accum[g + 8 * (i / 2)][2 * t + i % 2] = operands.accum[i];
    }
#pragma GCC unroll 2
    for (int i = 0; i < 2; ++i) {
      b[2 * t + 8 * i][g] = first_of(kIsBf16, operands.b[i]);
      b[2 * t + 8 * i + 1][g] = second_of(kIsBf16, operands.b[i]);
    }
  }
  // The products are exact. The order and rounding of the additions are unspecified on a GPU.
  for (int row = 0; row < 16; ++row) {
    Row products = a[row][0] * b[0];
#pragma GCC unroll 16
    for (int k = 1; k < 16; ++k) products += a[row][k] * b[k];
    accum[row] += products;
  }
  for (int lane = 0; lane < kLanes; ++lane) {
    float* to = static_cast<MmaOperands*>(operands_by_lane[lane])->accum;
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) to[i] = accum[lane / 4 + 8 * (i / 2)][2 * (lane % 4) + i % 2];
  }
}

}  // namespace

float to_float(bool is_bf16, unsigned short bits) { return first_of(is_bf16, bits); }

float e4m3_to_float(unsigned char byte) {
  return (byte & 0x7f) == 0x7f ? __builtin_nanf("") : 256 * to_float(false, (byte & 0x80) << 8 | (byte & 0x7f) << 7);
}

unsigned round_to_pair(bool is_bf16, float first, float second) { return narrow_pair(is_bf16, first, second); }

unsigned round_to_e4m3(float value) {
  if (value != value) return 0x7f;
  const unsigned sign = to_bits(value) >> 24 & 0x80;
  const float size = __builtin_fminf(__builtin_fabsf(value), 448);
  if (size < 0x1p-6f) return sign | (to_bits(size + 0x1p14f) - to_bits(0x1p14f));  // as for FP16's subnormals
  return sign | round_off(to_bits(size) - ((127 - 7) << 23), 20);
}

// FP32 has more than twice the digits of either type, so rounding first to it never changes the result.
unsigned multiply_pairs(bool is_bf16, unsigned a, unsigned b) {
  return narrow_pair(is_bf16, first_of(is_bf16, a) * first_of(is_bf16, b),
                     second_of(is_bf16, a) * second_of(is_bf16, b));
}

unsigned subtract_pairs(bool is_bf16, unsigned a, unsigned b) {
  return narrow_pair(is_bf16, first_of(is_bf16, a) - first_of(is_bf16, b),
                     second_of(is_bf16, a) - second_of(is_bf16, b));
}

void mma_f16(void* const* operands_by_lane) { mma<false>(operands_by_lane); }
void mma_bf16(void* const* operands_by_lane) { mma<true>(operands_by_lane); }

void mma_int8(void* const* operands_by_lane) {
  const auto operands = [&](int lane) { return static_cast<IntegerMmaOperands*>(operands_by_lane[lane]); };
  signed char a[16][32], b[8][32];
  for (int lane = 0; lane < kLanes; ++lane) {
    const int g = lane / 4, t = lane % 4;
    for (int i = 0; i < 4; ++i) memcpy(&a[g + 8 * (i % 2)][4 * t + 16 * (i / 2)], operands(lane)->a + i, 4);
    for (int i = 0; i < 2; ++i) memcpy(&b[g][4 * t + 16 * i], operands(lane)->b + i, 4);
  }
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int i = 0; i < 4; ++i) {
      int sum = 0;
      for (int k = 0; k < 32; ++k) sum += a[lane / 4 + 8 * (i / 2)][k] * b[2 * (lane % 4) + i % 2][k];
      operands(lane)->accum[i] += sum;
    }
  }
}

void ldmatrix_x4(void* const* operands_by_lane) {
  const auto operands = [&](int lane) { return static_cast<MatrixOperands*>(operands_by_lane[lane]); };
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int i = 0; i < 4; ++i) {
      const char* row = static_cast<const char*>(operands(8 * i + lane / 4)->row);
      memcpy(operands(lane)->to + i, row + 4 * (lane % 4), 4);
    }
  }
}

}  // namespace mq::host
