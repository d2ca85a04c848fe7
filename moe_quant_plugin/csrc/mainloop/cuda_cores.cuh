// The main loop for FP8 weights and up to four tokens, on the CUDA cores.
//
// A block takes 16 rows, and its warps take their chunks in turn. Weights go from global memory straight to registers,
// kInFlight chunks ahead. So each activation belongs to one warp, which converts it once and shares it among its lanes.
//
// A Source says where the operands are; kernels/cuda_core_gemm.cuh has two. Lane 4 g + t gets a Chunk of it:
//   words[2 s + r]   four codes of its row r, for step s
//   pairs[token]     the token's columns 2 lane and the next, which `convert` gives as floats for `place` in a row of
//                    64. Byte b of a word meets place 16 s + 4 t + meets(b).
#pragma once
#include "decode/floats.cuh"

namespace mq {

template <class Source, int kTokens, int kWarps>
class CudaCoreLoop {
  using Chunk = typename Source::Chunk;
  static constexpr int kInFlight = kTokens <= 2 ? 4 : 2, kGroupSteps = Source::kGroupSteps;

 public:
  struct Shared {
    Quad activations[kWarps][kTokens][16];
    float sums[kWarps][kTokens][16];
  };

  MQ_DEVICE CudaCoreLoop(const Source& source, Shared& shared) : source_(source), shared_(shared) {}

  // Returns the sum for token thread / 16 and row r of lanes g, where thread % 16 is 2 g + r, if there is that token.
  MQ_DEVICE float run(int chunks) {
    Chunk ring[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (warp() + i * kWarps < chunks) source_.load(warp() + i * kWarps, ring[i]);
    }
#pragma unroll 1
    for (int first = warp(); first < chunks; first += kInFlight * kWarps) {
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int chunk = first + i * kWarps;
        if (chunk >= chunks) break;
        multiply(ring[i]);
        if (chunk + kInFlight * kWarps < chunks) source_.load(chunk + kInFlight * kWarps, ring[i]);
      }
    }
    return add_up();
  }

 private:
  static MQ_DEVICE int warp() { return thread_index() / 32; }
  static MQ_DEVICE u32 lane() { return thread_index() % 32; }

  MQ_DEVICE void multiply(const Chunk& chunk) {
    auto& activations = shared_.activations[warp()];
    sync_warp();  // the last chunk's have been read
#pragma unroll
    for (int token = 0; token < kTokens; ++token) {
      reinterpret_cast<Vector<float, 2>*>(activations[token])[Source::place(lane()) / 2] =
          Source::convert(chunk.pairs[token]);
    }
    sync_warp();
#pragma unroll
    for (int first = 0; first < 4; first += kGroupSteps) {
      float run[kTokens][2] = {};
      auto& sums = Source::kScalesSums ? run : sums_;
#pragma unroll
      for (int step = first; step < first + kGroupSteps; ++step) {
        const Quad weights[2] = {widen_e4m3<Source::kMayHoldNan>(chunk.words[2 * step]),
                                 widen_e4m3<Source::kMayHoldNan>(chunk.words[2 * step + 1])};
#pragma unroll
        for (int token = 0; token < kTokens; ++token) {
          const Quad x = activations[token][4 * step + lane() % 4];
#pragma unroll
          for (int i = 0; i < 8; ++i) sums[token][i % 2] += weights[i % 2].at[i / 2] * x.at[Source::meets(i / 2)];
        }
      }
      if constexpr (Source::kScalesSums) {
#pragma unroll
        for (int i = 0; i < 2 * kTokens; ++i) {
          sums_[i / 2][i % 2] += run[i / 2][i % 2] * chunk.scales.at[first / kGroupSteps].at[i % 2];
        }
      }
    }
  }

  // Over the four lanes of a row, then over the warps, in a fixed order.
  MQ_DEVICE float add_up() {
#pragma unroll
    for (int i = 0; i < 2 * kTokens; ++i) {
      float sum = sums_[i / 2][i % 2];
      sum += float_from_bits(from_partner(bits_of(sum), 1));
      sum += float_from_bits(from_partner(bits_of(sum), 2));
      if (lane() % 4 == 0) shared_.sums[warp()][i / 2][lane() / 2 + i % 2] = sum;
    }
    sync_block();
    float total = 0;
    if (thread_index() < 16 * kTokens) {
#pragma unroll
      for (int part = 0; part < kWarps; ++part) total += shared_.sums[part][thread_index() / 16][thread_index() % 16];
    }
    return total;
  }

  const Source& source_;
  Shared& shared_;
  float sums_[kTokens][2] = {};
};

}  // namespace mq
