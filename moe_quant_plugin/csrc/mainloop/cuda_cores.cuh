// The main loop for FP8 weights and up to four tokens, on the CUDA cores.
//
// A block takes 16 rows of weights, and its warps take the chunks of K in turn. Weights go from global memory straight
// to registers, kInFlight chunks ahead. Each activation is needed by only one warp, which converts it to FP32 once and
// shares it among its lanes through shared memory.
//
// A Source loads the operands; kernels/cuda_core_gemm.cuh has two. It gives lane 4 g + t a Chunk with:
//
//   words[2 s + r]   four codes of the lane's row r, for step s
//   pairs[token]     the token's columns 2 lane and the next. `convert` turns them into floats, which are stored at
//                    smem_column(lane) in a row of 64.
//
// Byte b of words[2 s + r] is multiplied by element 16 s + 4 t + column_of_byte(b) of that row.
#pragma once
#include "dequant/floats.cuh"

namespace mq {

template <class Source, int kBlockM, int kWarps>
class CudaCoreMainloop {
  using Chunk = typename Source::Chunk;
  static constexpr int kInFlight = kBlockM <= 2 ? 4 : 2, kGroupSteps = Source::kGroupSteps;
  static_assert(1 <= kBlockM && kBlockM <= 4, "MAX_TOKENS in kernels/mainloops/cuda_cores.py");
  static_assert(16 * kBlockM <= 32 * kWarps, "each result has a thread");
  static_assert(4 % kGroupSteps == 0, "a chunk has whole groups");

 public:
  struct Smem {
    Quad activations[kWarps][kBlockM][16];
    float warp_sums[kWarps][kBlockM][16];
  };

  MQ_DEVICE CudaCoreMainloop(const Source& source, Smem& smem) : source_(source), smem_(smem) {}

  // Thread 16 token + 2 g + r returns that token's result for row r of lanes g. Later threads return zero.
  MQ_DEVICE float run(int chunks) {
    Chunk in_flight[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (warp() + i * kWarps < chunks) source_.load(warp() + i * kWarps, in_flight[i]);
    }
#pragma unroll 1
    for (int first = warp(); first < chunks; first += kInFlight * kWarps) {
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int chunk = first + i * kWarps;
        if (chunk >= chunks) break;
        multiply(in_flight[i]);
        if (chunk + kInFlight * kWarps < chunks) source_.load(chunk + kInFlight * kWarps, in_flight[i]);
      }
    }
    return reduce();
  }

 private:
  static MQ_DEVICE int warp() { return thread_index() / 32; }
  static MQ_DEVICE u32 lane() { return thread_index() % 32; }

  MQ_DEVICE void multiply(const Chunk& chunk) {
    auto& activations = smem_.activations[warp()];
    sync_warp();  // all lanes have read the previous chunk's activations
#pragma unroll
    for (int token = 0; token < kBlockM; ++token) {
      reinterpret_cast<Vector<float, 2>*>(activations[token])[Source::smem_column(lane()) / 2] =
          Source::convert(chunk.pairs[token]);
    }
    sync_warp();
#pragma unroll
    for (int first = 0; first < 4; first += kGroupSteps) {
      float temp[kBlockM][2] = {};
      auto& accum = Source::kScalesAccum ? temp : accum_;
#pragma unroll
      for (int step = first; step < first + kGroupSteps; ++step) {
        const Quad weights[2] = {e4m3_to_float<Source::kMayHoldNan>(chunk.words[2 * step]),
                                 e4m3_to_float<Source::kMayHoldNan>(chunk.words[2 * step + 1])};
#pragma unroll
        for (int token = 0; token < kBlockM; ++token) {
          const Quad x = activations[token][4 * step + lane() % 4];
#pragma unroll
          for (int i = 0; i < 8; ++i) {
            accum[token][i % 2] += weights[i % 2].at[i / 2] * x.at[Source::column_of_byte(i / 2)];
          }
        }
      }
      if constexpr (Source::kScalesAccum) {
#pragma unroll
        for (int i = 0; i < 2 * kBlockM; ++i) {
          accum_[i / 2][i % 2] += temp[i / 2][i % 2] * chunk.scales.at[first / kGroupSteps].at[i % 2];
        }
      }
    }
  }

  // Adds up over the four lanes of a row, then over the warps. The order is fixed, so results repeat.
  MQ_DEVICE float reduce() {
#pragma unroll
    for (int i = 0; i < 2 * kBlockM; ++i) {
      float sum = accum_[i / 2][i % 2];
      sum += float_from_bits(shfl_xor(bits_of(sum), 1));
      sum += float_from_bits(shfl_xor(bits_of(sum), 2));
      if (lane() % 4 == 0) smem_.warp_sums[warp()][i / 2][lane() / 2 + i % 2] = sum;
    }
    sync_block();
    float total = 0;
    if (thread_index() < 16 * kBlockM) {
#pragma unroll
      for (int part = 0; part < kWarps; ++part) {
        total += smem_.warp_sums[part][thread_index() / 16][thread_index() % 16];
      }
    }
    return total;
  }

  const Source& source_;
  Smem& smem_;
  float accum_[kBlockM][2] = {};
};

}  // namespace mq
