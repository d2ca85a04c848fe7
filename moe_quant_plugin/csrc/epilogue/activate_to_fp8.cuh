// The activation function, with its results rounded to FP8 for the second GEMM. For the wgmma kernel.
//
// The hidden rows are padded with zeros to a multiple of 128, and their values lie as decode/fp4_as_fp8.cuh wants them.
#pragma once
#include "decode/fp4_as_fp8.cuh"
#include "epilogue/activate.cuh"
#include "epilogue/fp8.cuh"

namespace mq {

template <Function kFunction, bool kGated>
struct ActivateToFp8 : Activate<kFunction, kGated> {
  using Params = typename Activate<kFunction, kGated>::Params;

  template <class, class Results>
  static MQ_DEVICE void finish(const Params& params, Results& results, int rows) {
    constexpr int kValues = Results::kPieceRows >> kGated, kOutputs = Results::kRows >> kGated;
    static_assert(kOutputs % 128 == 0, "a block has all the values that share a scale");
    const int width = rows >> kGated, blocks = (width + 127) / 128, column = results.row() >> kGated;
    int* largest = results.job.largest[column % kOutputs / 128];

    results.each_token([&](int token, auto& piece) {
      const auto values = params.activation(piece);
      int size = 0;
#pragma unroll
      for (int i = 0; i < kValues; ++i) {
        piece.sums.at[i] = column + i < width ? values.at[i] : 0.0f;
        size = larger_size(size, size_bits(piece.sums.at[i]));
      }
      size = largest_across_lanes<4, 16>(size);
      if (thread_index() % 32 < 4) raise_shared(largest + token, size);
    });
    sync_some<Results::kThreads>();

    if (column >= 128 * blocks) return;
    results.each_token([&](int token, const auto& piece) {
      if (piece.slot < 0) return;
      const float scale = fp8_scale(largest[token]), inverse = reciprocal(scale);
      const i64 first_block = static_cast<i64>(piece.slot) * blocks;
      if (column % 128 == 0) params.hidden_scales[first_block + column / 128] = scale;
      u8* to = static_cast<u8*>(params.hidden) + 128 * first_block + fp8_position(column);
#pragma unroll
      for (int i = 0; i < kValues; i += 2) {
        const u32 bytes = round_to_e4m3(piece.sums.at[i] * inverse, piece.sums.at[(i + 1) % kValues] * inverse);
        to[fp8_position(i)] = bytes;
        if (kValues > 1) to[fp8_position(i + 1)] = bytes >> 8;
      }
    });
  }
};

}  // namespace mq
