// The SS main loop, for FP8 weights in the direct order. wgmma reads both operands from shared memory.
//
// Here the tokens are the A operand and the weights are B. A thread's accumulators are then for only two tokens and
// two panels, so a promotion needs eight scale products, and one FMA for each accumulator. While one warpgroup
// promotes, the other has the tensor cores.
#pragma once
#include "mainloop/sm90/shared_storage.cuh"
#include "ptx/wgmma.cuh"

namespace mq {

// 128 tokens by 128 or 256 rows. One wgmma is 64 tokens by 128 rows. The two warpgroups share N if it is 256, and each
// then has two wgmmas along M. Otherwise they share M.
template <int kBlockN_, int kStages_>
struct SsTile : WgmmaTile<128, kBlockN_, 2, 1, 64, kStages_> {
  static_assert(kBlockN_ == 128 || kBlockN_ == 256, "one wgmma along N for each warpgroup, or one for both");
  static constexpr bool kIsSs = true;
  static constexpr int kMmasM = kBlockN_ / 128;  // of one warpgroup

  static MQ_DEVICE u32 first_panel(u32 warpgroup) { return kMmasM == 2 ? 2 * warpgroup : 0; }
  static MQ_DEVICE u32 first_token(u32 warpgroup) { return kMmasM == 2 ? 0 : 64 * warpgroup; }
  // The first of a thread's two tokens among a wgmma's 64. The other is eight further on.
  static MQ_DEVICE u32 own_token(u32 thread) { return thread % 128 / 32 * 16 + thread % 32 / 4; }
};

template <class Format, class Tile>
class SsMainloop {
  using Smem = SharedStorage<Format, Tile>;
  static constexpr int kPromotions = Format::kScalesAccum ? 128 / Format::kGroup : 1;  // in a stage
  static constexpr int kPromotionSteps = 4 / kPromotions;
  static_assert(Tile::kIsSs, "a WgmmaTile orders a stage's codes differently");
  static_assert(Format::kIsDirect && kSame<typename Format::Operands, E4m3ByE4m3>, "wgmma reads the codes as they are");
  static_assert(Format::kGroup >= 64, "a record has one group");
  static_assert(!Format::kScalesAccum || Format::Scale::kGroupBytes == 8, "a panel has one scale for each r");

 public:
  MQ_DEVICE explicit SsMainloop(Smem& smem) : smem_(smem) {}

  // The interface of RsMainloop::run. No warpgroups share K, so `k_part` is always 0.
  template <class Finish>
  MQ_DEVICE void run(int valid_m, u32 stages, Finish finish) {
    if constexpr (Tile::kMmasM == 2) {
      if (valid_m > 64) return multiply<2>(stages, finish);
    }
    multiply<1>(stages, finish);
  }

 private:
  template <int kMmasM, class Finish>
  MQ_DEVICE void multiply(u32 stages, Finish finish) {
    const u32 warpgroup = shfl(thread_index() / 128 - 1, 0), panel = Tile::first_panel(warpgroup);
    const u32 token = Tile::first_token(warpgroup), scale = Smem::scale_index(Tile::own_token(thread_index()));
    float accum[kMmasM][64] = {}, temp[64] = {};
    smem_.wait_for_stage(state_);
#pragma unroll 1
    for (u32 left = stages; left > 0; --left) {
      const u32 current = state_.index;
      const auto& stage = smem_.stages[current];
      state_.advance();
      const u32 tokens = smem_descriptor(stage.activations[0] + 128 * token);
      const u32 weights = smem_descriptor(stage.codes + Smem::codes_offset(panel, 0));
      static_for<kMmasM * kPromotions>([&](auto index) {
        constexpr int kMma = decltype(index)::kValue / kPromotions, kGroup = decltype(index)::kValue % kPromotions;
        wgmma_fence();
        static_for<kPromotionSteps>([&](auto step) {
          constexpr int kStep = kGroup * kPromotionSteps + decltype(step)::kValue;
          constexpr int kTokenBytes = kMma * 64 * 128 + 32 * kStep;
          constexpr int kWeightBytes = Smem::codes_offset(0, kStep / 2) + kStep % 2 * 32;
          wgmma_ss<(kStep > kGroup * kPromotionSteps)>(temp, tokens + kTokenBytes / 16, weights + kWeightBytes / 16);
        });
        wgmma_commit();

        // While the tensor cores are busy, multiply the scales, and wait for the next stage.
        float factors[2][2][2];  // [panel][r][token]
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          float& factor = factors[i / 4][i / 2 % 2][i % 2] = 1.0f;
          if constexpr (Format::kHasBlockScales) factor = stage.block_scales[token + 64 * kMma + scale + i % 2 * 2];
          if constexpr (Format::kScalesAccum) {
            const u8* record = stage.records + (panel + i / 4) * Smem::kRecordBytes + kGroup * 4 * Format::kRecordBytes;
            factor *= reinterpret_cast<const Vector<float, 2>*>(record)->at[i / 2 % 2];
          }
          if constexpr (Format::kHasBlockScales) fence_operand(factor);
        }
        constexpr bool kIsLast = kMma == kMmasM - 1 && kGroup == kPromotions - 1;
        if (kIsLast && left > 1) smem_.wait_for_stage(state_);
        wgmma_wait<0>();
        if constexpr (kIsLast) smem_.stage_pipeline.consumer_release(current);

        // Promote. The fences keep this after the wait, and before the next wgmma overwrites `temp`.
#pragma unroll
        for (int i = 0; i < 64; ++i) {
          fence_operand(temp[i]);
          accum[kMma][i] += temp[i] * factors[i / 32][i / 4 % 2][i / 2 % 2];
          fence_operand(accum[kMma][i]);
        }
      });
    }
    finish(accum, 0);
  }

  Smem& smem_;
  PipelineState<Tile::kStages> state_;
};

}  // namespace mq
