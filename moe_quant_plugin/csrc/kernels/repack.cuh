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
      const int wanted = tile / 2 * 32 + 4 * g + tile % 2 * 2 + r, last = params.rows - (params.is_gated ? 2 - r : 1);
      const int row = wanted < last ? wanted : last;
      const int stored = params.is_gated ? row / 2 + row % 2 * (params.rows / 2) : row;
      const i64 piece = ((static_cast<i64>(expert) * params.rows + stored) * params.chunks + chunk) * kHalves + half;
      const auto source = reinterpret_cast<const Vector<u32, 8>*>(params.codes)[piece];
#pragma unroll
      for (int word = 0; word < 2; ++word) {
#pragma unroll
        for (int index = 0; index < 16 / kBits; ++index) {  // of the pair in the word
          u32& to = packed.at[2 * word + r];
          if constexpr (kBits == 4) {
            const u32 pair = source.at[4 * word + index] >> 8 * t;
            to |= ((pair & 0xf) | (pair & 0xf0) << 12) << 4 * index;
          } else {
            const u32 pair =
                (t < 2 ? source.at[4 * word + 2 * index] : source.at[4 * word + 2 * index + 1]) >> 16 * (t % 2);
            to |= ((pair & 0xff) | (pair & 0xff00) << 8) << 8 * index;
          }
        }
      }
    }
    params.packed[(static_cast<i64>(expert) * grid_x() + block_x()) * kThreads + thread_index()] = packed;
  }
};

}  // namespace mq
