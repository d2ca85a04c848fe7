// The activation function, with its results rounded to FP8 for the second GEMM. For tiles whose sums are in registers.
//
// The hidden rows are padded with zeros to a multiple of 128, and their values lie in the Order of the weights' format.
#pragma once
#include "epilogue/activate.cuh"
#include "epilogue/fp8.cuh"

namespace mq {

template <Function kFunction, bool kGated>
struct ActivateToFp8 : Activate<kFunction, kGated> {
  struct Params : Activate<kFunction, kGated>::Params {
    float* hidden_scales;      // [slot][outputs / 128]
    const float* fixed_scale;  // null if the values set the scales
  };

  template <class, class Results>
  static MQ_DEVICE void finish(const Params& params, Results& results, int rows) {
    static_assert((Results::kRows >> kGated) % 128 == 0, "a block has all the values that share a scale");
    if constexpr (Results::kIsDirect) {
      finish_by_token(params, results, rows);
    } else {
      finish_by_piece(params, results, rows);
    }
  }

 private:
  // A thread has a few neighbouring values of many tokens.
  template <class Results>
  static MQ_DEVICE void finish_by_piece(const Params& params, Results& results, int rows) {
    using Order = typename Results::Format::Order;
    constexpr int kValues = Results::kPieceRows >> kGated, kOutputs = Results::kRows >> kGated;
    const int width = rows >> kGated, blocks = (width + 127) / 128;
    const auto largest = [&](int token, u32 column) { return results.largest(column % kOutputs / 128) + token; };

    results.each_token([&](int token, auto& piece) {
      const int column = piece.row >> kGated;
      const auto values = params.activation(piece);
      int size = 0;
#pragma unroll
      for (int i = 0; i < kValues; ++i) {
        piece.sums.at[i] = column + i < width ? values.at[i] : 0.0f;
        size = larger_size(size, size_bits(piece.sums.at[i]));
      }
      size = largest_across_lanes<4, 16>(size);
      if (thread_index() % 32 < 4) raise_shared(largest(token, column), size);
    });
    const float fixed = params.fixed_scale ? usable_scale(*params.fixed_scale) : 0.0f;
    sync_some<Results::kThreads>();

    results.each_token([&](int token, const auto& piece) {
      const int column = piece.row >> kGated;
      if (piece.slot < 0 || column >= 128 * blocks) return;
      const float scale = params.fixed_scale ? fixed : fp8_scale(*largest(token, column)), inverse = reciprocal(scale);
      const i64 first_block = static_cast<i64>(piece.slot) * blocks;
      if (column % 128 == 0) params.hidden_scales[first_block + column / 128] = scale;
      u8* to = static_cast<u8*>(params.hidden) + 128 * first_block + Order::position(column);
#pragma unroll
      for (int i = 0; i < kValues; i += 2) {
        const u32 bytes = round_to_e4m3(piece.sums.at[i] * inverse, piece.sums.at[(i + 1) % kValues] * inverse);
        to[Order::position(i)] = bytes;
        if (kValues > 1) to[Order::position(i + 1)] = bytes >> 8;
      }
    });
  }

  // A thread has many values of a few tokens, all with the same scale.
  template <class Results>
  static MQ_DEVICE void finish_by_token(const Params& params, Results& results, int rows) {
    using Order = typename Results::Format::Order;
    constexpr int kValues = 4 >> kGated, kTokens = Results::kOwnTokens, kPieces = Results::kOwnPieces;
    const int width = rows >> kGated, blocks = (width + 127) / 128, first = results.piece(0, 0).row >> kGated;
    int* largest = results.largest(first % (Results::kRows >> kGated) / 128);

    Vector<float, kValues> values[kTokens][kPieces];
    int sizes[kTokens] = {};
#pragma unroll
    for (int i = 0; i < kTokens * kPieces; ++i) {
      const int own = i % kTokens, index = i / kTokens;
      auto& found = values[own][index] = params.activation(results.piece(own, index));
#pragma unroll
      for (int j = 0; j < kValues; ++j) {
        if (first + 4 * kValues * index + j >= width) found.at[j] = 0;
        sizes[own] = larger_size(sizes[own], size_bits(found.at[j]));
      }
    }
#pragma unroll
    for (int own = 0; own < kTokens; ++own) {
      const int size = largest_across_lanes<1, 2>(sizes[own]);
      if (thread_index() % 4 == 0) raise_shared(largest + results.token(own), size);
    }
    const float fixed = params.fixed_scale ? usable_scale(*params.fixed_scale) : 0.0f;
    sync_some<Results::kThreads>();

#pragma unroll
    for (int own = 0; own < kTokens; ++own) {
      const int slot = results.piece(own, 0).slot;
      if (slot < 0 || first >= 128 * blocks) continue;
      const float scale = params.fixed_scale ? fixed : fp8_scale(largest[results.token(own)]);
      const float inverse = reciprocal(scale);
      const i64 first_block = static_cast<i64>(slot) * blocks;
      if (first % 128 == 0) params.hidden_scales[first_block + first / 128] = scale;
      u8* to = static_cast<u8*>(params.hidden) + 128 * first_block + Order::position(first);
      const auto round = [&](float a, float b) { return round_to_e4m3(a * inverse, b * inverse); };
      if constexpr (kGated) {
        // Two pieces make a word: columns c, c + 8, c + 1 and c + 9.
#pragma unroll
        for (int index = 0; index < kPieces; index += 2) {
          const auto &near = values[own][index], &far = values[own][index + 1];
          *reinterpret_cast<u32*>(to + 8 * index) = round(near.at[0], far.at[0]) | round(near.at[1], far.at[1]) << 16;
        }
      } else {
#pragma unroll
        for (int i = 0; i < 4 * kPieces; ++i) {
          to[16 * (i / 4) + Order::position(i % 4)] = round(values[own][i / 4].at[i % 4], 0);
        }
      }
    }
  }
};

}  // namespace mq
