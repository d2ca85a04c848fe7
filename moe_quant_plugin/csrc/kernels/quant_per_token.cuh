// Quantizes activations to INT8 or FP8, with one scale for each token. Block x takes row x.
#pragma once
#include "kernels/quant_segment.cuh"
#include "ptx/pdl.cuh"

namespace mq {

template <class T, class Target, class Order>
struct QuantPerToken {
  using Params = QuantParams;
  using Segment = QuantSegment<T, Target, Order>;
  static constexpr int kThreads = 128, kSmemBytes = 4 * kThreads / 32;

  static MQ_DEVICE void run(const Params& params) {
    pdl_wait();
    pdl_launch_dependents();
    // A thread keeps its first two segments in registers, which covers a K of 8192. It reads any others twice.
    const Segment own[2] = {{params.input, block_x(), thread_index()},
                            {params.input, block_x(), thread_index() + kThreads}};
    const float scale = params.static_scale ? clamp_scale(*params.static_scale) : Target::scale(row_amax(params, own));
    if (thread_index() == 0) params.scales[block_x()] = scale;
    auto* row = params.quantized + static_cast<u64>(block_x()) * params.segments;
#pragma unroll
    for (u32 i = 0; i < 2; ++i) {
      if (thread_index() + i * kThreads < params.segments) row[thread_index() + i * kThreads] = own[i].quantize(scale);
    }
#pragma unroll 1
    for (u32 segment = thread_index() + 2 * kThreads; segment < params.segments; segment += kThreads) {
      row[segment] = Segment(params.input, block_x(), segment).quantize(scale);
    }
  }

 private:
  static MQ_DEVICE int row_amax(const Params& params, const Segment (&own)[2]) {
    int amax = max_bits(own[0].amax(), own[1].amax());
#pragma unroll 2
    for (u32 segment = thread_index() + 2 * kThreads; segment < params.segments; segment += kThreads) {
      amax = max_bits(amax, Segment(params.input, block_x(), segment).amax());
    }
    int* warp_amax = reinterpret_cast<int*>(dynamic_smem());
    amax = warp_reduce_max(amax);
    if (thread_index() % 32 == 0) warp_amax[thread_index() / 32] = amax;
    sync_block();
#pragma unroll
    for (int warp = 0; warp < kThreads / 32; ++warp) amax = max_bits(amax, warp_amax[warp]);
    return amax;
  }
};

}  // namespace mq
