// The mma.sync loop's results. They are staged in shared memory where the parts from warps that split K must be added,
// or where few threads would have any. A large tile's go out straight from registers.
#pragma once
#include "epilogue/epilogue.cuh"
#include "mainloop/marlin.cuh"

namespace mq {

template <class Format_, class Tile>
struct StagedResults {
  using Format = Format_;
  using T = typename Format::Activation;
  static constexpr int kRows = Tile::kRows, kPieceRows = 4, kThreads = Tile::kThreads;
  static constexpr bool kStages = Tile::kDepthWarps > 1 || Tile::kTokens <= 16;

  // The spare quad spreads a warp's writes over all banks.
  using Sums = Quad[Tile::kDepthWarps][kStages ? Tile::kTokens : 1][kRows / 4 + 1];

  // What the epilogue needs from global memory, fetched while the first stages load.
  struct alignas(16) Factors {
    float scales[kRows];
    float biases[kRows];
    // Its routing weight. Then the scale of its results or, with short sums, 1 if they did not fit.
    float of_token[Tile::kTokens][1 + (Format::kScalesResults || Tile::kShortSums)];
    // With FP8 activations, two rows of zeros follow, for epilogue/activate_to_fp8.cuh.
    int slots[Tile::kTokens * (Format::kScalesTokens ? 3 : 1)];
  };

  MarlinLoop<Format, Tile>& loop;
  Sums& sums;
  Factors& factors;
  int row_block;
  int tokens;
  bool only_misfits = false;

  template <bool kGated, class SlotOf>
  MQ_DEVICE void load_factors(const Weights& weights, const Input& input, int expert, const float* routing_weights,
                              SlotOf slot_of) {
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
      factors.of_token[token][0] = routing_weights ? routing_weights[slot] : 1.0f;
      if constexpr (Format::kScalesResults) factors.of_token[token][1] = *input.first_scale(slot);
      if constexpr (Tile::kShortSums) factors.of_token[token][1] = 0;
      if constexpr (Format::kScalesTokens) largest(0)[token] = largest(1)[token] = 0;
    }
  }

  MQ_DEVICE int* largest(int block) { return factors.slots + (1 + block) * Tile::kTokens; }

  // Whether short sums failed for any token. If so, later results count only for those tokens: what else shares their
  // tile varies from call to call, and must not change a bit.
  MQ_DEVICE bool find_misfits() {
    bool found = false;
    loop.each_misfit(tokens, [&](int token) {
      factors.of_token[token][1] = 1;
      found = true;
    });
    return only_misfits = sync_block_any(found);
  }

  // The sums take the ring's place once it has been read.
  MQ_DEVICE void collect() {
    if constexpr (kStages) {
      sync_block();
      loop.each_quad([&](int part, int token, int quad, const Quad& values) { sums[part][token][quad] = values; });
      sync_block();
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

  // As in epilogue/registers.cuh.
  template <class Visit>
  MQ_DEVICE void each_token(Visit visit) {
    static_assert(!kStages && !Format::kScalesResults);
    loop.template each_quad<true>([&](int, int token, int quad, Quad& total) {
      Piece<4> own = piece(token, quad, total);
      if (token >= tokens) own.slot = -1;
      visit(token, own);
      total = own.sums;
    });
  }

  template <class Put>
  MQ_DEVICE void each_piece(int rows, Put put) const {
    const auto offer = [&](int token, int quad, const Quad& total) {
      if (!only_misfits || factors.of_token[token][Tile::kShortSums]) put(piece(token, quad, total));
    };
    if constexpr (kStages) {
      each_quad(rows, [&](int token, int quad, int) {
        Quad total = sums[0][token][quad];
#pragma unroll
        for (int part = 1; part < Tile::kDepthWarps; ++part) {  // in a fixed order
          const Quad more = sums[part][token][quad];
#pragma unroll
          for (int i = 0; i < 4; ++i) total.at[i] += more.at[i];
        }
        offer(token, quad, total);
      });
    } else {
      loop.each_quad([&](int, int token, int quad, const Quad& total) {
        if (token < tokens && row_block * kRows + 4 * quad < rows) offer(token, quad, total);
      });
    }
  }

  MQ_DEVICE Piece<4> piece(int token, int quad, Quad total) const {
    if constexpr (Format::kScalesResults) {
#pragma unroll
      for (int i = 0; i < 4; ++i) total.at[i] *= factors.of_token[token][1];
    }
    const auto at = [&](const float* values) { return reinterpret_cast<const Quad*>(values)[quad]; };
    const int row = row_block * kRows + 4 * quad;
    return {total, at(factors.scales), at(factors.biases), factors.of_token[token][0], factors.slots[token], row};
  }
};

}  // namespace mq
