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
  // Raises each place to the largest size among the eight lanes that share it. A lane ends up with one of the four.
  static MQ_DEVICE void raise_four(u32 thread, int* const (&places)[4], const int (&sizes)[4]) {
    const auto keep_one = [&](u32 bit, int first, int second) {
      const bool is_second = thread & bit;
      return larger_size(is_second ? second : first, from_partner(is_second ? first : second, bit));
    };
    const int size = keep_one(8, keep_one(16, sizes[0], sizes[2]), keep_one(16, sizes[1], sizes[3]));
    const bool is_odd = thread & 8, is_upper = thread & 16;
    int* place = is_upper ? (is_odd ? places[3] : places[2]) : (is_odd ? places[1] : places[0]);
    raise_shared(place, largest_across_lanes<4, 4>(size));
  }

  // A thread has a few neighbouring values of many tokens. No pass has a branch, or a load from shared memory after a
  // write to it, so the work on one token overlaps that on the next.
  template <class Results>
  static MQ_DEVICE void finish_by_piece(const Params& params, Results& results, int rows) {
    using Order = typename Results::Format::Order;
    constexpr int kValues = Results::kPieceRows >> kGated, kOutputs = Results::kRows >> kGated;
    const int width = rows >> kGated;
    const auto largest = [&](int token, u32 column) { return results.largest(column % kOutputs / 128) + token; };

    results.each_token([&](int, auto& piece) {
      const auto values = params.activation(piece);
#pragma unroll
      for (int i = 0; i < kValues; ++i) piece.sums.at[i] = (piece.row >> kGated) + i < width ? values.at[i] : 0.0f;
    });
    u32 thread = thread_index();
    pin(thread);  // as in epilogue/registers.cuh
    int sizes[4], *places[4], held = 0;
    results.each_token([&](int token, const auto& piece) {
      sizes[held] = 0, places[held] = largest(token, piece.row >> kGated);
#pragma unroll
      for (int i = 0; i < kValues; ++i) sizes[held] = larger_size(sizes[held], size_bits(piece.sums.at[i]));
      if ((held = (held + 1) % 4) == 0) raise_four(thread, places, sizes);
    });
    const float fixed = params.fixed_scale ? usable_scale(*params.fixed_scale) : 0.0f;
    sync_some<Results::kThreads>();

    const int blocks = (width + 127) / 128;
    results.each_token([&](int token, const auto& piece) {
      const int column = piece.row >> kGated;
      const bool is_wanted = piece.slot >= 0 && column < 128 * blocks;
      const float own = fp8_scale(*largest(token, column)), scale = params.fixed_scale ? fixed : own;
      const float inverse = reciprocal(scale);
      store_if(is_wanted && column % 128 == 0, place_in(params.hidden_scales, blocks, piece.slot, column / 128),
               Vector<u32, 1>{{static_cast<u32>(bits_of(scale))}});
      u8* to = place_in(static_cast<u8*>(params.hidden), 128 * blocks, piece.slot, Order::position(column));
#pragma unroll
      for (int i = 0; i < kValues; i += 2) {
        const u32 bytes = round_to_e4m3(piece.sums.at[i] * inverse, piece.sums.at[(i + 1) % kValues] * inverse);
        store_byte_if(is_wanted, to + Order::position(i), bytes);
        if (kValues > 1) store_byte_if(is_wanted, to + Order::position(i + 1), bytes >> 8);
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
