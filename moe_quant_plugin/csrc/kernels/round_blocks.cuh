// Rounds activations to FP8, with a scale for each 128 columns of a row. A thread takes 32.
#pragma once
#include "kernels/sort.cuh"
#include "rounding.cuh"

namespace mq {

template <class T, class Order>
struct RoundBlocks {
  using Params = RoundingParams;
  static constexpr int kThreads = 128, kSharedBytes = 0;

  static MQ_DEVICE void run(const Params& params) {
    round(params, static_cast<u64>(block_x()) * kThreads + thread_index());
  }

  static MQ_DEVICE void round(const Params& params, u64 index) {
    const u32 row = index / params.parts;
    wait_for_previous_kernel();
    release_next_kernel();
    const RowPart<T, Fp8Bytes, Order> part(params.input, row < params.rows ? row : 0, index % params.parts);
    const int largest = largest_across_lanes<1, 2>(part.largest());
    const float scale = params.fixed_scale ? usable_scale(*params.fixed_scale) : fp8_scale(largest);
    if (row >= params.rows) return;
    params.rounded[index] = part.round(scale);
    if (index % 4 == 0) params.scales[index / 4] = scale;
  }
};

// kernels/sort.cuh, with further blocks that round the tokens meanwhile.
template <class T, class Order>
struct SortAndRound {
  struct Params {
    SortSlots::Params sort;
    RoundingParams rounding;
  };
  static constexpr int kThreads = SortSlots::kThreads, kSharedBytes = SortSlots::kSharedBytes;

  static MQ_DEVICE void run(const Params& params) {
    const u32 sorting = SortSlots::count_blocks(params.sort);
    if (block_x() < sorting) return SortSlots::run(params.sort);
    const u64 block = block_x() - sorting;
    RoundBlocks<T, Order>::round(params.rounding, block * kThreads + thread_index());
  }
};

}  // namespace mq
