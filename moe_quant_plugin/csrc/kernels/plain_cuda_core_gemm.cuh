// A small linear layer that is not quantized, such as a router, for a few tokens and on the CUDA cores.
//
// The weights have few rows and many columns, so the time is latency. A block therefore takes very few rows, and its
// threads split K. The sum's order depends on neither the tile nor the number of tokens.
#pragma once
#include "mainloop/plain_operands.cuh"
#include "ptx/arithmetic.cuh"
#include "ptx/memory.cuh"
#include "ptx/pdl.cuh"

namespace mq {

// T is F16, BF16 or float.
template <class T, int kBlockM, int kBlockN>
struct PlainCudaCoreGemm {
  using Params = PlainGemmParams;
  static constexpr int kWarps = 8, kOutputs = kBlockM * kBlockN;
  static constexpr int kThreads = 32 * kWarps, kSmemBytes = kWarps * kOutputs * sizeof(float);
  static_assert(kOutputs <= 32 && (kOutputs & (kOutputs - 1)) == 0, "reduce_scatter halves the outputs among lanes");

  static MQ_DEVICE void run(const Params& params) {
    const u32 first_row = block_x() * kBlockN, first_token = block_y() * kBlockM, thread = thread_index();
    const u32 row_bytes = 16 * params.vectors;

    // A tile may reach past the last row or token. It reads that one again, and drops the results.
    const auto weights_of = [&](u32 j) { return params.weights + u64{clamp(first_row + j, params.n)} * row_bytes; };
    const auto x_of = [&](u32 i) { return params.x + clamp(first_token + i, params.m) * params.x_row_bytes; };
    if (thread < kBlockN && first_token == 0) prefetch_l2(weights_of(thread), row_bytes);
    pdl_wait();
    pdl_launch_dependents();

    const u32 token = first_token + thread / kBlockN, row = first_row + thread % kBlockN;
    const bool has_output = thread < kOutputs && token < params.m && row < params.n;
    // The bias is loaded first and converted last, so that the main loop hides its latency.
    Words bias = {{has_output && params.bias ? load_bits(params.bias, row) : 0}};

    float sums[kOutputs] = {};
#pragma unroll 1
    for (u32 first = thread; first < params.vectors; first += kBatch * kThreads) {
      Words weights[kBatch][kBlockN] = {}, x[kBatch][kBlockM] = {};
#pragma unroll
      for (int b = 0; b < kBatch; ++b) {
        const u32 vector = first + b * kThreads;
        if (vector >= params.vectors) continue;
#pragma unroll
        for (int j = 0; j < kBlockN; ++j) weights[b][j] = reinterpret_cast<const Words*>(weights_of(j))[vector];
#pragma unroll
        for (int i = 0; i < kBlockM; ++i) x[b][i] = reinterpret_cast<const Words*>(x_of(i))[vector];
      }
#pragma unroll
      for (int b = 0; b < kBatch; ++b) accumulate(sums, x[b], weights[b]);
    }

    auto& warp_sums = *reinterpret_cast<float (*)[kWarps][kOutputs]>(dynamic_smem());
    const float own = reduce_scatter(sums);
    if (thread % (32 / kOutputs) == 0) warp_sums[thread / 32][thread % 32 / (32 / kOutputs)] = own;
    sync_block();
    if (!has_output) return;
    float total = 0;
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) total += warp_sums[warp][thread];
    fence_operand(bias.at[0]);
    store_one(params.out, u64{token} * params.n + row, total + value(bias, 0));
  }

 private:
  using Words = Vector<u32, 4>;
  static constexpr bool kIsFloat = kSame<T, float>;
  static constexpr int kValues = kIsFloat ? 4 : 8;                  // in a vector
  static constexpr int kBatch = kMax<1, 12 / (kBlockM + kBlockN)>;  // of each row's vectors, in flight at once

  static MQ_DEVICE u32 clamp(u32 index, u32 count) { return index < count ? index : count - 1; }

  static MQ_DEVICE float value(const Words& words, int index) {
    if constexpr (kIsFloat) {
      return float_from_bits(words.at[index]);
    } else {
      return to_float<T>(words.at[index / 2] >> index % 2 * 16);
    }
  }

  static MQ_DEVICE u32 load_bits(const void* values, u32 index) {
    return kIsFloat ? static_cast<const u32*>(values)[index] : static_cast<const u16*>(values)[index];
  }

  static MQ_DEVICE void store_one(void* values, u64 index, float result) {
    if constexpr (kIsFloat) {
      static_cast<float*>(values)[index] = result;
    } else {
      static_cast<u16*>(values)[index] = round_to_pair<T>(result, result);
    }
  }

  static MQ_DEVICE void accumulate(float (&sums)[kOutputs], const Words (&x)[kBlockM],
                                   const Words (&weights)[kBlockN]) {
#pragma unroll
    for (int k = 0; k < kValues; ++k) {
#pragma unroll
      for (int output = 0; output < kOutputs; ++output) {
        sums[output] += value(x[output / kBlockN], k) * value(weights[output % kBlockN], k);
      }
    }
  }

  // Gives lane l the warp's total of sums[l / (32 / kOutputs)]. In each step of the butterfly, a lane keeps half of its
  // sums and sends the other half, so all of them together cost about as many shuffles as there are sums.
  static MQ_DEVICE float reduce_scatter(float (&sums)[kOutputs]) {
#pragma unroll
    for (int step = 0; step < 5; ++step) {
      const int bit = 16 >> step, half = kOutputs >> (step + 1);
      const auto exchange = [&](float sent) { return float_from_bits(shfl_xor(bits_of(sent), bit)); };
      const bool is_upper = thread_index() & bit;
#pragma unroll
      for (int i = 0; i < kOutputs / 2; ++i) {
        if (i >= half) continue;
        const float lower = sums[i], upper = sums[i + half];
        sums[i] = (is_upper ? upper : lower) + exchange(is_upper ? lower : upper);
      }
      if (half == 0) sums[0] += exchange(sums[0]);
    }
    return sums[0];
  }
};

}  // namespace mq
