// kernels/sort.cuh, with further blocks that round the tokens to FP8 meanwhile.
//
// The rounded rows are padded with zeros to a multiple of 128, and their values lie as decode/fp4_as_fp8.cuh wants
// them.
#pragma once
#include "decode/fp4_as_fp8.cuh"
#include "epilogue/fp8.cuh"
#include "kernels/sort.cuh"
#include "mainloop/operands.cuh"

namespace mq {

template <class T>
struct SortAndRound {
  struct Params {
    SortSlots::Params sort;
    Input input;
    Vector<u32, 8>* rounded;  // [token][block][4]
    float* scales;            // [token][block]
    u32 tokens;
    u32 blocks;
  };
  static constexpr int kThreads = SortSlots::kThreads, kSharedBytes = SortSlots::kSharedBytes;

  // A thread rounds 32 values.
  static MQ_DEVICE void run(const Params& params) {
    if (block_x() < params.sort.routing.experts) return SortSlots::run(params.sort);
    const u64 part = static_cast<u64>(block_x() - params.sort.routing.experts) * kThreads + thread_index();
    const u32 token = part / (4 * params.blocks), first = part % (4 * params.blocks) * 32;
    wait_for_previous_kernel();
    release_next_kernel();

    Vector<u32, 4> pairs[4] = {};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (token < params.tokens && first + 8 * i < params.input.columns) {
        pairs[i] = *reinterpret_cast<const Vector<u32, 4>*>(params.input.at(token, first + 8 * i));
      }
    }
    float values[32];
    int largest = 0;
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      values[fp8_position(i)] = widen<T>(pairs[i / 8].at[i / 2 % 4] >> 16 * (i % 2));
      largest = larger_size(largest, size_bits(values[fp8_position(i)]));
    }
    const float scale = fp8_scale(largest_across_lanes<1, 2>(largest)), inverse = reciprocal(scale);
    if (token >= params.tokens) return;

    Vector<u32, 8> bytes = {};
#pragma unroll
    for (int i = 0; i < 32; i += 2) {
      bytes.at[i / 4] |= round_to_e4m3(values[i] * inverse, values[i + 1] * inverse) << 8 * (i % 4);
    }
    params.rounded[part] = bytes;
    if (part % 4 == 0) params.scales[part / 4] = scale;
  }
};

}  // namespace mq
