// What the epilogues have in common.
//
// An epilogue decides what becomes of a GEMM's accumulators, and knows no main loop. Each main loop has a Results class
// (marlin_results.cuh, rs_results.cuh and ss_results.cuh) whose `for_each_fragment` offers them as AccumFragments.
// Most epilogues only define `store`, which takes one fragment.
#pragma once
#include "mainloop/operands.cuh"

namespace mq {

// One slot's accumulators for N neighbouring rows of the weights, from `n_idx` on, with what is to be applied to them.
// A slot of -1 marks padding, which must not be stored.
template <int N>
struct AccumFragment {
  Vector<float, N> accum;
  Vector<float, N> scales;
  Vector<float, N> biases;
  float routing_weight;
  int slot;
  int n_idx;

  MQ_DEVICE float scaled(int i) const { return accum.at[i] * scales.at[i]; }
};

// &matrix[row][column], in a form that costs one multiply-add for each further row of the same column.
template <class Value>
MQ_DEVICE Value* element_at(Value* matrix, u32 width, u32 row, u32 column) {
  const u32 row_bytes = width * sizeof(Value);
  return reinterpret_cast<Value*>(reinterpret_cast<u8*>(matrix + column) + u64{row} * row_bytes);
}

// A matrix of 16-bit results, with a row for each slot.
struct OutputRows {
  u16* matrix;
  int width;
};

template <class T, int N>
MQ_DEVICE Vector<u32, (N + 1) / 2> round_to_pairs(const Vector<float, N>& values) {
  Vector<u32, (N + 1) / 2> pairs;
#pragma unroll
  for (int i = 0; i < N; i += 2) pairs.at[i / 2] = round_to_pair<T>(values.at[i], values.at[(i + 1) % N]);
  return pairs;
}

// Rounds to T and stores from matrix[row][column] on, unless the row is -1. kIsAligned says that the width is a
// multiple of N, so that one vector store will do. Otherwise each value is checked against the width.
template <class T, bool kIsAligned, int N>
MQ_DEVICE void store_values(u16* matrix, int width, int row, int column, const Vector<float, N>& values) {
  const auto pairs = round_to_pairs<T>(values);
  u16* to = element_at(matrix, width, row, column);
  if constexpr (kIsAligned && N > 1) {
    store_if(row >= 0, to, pairs);
  } else if (row >= 0) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (i == 0 || column + i < width) to[i] = pairs.at[i / 2] >> 16 * (i % 2);
    }
  }
}

// An epilogue derives from this, adds a Params struct, and hides the members that differ.
struct EpilogueBase {
  static constexpr bool kGated = false;  // the weights' rows are gate and up rows in turn

  // What the main loop loads into AccumFragment::routing_weight, by slot. Null stands for ones.
  template <class Params>
  static MQ_DEVICE const float* routing_weights(const Params&) {
    return nullptr;
  }

  // Runs once for each work tile, in all threads that have accumulators.
  template <class Self, class Results>
  static MQ_DEVICE void finish(const typename Self::Params& params, Results& results, int n) {
    using T = typename Results::T;
    if (n % 4 == 0) {
      results.for_each_fragment(n, [&](const auto& fragment) { Self::template store<T, true>(params, fragment, n); });
    } else {
      results.for_each_fragment(n, [&](const auto& fragment) { Self::template store<T, false>(params, fragment, n); });
    }
  }

  // Two hooks for unsorted MoE calls, so WgmmaGemm calls neither. In those, `begin` runs once in every block after the
  // PDL wait, even if the block has no work. `end` runs after each `finish` of MarlinGemm.
  template <int kThreads, class Params>
  static MQ_DEVICE void begin(const Params&) {}

  template <class Params, class Results, class Scheduler>
  static MQ_DEVICE void end(const Params&, Results&, const Scheduler&, int) {}
};

}  // namespace mq
