// Rounding activations to E4M3, with an FP32 scale for each 128 values of a row.
#pragma once
#include "ptx/arithmetic.cuh"

namespace mq {

// Compared as integers, these order sizes correctly and put NaN on top.
MQ_DEVICE int size_bits(float value) { return bits_of(value) & 0x7fffffff; }
MQ_DEVICE int larger_size(int a, int b) { return a < b ? b : a; }

// The largest of the sizes in the lanes that differ only in bits kFirst to kLast, both powers of two.
template <u32 kFirst, u32 kLast>
MQ_DEVICE int largest_across_lanes(int size) {
#pragma unroll
  for (u32 bit = kFirst; bit <= kLast; bit *= 2) size = larger_size(size, from_partner(size, bit));
  return size;
}

// Never so small that its reciprocal overflows.
MQ_DEVICE float usable_scale(float scale) { return larger(scale, 0x1p-126f); }

// Maps the largest size to 448.
MQ_DEVICE float fp8_scale(int largest) { return usable_scale(float_from_bits(largest) * (1.0f / 448)); }

}  // namespace mq
