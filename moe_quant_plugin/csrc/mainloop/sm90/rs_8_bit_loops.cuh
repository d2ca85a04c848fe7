// Three more orders of the RS main loop's work, for 4-bit weights in 8-bit MMAs that are promoted.
//
// Those MMAs take half as long as 16-bit ones, and the temporaries take the registers that dequantizing a whole batch
// ahead would need. Each loop here hides or removes some of that work. In each, a batch is one tile's whole stage.
#pragma once
#include "mainloop/sm90/rs_batch.cuh"

namespace mq {

template <class Format, class Tile, bool kIsGathered>
class Rs8BitLoops {
  using Smem = SharedStorage<Format, Tile>;
  using Stage = typename Smem::Stage;
  using State = PipelineState<Tile::kStages>;
  using Batch = RsBatch<Format, Tile>;
  using Operands = typename Batch::Operands;
  using Fragments = typename Batch::Fragments;
  using First = Constant<0>;
  using Second = Constant<1>;
  static constexpr int kTilesN = Tile::kWarpTilesN;
  static constexpr bool kApplies = Format::Codes::kBits == 4 && Format::kMmaK == 32 && Batch::kPromotes &&
                                   Batch::kBatches == kTilesN && Tile::kWarpgroups == 2;

  static constexpr bool kOverlapsPromotion = Batch::kFoldsScales && kTilesN == 2 && Tile::kBlockM <= 64;
  // With MXFP4 and token scales, only the tensor cores' short accumulators call for a promotion.
  static constexpr bool kPromotesRarely =
      kSame<typename Format::Operands, E5m2ByE4m3> && Batch::kFoldsScales && Format::kHasTokenScales && kTilesN == 2;
  static constexpr int kSpan = 4;  // stages from one such promotion to the next

 public:
  // Whether a loop here multiplies kM tokens of this tile.
  template <int kM>
  static constexpr bool kServes = kApplies && (kOverlapsPromotion ? true
                                               : kPromotesRarely  ? kM > 64
                                                                  : kM > 128 || (kTilesN == 2 && Tile::kBlockM > 64));

  MQ_DEVICE Rs8BitLoops(Smem& smem, const Batch& batch) : smem_(smem), batch_(batch) {}

  template <int kM>
  MQ_DEVICE void multiply(float (&accum)[kTilesN][kM / 2], State state, int stages) {
    static_assert(kServes<kM> && Tile::kWarpgroupsK == 1, "both warpgroups take every stage");
    if constexpr (kOverlapsPromotion) {
      multiply_overlapping_promotion<kM>(accum, state, stages);
    } else if constexpr (kPromotesRarely) {
      multiply_in_spans<kM>(accum, state, stages);
    } else {
      multiply_by_chunks<kM>(accum, state, stages);
    }
  }

 private:
  MQ_DEVICE const Stage& wait_for_stage(const State& at) { return smem_.template wait_for_stage<kIsGathered>(at); }

  // Each of the two tiles has its own temporaries. So each is dequantized while the other is multiplied, and the first
  // is also promoted while the second is.
  template <int kM>
  MQ_DEVICE void multiply_overlapping_promotion(float (&accum)[2][kM / 2], State state, int stages) {
    Fragments fragments[2];
    Operands operands[2];
    float temp[2][kM / 2] = {};
    Quad scales[kM / 16];
    const auto block_scales = [&](int sixteen) { return scales[sixteen]; };
    batch_.load(First{}, wait_for_stage(state), fragments[0]);
    batch_.load(Second{}, smem_.stages[state.index], fragments[1]);
    batch_.dequant(First{}, fragments[0], operands[0]);
#pragma unroll 1
    for (int left = stages; left > 0; --left) {
      const u32 current = state.index;
      const Stage& stage = smem_.stages[current];
      if (left > 1) state.advance();  // the last stage is read again, and the result unused
      batch_.issue(First{}, temp[0], operands[0], stage);
      wgmma_wait<1>();  // returns at once; with the branch, it keeps the work below after the issue
      if (current < opaque_bound<Tile::kStages>(left)) {
        smem_.stage_pipeline.consumer_wait(state);
        batch_.load(First{}, smem_.stages[state.index], fragments[0]);
#pragma unroll
        for (int i = 0; i < kM / 16; ++i) scales[i] = batch_.block_scales_of(stage, i);
        batch_.dequant(Second{}, fragments[1], operands[1]);
        batch_.load(Second{}, smem_.stages[state.index], fragments[1]);
      }
      batch_.issue(Second{}, temp[1], operands[1], stage);
      wgmma_wait<1>();
      if (current <= opaque_bound<Tile::kStages>(left)) {
        batch_.dequant(First{}, fragments[0], operands[0]);
        batch_.promote(accum[0], temp[0], {}, block_scales);
      }
      // The fence of wait_for_stage, for the next stage. Here the warp would only be waiting.
      if constexpr (kIsGathered) fence_proxy_async();
      wgmma_wait<0>();
      smem_.stage_pipeline.consumer_release(current);
      batch_.promote(accum[1], temp[1], {}, block_scales);
    }
  }

  // The first tile takes a span of stages, and then the second takes the same ones and releases them. So one set of
  // temporaries serves both, and is promoted once for each tile and span.
  template <int kM>
  MQ_DEVICE void multiply_in_spans(float (&accum)[2][kM / 2], State state, int stages) {
    static_assert(Tile::kStages > kSpan, "the next span's first stage is read before this one's last is released");
    Fragments fragments;
    Operands operands;
    float temp[kM / 2] = {};
    batch_.load(First{}, wait_for_stage(state), fragments);
    batch_.dequant(First{}, fragments, operands);
    int left = stages;
    const auto multiply_span = [&](auto length) {
      constexpr int kLength = decltype(length)::kValue;
      const State first = state;
      static_for<2 * kLength>([&](auto index) {
        constexpr int kIndex = decltype(index)::kValue, kTile = kIndex / kLength, kStage = kIndex % kLength;
        constexpr Constant<(kIndex + 1) / kLength % 2> next_tile = {};
        const u32 current = state.index;
        batch_.template issue</*kContinues=*/(kStage > 0)>(Constant<kTile>{}, temp, operands, smem_.stages[current]);
        if constexpr (kIndex == kLength - 1) {
          state = first;
        } else if (kIndex < 2 * kLength - 1 || left > kLength) {  // the last stage is read again, and the result unused
          state.advance();
        }
        if constexpr (next_tile.kValue == 0) wait_for_stage(state);
        batch_.load(next_tile, smem_.stages[state.index], fragments);
        wgmma_wait<0>();
        if constexpr (kTile == 1) smem_.stage_pipeline.consumer_release(current);
        if (current < opaque_bound<Tile::kStages>(left + kIndex)) {
          if constexpr (kStage == kLength - 1) batch_.promote(accum[kTile], temp, {}, [](int) { return Quad{}; });
          batch_.dequant(next_tile, fragments, operands);
        }
      });
      left -= kLength;
    };
#pragma unroll 1
    while (left >= kSpan) multiply_span(Constant<kSpan>{});
#pragma unroll 1
    while (left > 0) multiply_span(Constant<1>{});
  }

  // A batch is issued as two groups, one for each chunk, and each chunk is dequantized while the other is multiplied.
  // That takes no more registers than one batch of operands.
  //
  // A stage has two passes: for the two tiles along N or, above 128 tokens, for the two halves of one tile's tokens.
  // Those share their operands, which halves the dequantization.
  template <int kM>
  MQ_DEVICE void multiply_by_chunks(float (&accum)[kTilesN][kM / 2], State state, int stages) {
    constexpr int kHalves = 2 / kTilesN, kPassM = kM / kHalves;
    constexpr int kEarlyScales = 2;  // loads of block scales that there are registers for before the wait
    static_assert(kPassM >= 16 * kEarlyScales && kPassM <= 128, "a load has the scales of 16 tokens");
    typename Batch::ChunkOperands operands[2];
    typename Batch::Accum temp[kPassM / 2] = {};
    Batch::dequant_chunk(batch_.load_chunk(wait_for_stage(state), /*tile=*/0, /*chunk=*/0), operands[0]);
    auto stored = batch_.load_chunk(smem_.stages[state.index], /*tile=*/0, /*chunk=*/1);  // the next to be dequantized
    u32 tokens = smem_descriptor(smem_.stages[state.index].activations);
#pragma unroll 1
    for (int left = stages; left > 0; --left) {
      const u32 current = state.index;
      const Stage& stage = smem_.stages[current];
      if (left > 1) state.advance();  // the last stage is read again, and the result unused
      Vector<float, 2> group_scales = {};
      static_for<2>([&](auto index) {
        constexpr int kPass = decltype(index)::kValue, kTile = kPass / kHalves, kHalf = kPass % kHalves;
        constexpr int kNextTile = (kTile + 1) % kTilesN, kFirstToken = kHalf * kPassM;
        const Stage& next = kNextTile ? stage : smem_.stages[state.index];
        const auto load_scales = [&](int sixteen) { return batch_.block_scales_of(stage, kFirstToken / 16 + sixteen); };
        Quad early[kEarlyScales] = {};

        Batch::issue_chunk(First{}, temp, operands[0], tokens + 128 * kFirstToken / 16);
        if constexpr (kHalf == 0) group_scales = Batch::dequant_chunk(stored, operands[1]);
        if constexpr (kHalves == 1) stored = batch_.load_chunk(next, kNextTile, /*chunk=*/0);
        Batch::issue_chunk(Second{}, temp, operands[1], tokens + 128 * kFirstToken / 16);
        wgmma_wait<1>();
        if (current < opaque_bound<Tile::kStages>(left + kPass)) {
#pragma unroll
          for (int i = 0; i < kEarlyScales; ++i) early[i] = load_scales(i);
          if constexpr (kHalf == kHalves - 1) {
            Batch::dequant_chunk(stored, operands[0]);
            stored = batch_.load_chunk(next, kNextTile, /*chunk=*/1);
          }
          if constexpr (kPass == 0) wait_for_stage(state);
          if constexpr (kPass == 0 && kHalves == 2) stored = batch_.load_chunk(next, kNextTile, /*chunk=*/0);
        }
        if constexpr (kPass == 1) tokens = smem_descriptor(next.activations);
        wgmma_wait<0>();
        batch_.promote(accum[kTile] + kFirstToken / 2, temp, group_scales,
                       [&](int sixteen) { return sixteen < kEarlyScales ? early[sixteen] : load_scales(sixteen); });
      });
      smem_.stage_pipeline.consumer_release(current);
    }
  }

  Smem& smem_;
  const Batch& batch_;
};

}  // namespace mq
