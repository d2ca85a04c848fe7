// The wgmma loop's results, where they are. The order of the packed rows gives each thread neighbouring ones.
#pragma once
#include "epilogue/epilogue.cuh"
#include "mainloop/ring.cuh"

namespace mq {

template <class Format_, class Tile, int kWidth>
class RegisterResults {
 public:
  using Format = Format_;
  using T = typename Format::Activation;
  using Job = typename Ring<Format, Tile>::Job;
  using Sums = float[Tile::kWarpRowTiles][kWidth / 2];
  static constexpr int kRows = Tile::kRows, kPieceRows = 2 * Tile::kWarpRowTiles, kThreads = Tile::kConsumers;
  static constexpr bool kIsDirect = false;

  Job& job;

  MQ_DEVICE RegisterResults(Sums& sums, Job& job) : job(job), sums_(sums) {
    pin(thread_);  // or what follows from it would be worked out early, and take registers from the main loop
    const u32 local = row_in_block(Tile::first_tile(thread_), thread_ % 32);
    piece_.row = job.first_row + local;
#pragma unroll
    for (int i = 0; i < kPieceRows; ++i) {
      piece_.scales.at[i] = job.scales[local + i] * Format::kRestore;
      piece_.biases.at[i] = job.biases[local + i];
    }
  }

  MQ_DEVICE int* largest(int block) { return job.largest[block]; }

  // Calls visit(token, piece) in all lanes alike, so also for pieces with no slot, and a multiple of four times.
  // Changes to the sums are kept.
  template <class Visit>
  MQ_DEVICE void each_token(Visit visit) {
    Piece<kPieceRows> piece = piece_;
#pragma unroll
    for (int first = 0; first < kWidth; first += 16) {
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const int token = first + j / 2 * 8 + thread_ % 4 * 2 + j % 2, at = first / 2 + j / 2 * 4 + j % 2;
        piece.slot = job.slots[token];
        piece.routing_weight = job.routing_weights[token];
#pragma unroll
        for (int i = 0; i < kPieceRows; ++i) piece.sums.at[i] = sums_[i / 2][at + i % 2 * 2];
        if constexpr (Format::kScalesResults) {
#pragma unroll
          for (int i = 0; i < kPieceRows; ++i) piece.sums.at[i] *= job.result_scales[token];
        }
        visit(token, piece);
#pragma unroll
        for (int i = 0; i < kPieceRows; ++i) sums_[i / 2][at + i % 2 * 2] = piece.sums.at[i];
      }
    }
  }

  template <class Put>
  MQ_DEVICE void each_piece(int rows, Put put) {
    if (piece_.row >= rows) return;
    each_token([&](int, const auto& piece) { put(piece); });
  }

 private:
  Sums& sums_;
  u32 thread_ = thread_index();
  Piece<kPieceRows> piece_ = {};
};

}  // namespace mq
