// The SS main loop, for FP8 weights in the direct order. wgmma reads both operands from shared memory.
//
// Here the tokens are the A operand and the weights are B. A thread's accumulators are then for only two tokens and
// a few panels, so a promotion needs a few scale products, and one FMA for each accumulator. While one warpgroup
// promotes, the other has the tensor cores.
//
// Those idle if a warpgroup takes longer from one wgmma's end to its next than the other's wgmma lasts. So only the
// promotion lies in between. The wait for a stage, its descriptors and the loads of its scales come a wgmma earlier.
#pragma once
#include "mainloop/sm90/shared_storage.cuh"
#include "ptx/wgmma.cuh"

namespace mq {

// 128 tokens by 128, 192 or 256 rows. One wgmma is 64 tokens by kMmaN rows. The two warpgroups share N if it is 256,
// and each then has two wgmmas along M. Otherwise they share M.
template <int kBlockN_, int kStages_>
struct SsTile : WgmmaTile<128, kBlockN_, 2, 1, kBlockN_ == 256 ? 64 : 128, kStages_> {
  static_assert(kBlockN_ == 128 || kBlockN_ == 192 || kBlockN_ == 256, "the shapes that ptx/wgmma.cuh has");
  static constexpr bool kIsSs = true;
  static constexpr int kMmasM = kBlockN_ == 256 ? 2 : 1, kMmaN = kBlockN_ / kMmasM;  // of one warpgroup

  static MQ_DEVICE u32 first_panel(u32 warpgroup) { return kMmasM == 2 ? 2 * warpgroup : 0; }
  static MQ_DEVICE u32 first_token(u32 warpgroup) { return kMmasM == 2 ? 0 : 64 * warpgroup; }
  // The first of a thread's two tokens among a wgmma's 64. The other is eight further on.
  static MQ_DEVICE u32 own_token(u32 thread) { return thread % 128 / 32 * 16 + thread % 32 / 4; }
};

template <class Format, class Tile, bool kIsGathered>
class SsMainloop {
  using Smem = SharedStorage<Format, Tile>;
  static constexpr int kPromotions = Format::kScalesAccum ? 128 / Format::kGroup : 1;  // in a stage
  static constexpr int kPromotionSteps = 4 / kPromotions, kMmaPanels = Tile::kMmaN / 64, kAccums = Tile::kMmaN / 2;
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
  // What a thread needs of a stage to issue its wgmmas and to promote them.
  struct Prepared {
    u32 tokens, weights;  // descriptors
    Vector<float, 2 * Tile::kMmasM> token_scales;
    Vector<float, 2> panel_scales[kPromotions][kMmaPanels];  // for each r
  };

  MQ_DEVICE Prepared prepare(u32 warpgroup, u32 scale_index) const {
    const auto& stage = smem_.stages[state_.index];
    const u32 panel = Tile::first_panel(warpgroup);
    Prepared found = {smem_descriptor(stage.activations[0] + 128 * Tile::first_token(warpgroup)),
                      smem_descriptor(stage.codes + Smem::codes_offset(panel, 0))};
    if constexpr (Format::kHasBlockScales) {
      found.token_scales = *reinterpret_cast<const decltype(found.token_scales)*>(stage.block_scales + scale_index);
    }
    if constexpr (Format::kScalesAccum) {
#pragma unroll
      for (int i = 0; i < kPromotions * kMmaPanels; ++i) {
        const int group = i / kMmaPanels, own = i % kMmaPanels;
        const u8* record = stage.records + (panel + own) * Smem::kRecordBytes + group * 4 * Format::kRecordBytes;
        found.panel_scales[group][own] = *reinterpret_cast<const Vector<float, 2>*>(record);
      }
    }
    return found;
  }

  template <int kMmasM, class Finish>
  MQ_DEVICE void multiply(u32 stages, Finish finish) {
    const u32 warpgroup = shfl(thread_index() / 128 - 1, 0);
    const u32 scale_index =
        keep_in_register(Smem::scale_index(Tile::first_token(warpgroup) + Tile::own_token(thread_index())));
    float accum[kMmasM][kAccums] = {}, temp[kAccums] = {};
    smem_.template wait_for_stage<kIsGathered>(state_);
    Prepared stage = prepare(warpgroup, scale_index);
#pragma unroll 1
    for (u32 left = stages; left > 0; --left) {
      const u32 current = state_.index;
      static_for<kMmasM * kPromotions>([&](auto index) {
        constexpr int kMma = decltype(index)::kValue / kPromotions, kGroup = decltype(index)::kValue % kPromotions;
        wgmma_fence();
        static_for<kPromotionSteps>([&](auto step) {
          constexpr int kStep = kGroup * kPromotionSteps + decltype(step)::kValue;
          constexpr int kTokenBytes = kMma * 64 * 128 + 32 * kStep;
          constexpr int kWeightBytes = Smem::codes_offset(0, kStep / 2) + kStep % 2 * 32;
          wgmma_ss<(kStep > kGroup * kPromotionSteps)>(temp, stage.tokens + kTokenBytes / 16,
                                                       stage.weights + kWeightBytes / 16);
        });
        wgmma_commit();

        // While the tensor cores are busy, multiply the scales, and get ready for the next stage.
        float factors[kMmaPanels][2][2];  // [panel][r][token]
#pragma unroll
        for (int i = 0; i < 4 * kMmaPanels; ++i) {
          float& factor = factors[i / 4][i / 2 % 2][i % 2] = 1.0f;
          if constexpr (Format::kHasBlockScales) factor = stage.token_scales.at[2 * kMma + i % 2];
          if constexpr (Format::kScalesAccum) factor *= stage.panel_scales[kGroup][i / 4].at[i / 2 % 2];
          if constexpr (Format::kHasBlockScales) fence_operand(factor);
        }
        constexpr bool kIsLast = kMma == kMmasM - 1 && kGroup == kPromotions - 1;
        if constexpr (kIsLast) {
          state_.advance();
          if (left > 1) {
            smem_.template wait_for_stage<kIsGathered>(state_);
            stage = prepare(warpgroup, scale_index);
          }
        }
        wgmma_wait<0>();
        if constexpr (kIsLast) smem_.stage_pipeline.consumer_release(current);

        // Promote. The fences keep this after the wait, and before the next wgmma overwrites `temp`.
#pragma unroll
        for (int i = 0; i < kAccums; ++i) {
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
