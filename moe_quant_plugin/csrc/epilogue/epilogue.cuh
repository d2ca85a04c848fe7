// What the epilogues have in common.
//
// Rows are numbered as formats/marlin.py does before it deals them to tiles: in a gated matrix, each gate row is
// followed by its up row. A main loop offers its results through `each_piece`, and an epilogue's `put` takes a piece.
#pragma once
#include "mainloop/operands.cuh"

namespace mq {

// One slot's sums for N neighbouring rows, from `row` on. A slot of -1 marks padding, which is not to be stored.
template <int N>
struct Piece {
  Vector<float, N> sums;
  Vector<float, N> scales;
  Vector<float, N> biases;
  float routing_weight;
  int slot;
  int row;

  MQ_DEVICE float product(int i) const { return sums.at[i] * scales.at[i]; }
};

// Where a column of one of a matrix's rows lies, in one multiplication for each further row.
template <class Value>
MQ_DEVICE Value* place_in(Value* matrix, u32 width, u32 row, u32 column) {
  const u32 row_bytes = width * sizeof(Value);
  return reinterpret_cast<Value*>(reinterpret_cast<u8*>(matrix + column) + u64{row} * row_bytes);
}

// Rounds and writes to matrix[row][column] and on, unless the row is -1. Unless the width is a multiple of N, some
// values may lie beyond it.
template <class T, bool kWholePieces, int N>
MQ_DEVICE void store_values(u16* matrix, int width, int row, int column, const Vector<float, N>& values) {
  Vector<u32, (N + 1) / 2> pairs;
#pragma unroll
  for (int i = 0; i < N; i += 2) pairs.at[i / 2] = round_to_pair<T>(values.at[i], values.at[(i + 1) % N]);
  u16* to = place_in(matrix, width, row, column);
  if constexpr (kWholePieces && N > 1) {
    store_if(row >= 0, to, pairs);
  } else if (row >= 0) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (i == 0 || column + i < width) to[i] = pairs.at[i / 2] >> 16 * (i % 2);
    }
  }
}

// The members that an epilogue need not define.
struct EpilogueDefaults {
  static constexpr bool kGated = false;
  // Whether the schedule reads what the kernel just before this one wrote.
  static constexpr bool kScheduleMustWait = false;

  template <class Params>
  static MQ_DEVICE const float* routing_weights(const Params&) {
    return nullptr;
  }

  template <class Self, class Results>
  static MQ_DEVICE void finish(const typename Self::Params& params, Results& results, int rows) {
    using T = typename Results::T;
    if (rows % 4 == 0) {
      results.each_piece(rows, [&](const auto& piece) { Self::template put<T, true>(params, piece, rows); });
    } else {
      results.each_piece(rows, [&](const auto& piece) { Self::template put<T, false>(params, piece, rows); });
    }
  }

  // The mma.sync kernel calls `begin` once in every block, even one without work, and `end` after each `finish`.
  template <int kThreads, class Params>
  static MQ_DEVICE void begin(const Params&) {}

  template <class Params, class Results, class Schedule>
  static MQ_DEVICE void end(const Params&, Results&, const Schedule&, int) {}
};

}  // namespace mq
