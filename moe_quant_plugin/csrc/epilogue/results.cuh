// A block's sums in shared memory, where any thread can read four neighbouring rows of a token.
#pragma once
#include "mainloop/operands.cuh"
#include "ptx/arithmetic.cuh"

namespace mq {

// Rounds and writes row[column] to row[column + 3], as far as they lie in a row of `width`.
template <class T>
MQ_DEVICE void store_quad(u16* row, int column, int width, const Quad& quad) {
  const Vector<u32, 2> pairs = {{round_to_pair<T>(quad.at[0], quad.at[1]), round_to_pair<T>(quad.at[2], quad.at[3])}};
  if (width % 4 == 0) {
    *reinterpret_cast<Vector<u32, 2>*>(row + column) = pairs;
    return;
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (column + i < width) row[column + i] = pairs.at[i / 2] >> 16 * (i % 2);
  }
}

template <class Format, class Tile>
struct Results {
  using T = typename Format::Activation;
  static constexpr int kRows = Tile::kRows, kThreads = Tile::kThreads;

  // The four spare floats spread a warp's writes over all banks.
  using Sums = float[Tile::kDepthWarps][Tile::kTokens][kRows + 4];

  // What the epilogue needs from global memory, fetched while the first stages load.
  struct alignas(16) Factors {
    float scales[kRows];
    float biases[kRows];
    float routing_weights[Tile::kTokens];
    int is_last[Tile::kTokens];  // for epilogue/combine.cuh
  };

  Sums& sums;
  Factors& factors;
  int row_block;
  int tokens;

  template <bool kGated, class SlotOf>
  MQ_DEVICE void load_factors(const Weights& weights, int expert, const float* routing_weights, SlotOf slot_of) {
#pragma unroll 1
    for (u32 i = thread_index(); i < kRows; i += kThreads) {
      const u32 packed = row_block * kRows + i, outputs = kGated ? weights.rows / 2 : weights.rows;
      const u32 output = kGated ? packed / 16 * 8 + packed % 8 : packed;
      const i64 row = static_cast<i64>(expert) * weights.rows + output + (kGated ? packed / 8 % 2 * outputs : 0);
      const float scale = weights.row_scales && output < outputs ? weights.row_scales[row] : 1.0f;
      factors.biases[i] = weights.bias && output < outputs ? widen<T>(weights.bias[row]) : 0.0f;
      factors.scales[i] = scale * Format::kRestore;
    }
#pragma unroll 1
    for (int token = kThreads - 1 - thread_index(); token < tokens; token += kThreads) {
      factors.routing_weights[token] = routing_weights ? routing_weights[slot_of(token)] : 1.0f;
    }
  }

  // Rows `row` to `row` + 3 of the block: weight * (W x) + bias. The warps' parts are added in a fixed order.
  MQ_DEVICE Quad quad(int token, int row, float weight = 1.0f) const {
    Quad total = at(sums[0][token] + row);
#pragma unroll
    for (int part = 1; part < Tile::kDepthWarps; ++part) {
      const Quad more = at(sums[part][token] + row);
#pragma unroll
      for (int i = 0; i < 4; ++i) total.at[i] += more.at[i];
    }
    const Quad scales = at(factors.scales + row), biases = at(factors.biases + row);
#pragma unroll
    for (int i = 0; i < 4; ++i) total.at[i] = total.at[i] * scales.at[i] * weight + biases.at[i];
    return total;
  }

  // Shares out the block's kWidth outputs a token in fours, as visit(token, first of the four in the block, in the row).
  template <int kWidth, class Visit>
  MQ_DEVICE void each_quad(int width, Visit visit) const {
    constexpr u32 kQuads = kWidth / 4;
    static_assert(kThreads % kQuads == 0, "a thread keeps its column");
    const int local = thread_index() % kQuads * 4, column = row_block * kWidth + local;
    if (column >= width) return;
#pragma unroll 1
    for (int token = thread_index() / kQuads; token < tokens; token += kThreads / kQuads) visit(token, local, column);
  }

 private:
  static MQ_DEVICE Quad at(const float* first) { return *reinterpret_cast<const Quad*>(first); }
};

}  // namespace mq
