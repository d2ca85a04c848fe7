// The mma.sync loop's results. They are staged in shared memory where the parts from warps that split K must be added,
// or where few threads would have any. A large tile's go out straight from registers.
#pragma once
#include "epilogue/epilogue.cuh"
#include "mainloop/warps.cuh"

namespace mq {

template <class Format_, class Tile>
struct StagedResults {
  using Format = Format_;
  using T = typename Format::Activation;
  static constexpr int kRows = Tile::kRows, kPieceRows = Tile::kPieceRows, kThreads = Tile::kThreads;
  using Values = Vector<float, kPieceRows>;
  static constexpr bool kStages = Tile::kDepthWarps > 1 || Tile::kTokens <= 16, kIsDirect = false;

  // The spare piece spreads a warp's writes over all banks.
  using Sums = Values[Tile::kDepthWarps][kStages ? Tile::kTokens : 1][kRows / kPieceRows + 1];

  // What the epilogue needs from global memory, fetched while the first stages load.
  struct alignas(16) Factors {
    float scales[kRows];
    float biases[kRows];
    // Its routing weight. Then the scale of its results or, with short sums, 1 if they did not fit.
    float of_token[Tile::kTokens][1 + (Format::kScalesResults || Tile::kShortSums)];
    // With FP8 activations, two rows of zeros follow, for epilogue/activate_to_fp8.cuh.
    int slots[Tile::kTokens * (Format::kScalesTokens ? 3 : 1)];
  };

  WarpSums<Format, Tile>& loop;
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
      const i64 row = weights.stored_row<kGated>(expert, Tile::first_row(row_block, i / kPieceRows) + i % kPieceRows);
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
      loop.each_piece([&](int part, int token, int index, const Values& values) { sums[part][token][index] = values; });
      sync_block();
    }
  }

  // Shares out the block's pieces, as visit(token, which piece of the block's rows, its first row).
  template <class Visit>
  MQ_DEVICE void share_out(int rows, Visit visit) const {
    constexpr u32 kPieces = kRows / kPieceRows;
    static_assert(kThreads % kPieces == 0, "a thread keeps its rows");
    const int index = thread_index() % kPieces, row = Tile::first_row(row_block, index);
    if (row >= rows) return;
#pragma unroll 1
    for (int token = thread_index() / kPieces; token < tokens; token += kThreads / kPieces) visit(token, index, row);
  }

  // As in epilogue/registers.cuh.
  template <class Visit>
  MQ_DEVICE void each_token(Visit visit) {
    static_assert(!kStages && !Format::kScalesResults && Tile::kWarpTokenTiles % 2 == 0);
    loop.template each_piece<true>([&](int, int token, int index, Values& total) {
      auto own = piece(token, index, total);
      if (token >= tokens) own.slot = -1;
      visit(token, own);
      total = own.sums;
    });
  }

  template <class Put>
  MQ_DEVICE void each_piece(int rows, Put put) const {
    const auto offer = [&](int token, int index, const Values& total) {
      if (!only_misfits || factors.of_token[token][Tile::kShortSums]) put(piece(token, index, total));
    };
    if constexpr (kStages) {
      share_out(rows, [&](int token, int index, int) {
        Values total = sums[0][token][index];
#pragma unroll
        for (int part = 1; part < Tile::kDepthWarps; ++part) {  // in a fixed order
          const Values more = sums[part][token][index];
#pragma unroll
          for (int i = 0; i < kPieceRows; ++i) total.at[i] += more.at[i];
        }
        offer(token, index, total);
      });
    } else {
      loop.each_piece([&](int, int token, int index, const Values& total) {
        if (token < tokens && Tile::first_row(row_block, index) < rows) offer(token, index, total);
      });
    }
  }

  MQ_DEVICE Piece<kPieceRows> piece(int token, int index, Values total) const {
    if constexpr (Format::kScalesResults) {
#pragma unroll
      for (int i = 0; i < kPieceRows; ++i) total.at[i] *= factors.of_token[token][1];
    }
    const auto at = [&](const float* values) { return reinterpret_cast<const Values*>(values)[index]; };
    const int row = Tile::first_row(row_block, index);
    return {total, at(factors.scales), at(factors.biases), factors.of_token[token][0], factors.slots[token], row};
  }
};

}  // namespace mq
