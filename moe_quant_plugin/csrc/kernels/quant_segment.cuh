// What the kernels that quantize activations to 8 bits have in common.
//
// A quantized row covers all packed columns, padding included. Its values are permuted by the weight format's Order, so
// that 8-bit MMAs can use the same packed weights as 16-bit ones.
#pragma once
#include "dequant/orders.cuh"
#include "epilogue/amax.cuh"
#include "mainloop/operands.cuh"

namespace mq {

struct QuantParams {
  Input input;
  Vector<u32, 8>* quantized;  // [row][segment]
  float* scales;              // [row], or [row][block of four segments]
  const float* static_scale;  // null for dynamic scales
  const int* rows_in_use;     // if not null, QuantPerToken skips the rows from there on
  u32 rows;
  u32 segments;  // of 32 columns, in a row
};

// The two targets. `scale` maps amax to the type's largest value. `pair` quantizes two values into a word's low bytes.
struct ToInt8 {
  static MQ_DEVICE float scale(int amax) { return clamp_scale(float_from_bits(amax) * (1.0f / 127)); }
  static MQ_DEVICE u32 pair(float first, float second, float inverse) {
    return permute_bytes(bits_of(first * inverse + kIntegerFloat), bits_of(second * inverse + kIntegerFloat), 0x40);
  }
};

struct ToFp8 {
  static MQ_DEVICE float scale(int amax) { return fp8_scale(amax); }
  static MQ_DEVICE u32 pair(float first, float second, float inverse) {
    return round_to_e4m3(first * inverse, second * inverse);
  }
};

// 32 packed columns of a row, in one thread's registers. Columns outside the activations are zeros.
template <class T, class Target, class Order>
class QuantSegment {
  static_assert(Order::position(32) == 32, "an Order permutes within 32 columns");

 public:
  MQ_DEVICE QuantSegment(const Input& input, u32 row, u32 segment) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const u32 column = 32 * segment + 8 * i - input.lead;
      if (column < input.columns) pairs_[i] = *reinterpret_cast<const Vector<u32, 4>*>(input.at(row, column));
    }
  }

  MQ_DEVICE int amax() const {
    int amax = 0;
#pragma unroll
    for (int i = 0; i < 32; ++i) amax = max_bits(amax, abs_bits(value(i)));
    return amax;
  }

  MQ_DEVICE Vector<u32, 8> quantize(float scale) const {
    const float inverse = reciprocal(scale);
    float values[32];
#pragma unroll
    for (int i = 0; i < 32; ++i) values[Order::position(i)] = value(i);
    const auto pair = [&](int i) { return Target::pair(values[i], values[i + 1], inverse); };
    Vector<u32, 8> bytes;
#pragma unroll
    for (int i = 0; i < 8; ++i) bytes.at[i] = permute_bytes(pair(4 * i), pair(4 * i + 2), 0x5410);
    return bytes;
  }

 private:
  MQ_DEVICE float value(int i) const { return to_float<T>(pairs_[i / 8].at[i / 2 % 4] >> 16 * (i % 2)); }

  Vector<u32, 4> pairs_[4] = {};
};

}  // namespace mq
