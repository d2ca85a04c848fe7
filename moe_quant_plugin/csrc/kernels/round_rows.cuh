// Rounds activations to 8 bits, with one scale a row. Block x takes row x.
#pragma once
#include "rounding.cuh"

namespace mq {

template <class T, class Bytes, class Order>
struct RoundRows {
  using Params = RoundingParams;
  using Part = RowPart<T, Bytes, Order>;
  static constexpr int kThreads = 128, kSharedBytes = 4 * kThreads / 32;

  static MQ_DEVICE void run(const Params& params) {
    wait_for_previous_kernel();
    release_next_kernel();
    // A thread's first two parts stay in registers. It reads any others twice.
    const Part own[2] = {{params.input, block_x(), thread_index()},
                         {params.input, block_x(), thread_index() + kThreads}};
    const float scale = params.fixed_scale ? usable_scale(*params.fixed_scale) : Bytes::scale(largest_of(params, own));
    if (thread_index() == 0) params.scales[block_x()] = scale;
    auto* row = params.rounded + static_cast<u64>(block_x()) * params.parts;
#pragma unroll
    for (u32 i = 0; i < 2; ++i) {
      if (thread_index() + i * kThreads < params.parts) row[thread_index() + i * kThreads] = own[i].round(scale);
    }
#pragma unroll 1
    for (u32 part = thread_index() + 2 * kThreads; part < params.parts; part += kThreads) {
      row[part] = Part(params.input, block_x(), part).round(scale);
    }
  }

 private:
  static MQ_DEVICE int largest_of(const Params& params, const Part (&own)[2]) {
    int largest = larger_size(own[0].largest(), own[1].largest());
#pragma unroll 2
    for (u32 part = thread_index() + 2 * kThreads; part < params.parts; part += kThreads) {
      largest = larger_size(largest, Part(params.input, block_x(), part).largest());
    }
    int* of_warps = reinterpret_cast<int*>(shared_memory());
    largest = largest_in_warp(largest);
    if (thread_index() % 32 == 0) of_warps[thread_index() / 32] = largest;
    sync_block();
#pragma unroll
    for (int warp = 0; warp < kThreads / 32; ++warp) largest = larger_size(largest, of_warps[warp]);
    return largest;
  }
};

}  // namespace mq
