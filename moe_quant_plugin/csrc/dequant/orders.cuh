// The orders in which 8-bit MMAs need the columns of their activations.
//
// The Marlin layout gives a lane other columns than an 8-bit MMA expects. The weights have only that one layout, so the
// activations are permuted to match as they are quantized. `position` is the place, in such a row, of the value that
// multiplies a column of the weights.
#pragma once
#include "ptx/thread.cuh"

namespace mq {

// For 8-bit codes, whose words are the operand.
struct ByteOrder {
  static MQ_DEVICE constexpr u32 position(u32 column) {
    return (column & ~15u) | (column & 7) << 1 | (column >> 3 & 1);
  }
};

// For 4-bit codes that a mask extracts: a register has a word's even nibbles, or its odd ones.
struct MaskOrder {
  static MQ_DEVICE constexpr u32 position(u32 column) {
    return (column & ~31u) | (column & 8) << 1 | (column & 7) << 1 | (column >> 4 & 1);
  }
};

// For 4-bit codes that prmt looks up in a table: a register has a word's low four nibbles, or its high four.
struct LookupOrder {
  static MQ_DEVICE constexpr u32 position(u32 column) {
    return (column & ~31u) | (column & 1) << 4 | (column & 6) << 1 | (column >> 3 & 3);
  }
};

}  // namespace mq
