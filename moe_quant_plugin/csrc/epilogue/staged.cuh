// The mma.sync loop's results, staged in shared memory so that the parts from warps that split K can be added.
#pragma once
#include "epilogue/epilogue.cuh"

namespace mq {

template <class Format, class Tile>
struct StagedResults {
  using T = typename Format::Activation;
  static constexpr int kRows = Tile::kRows, kThreads = Tile::kThreads;

  // The spare quad spreads a warp's writes over all banks.
  using Sums = Quad[Tile::kDepthWarps][Tile::kTokens][kRows / 4 + 1];

  // What the epilogue needs from global memory, fetched while the first stages load.
  struct alignas(16) Factors {
    float scales[kRows];
    float biases[kRows];
    float routing_weights[Tile::kTokens];
    int slots[Tile::kTokens];
  };

  Sums& sums;
  Factors& factors;
  int row_block;
  int tokens;

  template <bool kGated, class SlotOf>
  MQ_DEVICE void load_factors(const Weights& weights, int expert, const float* routing_weights, SlotOf slot_of) {
#pragma unroll 1
    for (u32 i = thread_index(); i < kRows; i += kThreads) {
      const i64 row = weights.stored_row<kGated>(expert, row_block * kRows + i);
      const float scale = weights.row_scales && row >= 0 ? weights.row_scales[row] : 1.0f;
      factors.biases[i] = weights.bias_of<T>(row);
      factors.scales[i] = scale * Format::kRestore;
    }
#pragma unroll 1
    for (int token = kThreads - 1 - thread_index(); token < tokens; token += kThreads) {
      const int slot = factors.slots[token] = slot_of(token);
      factors.routing_weights[token] = routing_weights ? routing_weights[slot] : 1.0f;
    }
  }

  // Shares out the block's rows in fours, as visit(token, which four of the block, first row).
  template <class Visit>
  MQ_DEVICE void each_quad(int rows, Visit visit) const {
    constexpr u32 kQuads = kRows / 4;
    static_assert(kThreads % kQuads == 0, "a thread keeps its rows");
    const int quad = thread_index() % kQuads, row = row_block * kRows + 4 * quad;
    if (row >= rows) return;
#pragma unroll 1
    for (int token = thread_index() / kQuads; token < tokens; token += kThreads / kQuads) visit(token, quad, row);
  }

  // The warps' parts are added in a fixed order.
  template <class Put>
  MQ_DEVICE void each_piece(int rows, Put put) const {
    each_quad(rows, [&](int token, int quad, int row) {
      Quad total = sums[0][token][quad];
#pragma unroll
      for (int part = 1; part < Tile::kDepthWarps; ++part) {
        const Quad more = sums[part][token][quad];
#pragma unroll
        for (int i = 0; i < 4; ++i) total.at[i] += more.at[i];
      }
      const auto at = [&](const float* values) { return reinterpret_cast<const Quad*>(values)[quad]; };
      put(Piece<4>{total, at(factors.scales), at(factors.biases), factors.routing_weights[token], factors.slots[token], row});
    });
  }
};

}  // namespace mq
