// A main loop on mma.sync for the persistent kernel's consumers, for experts with few tokens each.
//
// With so few, wgmma costs more than mma.sync: it pads to 16 tokens, and its four warps wait for one another. Here each
// warp goes at its own pace. The stages and the accumulators have the same layout as in the RS main loop.
#pragma once
#include "mainloop/sm80/accumulators.cuh"
#include "mainloop/sm90/shared_storage.cuh"

namespace mq {

// Two blocks on an SM keep more warps busy. One has the deeper pipeline, and a shorter last wave.
template <int kBlockM, int kBlockN, int kBlocksPerSm, int kStages>
using MmaSyncTile = WgmmaTile<kBlockM, kBlockN, /*kWarpgroupsN=*/2, /*kWarpgroupsK=*/1, /*kStepM=*/8, kStages,
                              kBlocksPerSm>;

template <class Format, class Tile, bool kIsGathered>
class MmaSyncMainloop {
  using Smem = SharedStorage<Format, Tile>;
  static constexpr int kTilesN = Tile::kWarpTilesN;
  static_assert(Tile::kWarpgroupsK == 1, "every warp reads every stage");

 public:
  MQ_DEVICE explicit MmaSyncMainloop(Smem& smem) : smem_(smem) {}

  // The interface of RsMainloop::run.
  template <int kM = Tile::kStepM, class Finish>
  MQ_DEVICE void run(int valid_m, u32 stages, Finish finish) {
    if constexpr (kM < Tile::kBlockM) {
      if (valid_m > kM) return run<kM + Tile::kStepM>(valid_m, stages, finish);
    }
    MarlinAccumulators<Format, kTilesN, kM / 8> accum;
#pragma unroll 1
    for (; stages > 0; --stages) {
      smem_.stage_pipeline.consumer_wait(state_);
      const auto& stage = smem_.stages[state_.index];
#pragma unroll
      for (int chunk = 0; chunk < 2; ++chunk) {
        typename Format::Fragment fragments[kTilesN];
#pragma unroll
        for (int n = 0; n < kTilesN; ++n) {
          fragments[n].prepare(weights_.read(stage.codes, 4 * chunk + n, chunk / Format::kChunksPerRecord * 4 + n));
        }
        accum.multiply_chunk(
            fragments, [&](int m, int half) { return stage.activations[chunk] + activations_[half] + 8 * m * 128; });
      }
      smem_.stage_pipeline.consumer_release(state_.index);
      state_.advance();
    }
    float results[kTilesN][kM / 2];
#pragma unroll
    for (int n = 0; n < kTilesN; ++n) {
#pragma unroll
      for (int i = 0; i < kM / 2; ++i) results[n][i] = accum.at(n, i / 4, i % 4);
    }
    finish(results, /*k_part=*/0);
  }

 private:
  // The swizzled offset that this lane gives to ldmatrix, for the first 8 tokens and one half of a chunk.
  static MQ_DEVICE u32 activation_offset(int half) {
    const u32 lane = thread_index() % 32;
    return keep_in_register(lane % 8 * 128 + ((4 * half + lane / 8) ^ lane % 8) * 16);
  }

  Smem& smem_;
  PipelineState<Tile::kStages> state_;
  const typename Format::SmemOffsets weights_ = Smem::weight_offsets();
  const u32 activations_[2] = {activation_offset(0), activation_offset(1)};
};

}  // namespace mq
