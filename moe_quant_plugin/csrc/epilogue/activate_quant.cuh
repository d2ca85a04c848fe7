// The activation function, fused with the quantization of its results to FP8 for the second GEMM.
//
// Each slot gets a scale for every 128 results. Several warps hold those, so they find the amax by atomics in shared
// memory. The hidden rows are padded with zeros to a multiple of 128, and permuted by the weight format's Order.
#pragma once
#include "epilogue/activate.cuh"
#include "epilogue/amax.cuh"

namespace mq {

template <Function kFunction, bool kGated>
struct ActivateQuantEpilogue : ExtendsActivate<kFunction, kGated> {
  struct Params {
    typename ActivateEpilogue<kFunction, kGated>::Params activate;
    float* hidden_scales;       // [slot][block of 128 results]
    const float* static_scale;  // null for dynamic scales
  };

  template <class, class Results>
  static MQ_DEVICE void finish(const Params& params, Results& results, int n) {
    constexpr int kOutputs = Results::kBlockN >> kGated;
    static_assert(kOutputs % 128 == 0, "a block has all the results that share a scale");
    static_assert(kOutputs <= 256, "Results::amax has room for two scales a token");
    static_assert(Results::Format::kHasBlockScales, "only then does the main loop provide and zero Results::amax");
    if constexpr (Results::kIsSs) {
      finish_few_tokens(params, results, n);
    } else {
      finish_many_tokens(params, results, n);
    }
  }

 private:
  // Eight lanes have values for the same four targets. This reduces them all in four shuffles where one target at a
  // time would take twelve: each exchange halves the targets that a lane keeps. Then each lane issues one atomic.
  static MQ_DEVICE void update_four_amaxes(u32 thread, int* const (&targets)[4], const int (&amaxes)[4]) {
    const auto keep_one = [&](u32 bit, int first, int second) {
      const bool is_second = thread & bit;
      return max_bits(is_second ? second : first, shfl_xor(is_second ? first : second, bit));
    };
    const int amax = keep_one(8, keep_one(16, amaxes[0], amaxes[2]), keep_one(16, amaxes[1], amaxes[3]));
    const bool is_odd = thread & 8, is_upper = thread & 16;
    int* target = is_upper ? (is_odd ? targets[3] : targets[2]) : (is_odd ? targets[1] : targets[0]);
    atomic_max_smem(target, amax_across_lanes<4, 4>(amax));
  }

  // For the Marlin and RS main loops, where a thread has a few neighbouring results of many tokens. No pass branches or
  // loads from shared memory after a store to it, so the compiler can overlap the work on consecutive tokens.
  template <class Results>
  static MQ_DEVICE void finish_many_tokens(const Params& params, Results& results, int n) {
    using Order = typename Results::Format::Order;
    constexpr int kValues = Results::kVectorN >> kGated, kOutputs = Results::kBlockN >> kGated;
    const int width = n >> kGated;
    const auto amax_of = [&](int token, u32 column) { return results.amax(column % kOutputs / 128) + token; };

    // Pass 1: replace the accumulators by the activation function's results.
    results.for_each_token([&](int, auto& fragment) {
      const auto values = params.activate.activation(fragment);
#pragma unroll
      for (int i = 0; i < kValues; ++i) {
        fragment.accum.at[i] = (fragment.n_idx >> kGated) + i < width ? values.at[i] : 0.0f;
      }
    });

    // Pass 2: find each block's amax.
    u32 thread = thread_index();
    fence_operand(thread);  // or what follows from it would be computed before the main loop, and take its registers
    int amaxes[4], *targets[4], held = 0;
    results.for_each_token([&](int token, const auto& fragment) {
      amaxes[held] = 0, targets[held] = amax_of(token, fragment.n_idx >> kGated);
#pragma unroll
      for (int i = 0; i < kValues; ++i) amaxes[held] = max_bits(amaxes[held], abs_bits(fragment.accum.at[i]));
      if ((held = (held + 1) % 4) == 0) update_four_amaxes(thread, targets, amaxes);
    });
    const float static_scale = params.static_scale ? clamp_scale(*params.static_scale) : 0.0f;
    named_barrier_sync<Results::kThreads>();  // all warps' atomics are done

    // Pass 3: quantize and store.
    const int blocks = (width + 127) / 128;
    results.for_each_token([&](int token, const auto& fragment) {
      const int column = fragment.n_idx >> kGated;
      const bool is_wanted = fragment.slot >= 0 && column < 128 * blocks;
      const float dynamic = fp8_scale(*amax_of(token, column)), scale = params.static_scale ? static_scale : dynamic;
      const float inverse = reciprocal(scale);
      store_if(is_wanted && column % 128 == 0, element_at(params.hidden_scales, blocks, fragment.slot, column / 128),
               Vector<u32, 1>{{static_cast<u32>(bits_of(scale))}});
      u8* to =
          element_at(static_cast<u8*>(params.activate.hidden), 128 * blocks, fragment.slot, Order::position(column));
#pragma unroll
      for (int i = 0; i < kValues; i += 2) {
        const u32 bytes = round_to_e4m3(fragment.accum.at[i] * inverse, fragment.accum.at[(i + 1) % kValues] * inverse);
        store_byte_if(is_wanted, to + Order::position(i), bytes);
        if (kValues > 1) store_byte_if(is_wanted, to + Order::position(i + 1), bytes >> 8);
      }
    });
  }

  // For the SS main loop, where a thread has many results of a few tokens, and all of a token's share one scale.
  template <class Results>
  static MQ_DEVICE void finish_few_tokens(const Params& params, Results& results, int n) {
    using Order = typename Results::Format::Order;
    constexpr int kValues = 4 >> kGated, kTokens = Results::kOwnTokens, kFragments = Results::kFragmentsPerToken;
    static_assert(Order::position(8) == 1 && Order::position(1) == 2, "the stores below assume ByteOrder");
    const int width = n >> kGated, blocks = (width + 127) / 128, first = results.fragment(0, 0).n_idx >> kGated;
    int* block_amax = results.amax(first % (Results::kBlockN >> kGated) / 128);

    // Apply the activation function, and find each token's amax.
    Vector<float, kValues> values[kTokens][kFragments];
    int amaxes[kTokens] = {};
#pragma unroll
    for (int i = 0; i < kTokens * kFragments; ++i) {
      const int own = i % kTokens, index = i / kTokens;
      auto& found = values[own][index] = params.activate.activation(results.fragment(own, index));
#pragma unroll
      for (int j = 0; j < kValues; ++j) {
        if (first + 4 * kValues * index + j >= width) found.at[j] = 0;
        amaxes[own] = max_bits(amaxes[own], abs_bits(found.at[j]));
      }
    }
#pragma unroll
    for (int own = 0; own < kTokens; ++own) {
      const int amax = amax_across_lanes<1, 2>(amaxes[own]);
      if (thread_index() % 4 == 0) atomic_max_smem(block_amax + results.token(own), amax);
    }
    const float static_scale = params.static_scale ? clamp_scale(*params.static_scale) : 0.0f;
    named_barrier_sync<Results::kThreads>();  // both warpgroups' atomics are done

    // Quantize and store.
#pragma unroll
    for (int own = 0; own < kTokens; ++own) {
      const int slot = results.fragment(own, 0).slot;
      if (slot < 0 || first >= 128 * blocks) continue;
      const float scale = params.static_scale ? static_scale : fp8_scale(block_amax[results.token(own)]);
      const float inverse = reciprocal(scale);
      const i64 first_block = static_cast<i64>(slot) * blocks;
      if (first % 128 == 0) params.hidden_scales[first_block + first / 128] = scale;
      u8* to = static_cast<u8*>(params.activate.hidden) + 128 * first_block + Order::position(first);
      const auto quantize = [&](float a, float b) { return round_to_e4m3(a * inverse, b * inverse); };
      if constexpr (kGated) {
        // Two fragments make one word, of columns c, c + 8, c + 1 and c + 9.
#pragma unroll
        for (int index = 0; index < kFragments; index += 2) {
          const auto &near = values[own][index], &far = values[own][index + 1];
          *reinterpret_cast<u32*>(to + 8 * index) =
              quantize(near.at[0], far.at[0]) | quantize(near.at[1], far.at[1]) << 16;
        }
      } else {
#pragma unroll
        for (int i = 0; i < 4 * kFragments; ++i) {
          to[16 * (i / 4) + Order::position(i % 4)] = quantize(values[own][i / 4].at[i % 4], 0);
        }
      }
    }
  }
};

}  // namespace mq
