// From the largest magnitude (amax) of some activations to their scale, for all code that quantizes them.
//
// Magnitudes are compared as the integers that their bits spell. That orders them correctly, puts NaN on top so that it
// reaches the scale, and allows integer atomics and warp reductions.
#pragma once
#include "ptx/arithmetic.cuh"

namespace mq {

MQ_DEVICE int abs_bits(float value) { return bits_of(value) & 0x7fffffff; }
MQ_DEVICE int max_bits(int a, int b) { return a < b ? b : a; }

// The amax over the lanes that differ from this one only in bits kFirst to kLast.
template <u32 kFirst, u32 kLast>
MQ_DEVICE int amax_across_lanes(int amax) {
  static_assert(!(kFirst & (kFirst - 1)) && !(kLast & (kLast - 1)) && kLast < 32, "single bits of a lane's index");
#pragma unroll
  for (u32 bit = kFirst; bit <= kLast; bit *= 2) amax = max_bits(amax, shfl_xor(amax, bit));
  return amax;
}

// Raises a scale to where its reciprocal is finite, so that zero and tiny rows quantize to zeros and not to NaN.
MQ_DEVICE float clamp_scale(float scale) { return max_nan(scale, 0x1p-126f); }

// The scale that maps amax to 448, the largest E4M3 value.
MQ_DEVICE float fp8_scale(int amax) { return clamp_scale(float_from_bits(amax) * (1.0f / 448)); }

}  // namespace mq
