// The wgmma main loop for FP8 weights in the direct order, which the tensor cores read from shared memory.
//
// Here the tokens are the A operand. A thread's sums are then for two tokens and two panels, so a step of promotion
// needs eight scales and one FMA a sum. While one warpgroup promotes, the other has the tensor cores.
#pragma once
#include "mainloop/ring.cuh"
#include "ptx/wgmma.cuh"

namespace mq {

// 128 tokens by 128 or 256 rows. Each of two warpgroups takes 128 rows, by one or two blocks of 64 tokens.
template <int kRows_, int kStages_>
struct DirectTile : WgmmaTile<2, 1, kRows_ / 128, 128, 2, kStages_> {
  static constexpr bool kIsDirect = true;
  static constexpr int kBlocks = kRows_ / 128;

  static MQ_DEVICE u32 first_panel(u32 warpgroup) { return kBlocks == 2 ? 2 * warpgroup : 0; }
  static MQ_DEVICE u32 first_token(u32 warpgroup) { return kBlocks == 2 ? 0 : 64 * warpgroup; }
  // The first of a consumer's two tokens in a block. The other is eight further on.
  static MQ_DEVICE u32 own_token(u32 thread) { return thread % 128 / 32 * 16 + thread % 32 / 4; }
};

template <class Format, class Tile>
class DirectLoop {
  using Shared = Ring<Format, Tile>;
  static constexpr int kRuns = Format::kScalesSums ? 128 / Format::kGroup : 1, kRunSteps = 4 / kRuns;  // of a stage
  static_assert(Format::kIsDirect && Format::kIsFp8 && Format::kGroup >= 64);

 public:
  MQ_DEVICE explicit DirectLoop(Shared& ring) : ring_(ring) {}

  // As in mainloop/wgmma.cuh.
  template <class Finish>
  MQ_DEVICE void run(int tokens, u32 stages, Finish finish) {
    if constexpr (Tile::kBlocks == 2) {
      if (tokens > 64) return run_blocks<2>(stages, finish);
    }
    run_blocks<1>(stages, finish);
  }

 private:
  template <int kBlocks, class Finish>
  MQ_DEVICE void run_blocks(u32 stages, Finish finish) {
    const u32 warpgroup = from_lane(thread_index() / 128 - 1, 0), panel = Tile::first_panel(warpgroup);
    const u32 token = Tile::first_token(warpgroup), scale = Shared::scale_position(Tile::own_token(thread_index()));
    float sums[kBlocks][64] = {}, unscaled[64] = {};
    ring_.wait_for(at_);
#pragma unroll 1
    for (u32 left = stages; left > 0; --left) {
      const u32 current = at_.index;
      const auto& stage = ring_.stages[current];
      at_.advance();
      const u32 tokens = describe_tokens(stage.activations[0] + 128 * token);
      const u32 rows = describe_tokens(stage.codes + Shared::codes_at(panel, 0));
      unrolled<kBlocks * kRuns>([&](auto index) {
        constexpr int kBlock = decltype(index)::kValue / kRuns, kRun = decltype(index)::kValue % kRuns;
        open_wgmma_group();
        unrolled<kRunSteps>([&](auto step) {
          constexpr int kStep = kRun * kRunSteps + decltype(step)::kValue;
          constexpr int kTokenBytes = kBlock * 64 * 128 + 32 * kStep;
          constexpr int kRowBytes = Shared::codes_at(0, kStep / 2) + kStep % 2 * 32;
          wgmma_direct<(kStep > kRun * kRunSteps)>(unscaled, tokens + kTokenBytes / 16, rows + kRowBytes / 16);
        });
        commit_wgmma_group();

        float factors[2][2][2];  // by panel, r and token
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          float& factor = factors[i / 4][i / 2 % 2][i % 2] = 1.0f;
          if constexpr (Format::kScalesTokens) factor = stage.token_scales[token + 64 * kBlock + scale + i % 2 * 2];
          if constexpr (Format::kScalesSums) {
            const u8* record = stage.records + (panel + i / 4) * Shared::kRecordBytes + kRun * 4 * Format::kRecordBytes;
            factor *= reinterpret_cast<const Vector<float, 2>*>(record)->at[i / 2 % 2];
          }
          if constexpr (Format::kScalesTokens) pin(factor);
        }
        constexpr bool kIsLast = kBlock == kBlocks - 1 && kRun == kRuns - 1;
        if (kIsLast && left > 1) ring_.wait_for(at_);  // while the tensor cores are busy
        wait_wgmma_groups<0>();
        if constexpr (kIsLast) ring_.stage_queue.release(current);
#pragma unroll
        for (int i = 0; i < 64; ++i) {
          pin(unscaled[i]);
          sums[kBlock][i] += unscaled[i] * factors[i / 32][i / 4 % 2][i / 2 % 2];
          pin(sums[kBlock][i]);
        }
      });
    }
    finish(sums, 0);
  }

  Shared& ring_;
  typename Queue<Tile::kStages>::Cursor at_;
};

}  // namespace mq
