// The direct loop's results, where they are. A thread has eight pieces of four rows for each of its tokens.
#pragma once
#include "epilogue/epilogue.cuh"
#include "mainloop/ring.cuh"

namespace mq {

template <class Format_, class Tile, int kBlocks>
class DirectResults {
 public:
  using Format = Format_;
  using T = typename Format::Activation;
  using Job = typename Ring<Format, Tile>::Job;
  static constexpr int kRows = Tile::kRows, kThreads = Tile::kConsumers, kOwnTokens = 2 * kBlocks, kOwnPieces = 8;
  static constexpr bool kIsDirect = true;

  MQ_DEVICE DirectResults(float (&sums)[kBlocks][64], Job& job) : job_(job), sums_(sums) {
    u32 thread = thread_index();
    pin(thread);  // or what follows from it would be worked out early, and take registers from the main loop
    token_ = Tile::first_token(thread / 128 - 1) + Tile::own_token(thread);
    row_ = 64 * Tile::first_panel(thread / 128 - 1) + thread % 4 * 4;
  }

  MQ_DEVICE int* largest(int block) { return job_.largest[block]; }
  MQ_DEVICE int token(int own) const { return token_ + own / 2 * 64 + own % 2 * 8; }

  // Pieces lie 16 rows apart.
  MQ_DEVICE Piece<4> piece(int own, int index) const {
    const auto at = [&](const float* values) { return *reinterpret_cast<const Quad*>(values + row_ + 16 * index); };
    Piece<4> piece = {{}, at(job_.scales), at(job_.biases), job_.routing_weights[token(own)], job_.slots[token(own)],
                      job_.first_row + row_ + 16 * index};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      piece.sums.at[i] = sums_[own / 2][index / 2 * 16 + 4 * i + own % 2 * 2 + index % 2];
      if constexpr (Format::kScalesResults) piece.sums.at[i] *= job_.result_scales[token(own)];
    }
    return piece;
  }

  template <class Put>
  MQ_DEVICE void each_piece(int rows, Put put) const {
#pragma unroll
    for (int i = 0; i < kOwnTokens * kOwnPieces; ++i) {
      Piece<4> own = piece(i % kOwnTokens, i / kOwnTokens);
      if (own.row >= rows) own.slot = -1;
      put(own);
    }
  }

 private:
  Job& job_;
  float (&sums_)[kBlocks][64];
  int token_, row_;
};

}  // namespace mq
