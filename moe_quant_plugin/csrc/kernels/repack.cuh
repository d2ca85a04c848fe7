// Packs row-major codes into the Marlin layout while a model loads. It must match pack_codes in formats/marlin.py,
// which draws the layout. Block (x, y) takes one chunk of one panel of expert y, and each thread writes 16 bytes.
#pragma once
#include "ptx/arithmetic.cuh"
#include "ptx/pdl.cuh"

namespace mq {

enum class CodeOrder { marlin, spread, signs, direct };

template <int kBits, CodeOrder kOrder>
struct Repack {
  static_assert(kBits == 4 || kBits == 8, "the layout has only these");
  static_assert(kOrder == CodeOrder::marlin || kBits == (kOrder == CodeOrder::direct ? 8 : 4),
                "the direct order is for 8-bit codes, and spread and signs are for 4-bit ones");

  using Words = Vector<u32, 4>;
  struct Params {
    const u8* codes;  // [expert][row][chunk][8 kBits bytes]
    Words* packed;
    int n;
    u32 chunks;
    int is_gated;
  };
  static constexpr int kHalves = kBits / 4, kThreads = 128 * kHalves, kSmemBytes = 0;

  static MQ_DEVICE void run(const Params& params) {
    const u32 lane = thread_index() % 32, half = thread_index() / 32 % kHalves;
    pdl_wait();

    Words packed = {};
    if constexpr (kOrder == CodeOrder::direct) {
      const u32 g = lane / 8 + lane / 4 % 2 * 4;
      const Words source = reinterpret_cast<const Words*>(chunk_of(params, g, half))[lane % 4 ^ g % 4];
#pragma unroll
      for (int t = 0; t < 4; ++t) {
        packed.at[t] = permute_bytes(source.at[t / 2], source.at[2 + t / 2], t % 2 ? 0x7362 : 0x5140);
      }
    } else {
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const auto source = reinterpret_cast<const Vector<u32, 8>*>(chunk_of(params, lane / 4, r))[half];
#pragma unroll
        for (int word = 0; word < 2; ++word) packed.at[2 * word + r] = word_of(source.at + 4 * word, lane % 4);
      }
    }
    params.packed[(static_cast<i64>(block_y()) * grid_x() + block_x()) * kThreads + thread_index()] = packed;
  }

 private:
  // The source of this block's chunk for row r of lanes g, in this thread's tile. Padding repeats the last row.
  static MQ_DEVICE const u8* chunk_of(const Params& params, int g, int r) {
    const int tile = block_x() / params.chunks * 4 + thread_index() / (32 * kHalves);
    const int wanted = tile / 2 * 32 + 4 * g + tile % 2 * 2 + r, last = params.n - (params.is_gated ? 2 - r : 1);
    const int row = wanted < last ? wanted : last;
    const i64 stored = static_cast<i64>(block_y()) * params.n + (params.is_gated ? row / 2 + r * (params.n / 2) : row);
    return params.codes + (stored * params.chunks + block_x() % params.chunks) * 8 * kBits;
  }

  // The word of lane t: its pairs of codes out of 16 bytes of a row.
  static MQ_DEVICE u32 word_of(const u32* source, u32 t) {
    u32 word = 0;
#pragma unroll
    for (int index = 0; index < 16 / kBits; ++index) {
      if constexpr (kBits == 4) {
        const u32 codes = source[index] >> 8 * t, pair = (codes & 0xf) | (codes & 0xf0) << 12;
        word |= placed(pair, index);
      } else {
        const u32 codes = (t < 2 ? source[2 * index] : source[2 * index + 1]) >> 16 * (t % 2);
        word |= ((codes & 0xff) | (codes & 0xff00) << 8) << 8 * index;
      }
    }
    return word;
  }

  // Moves the bits of pair `index` of 4-bit codes to their places in the word.
  static MQ_DEVICE u32 placed(u32 pair, int index) {
    if (kOrder == CodeOrder::marlin) return pair << 4 * index;
    if (kOrder == CodeOrder::signs) {
      return (pair & kTwice<7>) << 4 * index | ((pair & 8) << 4 | (pair >> 16 & 8)) << 8 * index;
    }
    if (index == 3) return (pair >> 1 & kTwice<3>) | (pair & kTwice<8>) | (pair & kTwice<1>) << 4;
    return rotate_right((pair & kTwice<7>) << 6 | (pair & kTwice<8>) << 12, (32 - 3 * index) % 32);
  }
};

}  // namespace mq
