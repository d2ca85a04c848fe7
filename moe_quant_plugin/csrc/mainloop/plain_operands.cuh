// The operands of a linear layer that is not quantized: out = x @ weights.T + bias, with all four of one type.
#pragma once
#include "types.cuh"

namespace mq {

struct PlainGemmParams {
  const u8 *x, *weights;  // every row is 16-byte aligned
  const void* bias;       // may be null
  void* out;              // [m][n]
  i64 x_row_bytes;
  u32 m, n;
  u32 vectors;  // of 16 bytes, in a row
};

}  // namespace mq
