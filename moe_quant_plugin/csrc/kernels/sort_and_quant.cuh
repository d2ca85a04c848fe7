// The first launch of an MoE call whose FP8 activations have block scales. It does two independent jobs: its first
// blocks sort the slots, and the others quantize the tokens. Four threads share the scale of 128 columns.
#pragma once
#include "kernels/quant_segment.cuh"
#include "kernels/sort_slots.cuh"
#include "ptx/pdl.cuh"

namespace mq {

template <class T, class Order>
struct SortAndQuant {
  struct Params {
    SortSlots::Params sort;
    QuantParams quant;
  };
  static constexpr int kThreads = SortSlots::kThreads, kSmemBytes = SortSlots::kSmemBytes;

  static MQ_DEVICE void run(const Params& params) {
    const u32 sort_blocks = SortSlots::count_blocks(params.sort);
    if (block_x() < sort_blocks) return SortSlots::run(params.sort);
    const u64 block = block_x() - sort_blocks;
    quantize(params.quant, block * kThreads + thread_index());
  }

 private:
  static MQ_DEVICE void quantize(const QuantParams& params, u64 index) {
    const u32 row = index / params.segments, own = index % params.segments;
    pdl_wait();
    pdl_launch_dependents();
    // Threads past the last row read row 0, since all lanes must take part in the shuffles.
    const QuantSegment<T, ToFp8, Order> segment(params.input, row < params.rows ? row : 0, own);
    const int amax = amax_across_lanes<1, 2>(segment.amax());
    const float scale = params.static_scale ? clamp_scale(*params.static_scale) : fp8_scale(amax);
    if (row >= params.rows) return;
    params.quantized[index] = segment.quantize(scale);
    if (own % 4 == 0) params.scales[index / 4] = scale;
  }
};

}  // namespace mq
