// Quantizes activations to INT8 or FP8, with a scale for each token. A warp takes a short row, and a block a long one.
#pragma once
#include "kernels/quant_segment.cuh"
#include "ptx/pdl.cuh"

namespace mq {

template <class T, class Target, class Order>
struct QuantPerToken {
  using Params = QuantParams;
  using Segment = QuantSegment<T, Target, Order>;
  static constexpr int kThreads = 128, kSmemBytes = 4 * kThreads / 32;
  static constexpr u32 kMaxShortSegments = 32;  // _MAX_SHORT_SEGMENTS in kernels/auxiliary.py

  static MQ_DEVICE void run(const Params& params) {
    const bool is_short = params.segments <= kMaxShortSegments;
    const u32 row = is_short ? block_x() * (kThreads / 32) + thread_index() / 32 : block_x();
    const u32 first = is_short ? thread_index() % 32 : thread_index();
    pdl_wait();
    pdl_launch_dependents();
    if (row >= (params.rows_in_use ? load_cg(params.rows_in_use) : params.rows)) return;
    // A thread keeps its first two segments in registers, which covers a K of 8192. It reads any others twice.
    const Segment own[2] = {{params.input, row, first}, {params.input, row, first + kThreads}};
    const float scale = params.static_scale ? clamp_scale(*params.static_scale)
                        : is_short          ? Target::scale(warp_reduce_max(own[0].amax()))
                                            : Target::scale(long_row_amax(params, own));
    if (first == 0) params.scales[row] = scale;
    auto* to = params.quantized + u64{row} * params.segments;
#pragma unroll
    for (u32 i = 0; i < 2; ++i) {
      if (first + i * kThreads < params.segments) to[first + i * kThreads] = own[i].quantize(scale);
    }
#pragma unroll 1
    for (u32 segment = first + 2 * kThreads; segment < params.segments; segment += kThreads) {
      to[segment] = Segment(params.input, row, segment).quantize(scale);
    }
  }

 private:
  static MQ_DEVICE int long_row_amax(const Params& params, const Segment (&own)[2]) {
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
