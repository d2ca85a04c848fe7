// Rounds activations to INT8, with one scale a row that maps its largest size to 127. Block x takes row x.
//
// The rounded rows cover the packed columns, padding included, and lie as decode/int4_as_int8.cuh wants them.
#pragma once
#include "decode/int4_as_int8.cuh"
#include "epilogue/fp8.cuh"
#include "mainloop/operands.cuh"

namespace mq {

template <class T>
struct RoundToInt8 {
  struct Params {
    Input input;
    Vector<u32, 8>* rounded;  // [row][part]
    float* scales;
    u32 parts;  // of 32 columns
  };
  static constexpr int kThreads = 128, kSharedBytes = 4 * kThreads / 32;

  static MQ_DEVICE void run(const Params& params) {
    wait_for_previous_kernel();
    release_next_kernel();
    // A thread's first part stays in registers. It reads any others twice.
    float own[32], more[32];
    int largest = read(params.input, thread_index(), own);
#pragma unroll 1
    for (u32 part = thread_index() + kThreads; part < params.parts; part += kThreads) {
      largest = larger_size(largest, read(params.input, part, more));
    }
    int* of_warps = reinterpret_cast<int*>(shared_memory());
    largest = largest_across_lanes<1, 16>(largest);
    if (thread_index() % 32 == 0) of_warps[thread_index() / 32] = largest;
    sync_block();
#pragma unroll
    for (int warp = 0; warp < kThreads / 32; ++warp) largest = larger_size(largest, of_warps[warp]);

    const float scale = larger(float_from_bits(largest) * (1.0f / 127), 0x1p-126f), inverse = reciprocal(scale);
    if (thread_index() == 0) params.scales[block_x()] = scale;
    Vector<u32, 8>* row = params.rounded + static_cast<u64>(block_x()) * params.parts;
    if (thread_index() < params.parts) row[thread_index()] = round(own, inverse);
#pragma unroll 1
    for (u32 part = thread_index() + kThreads; part < params.parts; part += kThreads) {
      read(params.input, part, more);
      row[part] = round(more, inverse);
    }
  }

 private:
  // Returns the largest size.
  static MQ_DEVICE int read(const Input& input, u32 part, float (&values)[32]) {
    Vector<u32, 4> pairs[4] = {};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const u32 column = 32 * part + 8 * i - input.lead;
      if (column < input.columns) pairs[i] = *reinterpret_cast<const Vector<u32, 4>*>(input.at(block_x(), column));
    }
    int largest = 0;
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      values[int8_position(i)] = widen<T>(pairs[i / 8].at[i / 2 % 4] >> 16 * (i % 2));
      largest = larger_size(largest, size_bits(values[int8_position(i)]));
    }
    return largest;
  }

  static MQ_DEVICE Vector<u32, 8> round(const float (&values)[32], float inverse) {
    const auto integer = [&](int i) { return bits_of(values[i] * inverse + kIntegerFloat); };  // in its low byte
    const auto pair = [&](int i) { return permute_bytes(integer(i), integer(i + 1), 0x40); };
    Vector<u32, 8> bytes;
#pragma unroll
    for (int i = 0; i < 8; ++i) bytes.at[i] = permute_bytes(pair(4 * i), pair(4 * i + 2), 0x5410);
    return bytes;
  }
};

}  // namespace mq
