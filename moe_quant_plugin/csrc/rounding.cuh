// What the kernels that round activations to 8 bits have in common.
//
// The rounded rows cover the packed columns, padding included, and their values lie in the weights' Order.
#pragma once
#include "decode/fp4_as_fp8.cuh"
#include "decode/fp8_as_fp8.cuh"
#include "decode/int4_as_int8.cuh"
#include "epilogue/fp8.cuh"
#include "mainloop/operands.cuh"

namespace mq {

struct RoundingParams {
  Input input;
  Vector<u32, 8>* rounded;   // [row][part]
  float* scales;             // [row], or [row][part / 4]
  const float* fixed_scale;  // null if the values set the scales
  u32 rows;
  u32 parts;  // of 32 columns
};

// `scale` maps the largest size to the type's, and `pair` rounds two values into the low bytes of a word.
struct Int8Bytes {
  static MQ_DEVICE float scale(int largest) { return usable_scale(float_from_bits(largest) * (1.0f / 127)); }
  static MQ_DEVICE u32 pair(float first, float second, float inverse) {
    return permute_bytes(bits_of(first * inverse + kIntegerFloat), bits_of(second * inverse + kIntegerFloat), 0x40);
  }
};

struct Fp8Bytes {
  static MQ_DEVICE float scale(int largest) { return fp8_scale(largest); }
  static MQ_DEVICE u32 pair(float first, float second, float inverse) {
    return round_to_e4m3(first * inverse, second * inverse);
  }
};

// 32 packed columns of a row.
template <class T, class Bytes, class Order>
class RowPart {
 public:
  MQ_DEVICE RowPart(const Input& input, u32 row, u32 part) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const u32 column = 32 * part + 8 * i - input.lead;
      if (column < input.columns) pairs_[i] = *reinterpret_cast<const Vector<u32, 4>*>(input.at(row, column));
    }
  }

  MQ_DEVICE int largest() const {
    int largest = 0;
#pragma unroll
    for (int i = 0; i < 32; ++i) largest = larger_size(largest, size_bits(value(i)));
    return largest;
  }

  MQ_DEVICE Vector<u32, 8> round(float scale) const {
    const float inverse = reciprocal(scale);
    float values[32];
#pragma unroll
    for (int i = 0; i < 32; ++i) values[Order::position(i)] = value(i);
    const auto pair = [&](int i) { return Bytes::pair(values[i], values[i + 1], inverse); };
    Vector<u32, 8> bytes;
#pragma unroll
    for (int i = 0; i < 8; ++i) bytes.at[i] = permute_bytes(pair(4 * i), pair(4 * i + 2), 0x5410);
    return bytes;
  }

 private:
  MQ_DEVICE float value(int i) const { return widen<T>(pairs_[i / 8].at[i / 2 % 4] >> 16 * (i % 2)); }

  Vector<u32, 4> pairs_[4] = {};
};

}  // namespace mq
