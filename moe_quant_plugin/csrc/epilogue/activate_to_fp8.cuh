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
    using Order = typename Results::Format::Order;
    constexpr int kValues = Results::kPieceRows >> kGated, kOutputs = Results::kRows >> kGated;
    static_assert(kOutputs % 128 == 0, "a block has all the values that share a scale");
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
};

}  // namespace mq
