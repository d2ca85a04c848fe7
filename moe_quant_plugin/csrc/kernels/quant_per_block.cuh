// Quantizes activations to FP8, with a scale for each block of 128 columns of a row. Four threads share a scale.
#pragma once
#include "kernels/quant_segment.cuh"
#include "kernels/sort_slots.cuh"
#include "ptx/pdl.cuh"

namespace mq {

template <class T, class Order>
struct QuantPerBlock {
  using Params = QuantParams;
  static constexpr int kThreads = 128, kSmemBytes = 0;

  static MQ_DEVICE void run(const Params& params) {
    quantize(params, static_cast<u64>(block_x()) * kThreads + thread_index());
  }

  static MQ_DEVICE void quantize(const Params& params, u64 index) {
    const u32 row = index / params.segments;
    pdl_wait();
    pdl_launch_dependents();
    // Threads past the last row read row 0, since all lanes must take part in the shuffles.
    const QuantSegment<T, ToFp8, Order> segment(params.input, row < params.rows ? row : 0, index % params.segments);
    const int amax = amax_across_lanes<1, 2>(segment.amax());
    const float scale = params.static_scale ? clamp_scale(*params.static_scale) : fp8_scale(amax);
    if (row >= params.rows) return;
    params.quantized[index] = segment.quantize(scale);
    if (index % 4 == 0) params.scales[index / 4] = scale;
  }
};

// Two independent kernels in one launch: the first blocks sort the slots, and the others quantize the tokens.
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
    QuantPerBlock<T, Order>::quantize(params.quant, block * kThreads + thread_index());
  }
};

}  // namespace mq
