// Rows of codes to the Marlin layout, as pack_codes in layouts/marlin.py does. A block takes one chunk of one panel,
// and a thread makes the 16 bytes that a lane of the GEMM will read at once.
#pragma once
#include "ptx/thread.cuh"

namespace mq {

template <int kBits>
struct Repack {
  using Words = Vector<u32, 4>;
  struct Params {
    const u8* codes;  // [expert][row][chunk][8 kBits bytes]
    Words* packed;
    int rows;
    u32 chunks;
    int is_gated;
  };
  static constexpr int kHalves = kBits / 4, kThreads = 128 * kHalves, kSharedBytes = 0;

  static MQ_DEVICE void run(const Params& params) {
    const u32 chunk = block_x() % params.chunks, panel = block_x() / params.chunks, expert = block_y();
    const u32 lane = thread_index() % 32, half = thread_index() / 32 % kHalves;
    const int tile = 4 * panel + thread_index() / (32 * kHalves), g = lane / 4, t = lane % 4;
    wait_for_previous_kernel();

    Words packed = {};
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int outputs = params.is_gated ? params.rows / 2 : params.rows;
      const int output = params.is_gated ? 8 * tile + g : 16 * tile + 8 * r + g;
      const int row = (output < outputs ? output : outputs - 1) + (params.is_gated ? r * outputs : 0);
      const i64 piece = ((static_cast<i64>(expert) * params.rows + row) * params.chunks + chunk) * kHalves + half;
      const auto source = reinterpret_cast<const Vector<u32, 8>*>(params.codes)[piece];
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        if constexpr (kBits == 4) {
#pragma unroll
          for (int h = 0; h < 2; ++h) {
            const u32 pair = source.at[2 * word + h] >> 8 * t;
            packed.at[word] |= ((pair & 0xf) | (pair & 0xf0) << 12) << 4 * (2 * h + r);
          }
        } else {
          const u32 pair = (t < 2 ? source.at[2 * word] : source.at[2 * word + 1]) >> 16 * (t % 2);
          packed.at[word] |= ((pair & 0xff) | (pair & 0xff00) << 8) << 8 * r;
        }
      }
    }
    params.packed[(static_cast<i64>(expert) * grid_x() + block_x()) * kThreads + thread_index()] = packed;
  }
};

}  // namespace mq
