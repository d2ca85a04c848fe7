// The wgmma main loop, which the consumer warpgroups run. Weights are the A operand, decoded in registers.
//
// A stage is multiplied in the batches of mainloop/batches.cuh. While the tensor cores work on one, the warps decode
// the next, if they have the registers for both; if not, the other warpgroups fill the gap.
#pragma once
#include "mainloop/batches.cuh"

namespace mq {

template <class Format, class Tile>
class WgmmaLoop {
  using Shared = Ring<Format, Tile>;
  using Stage = typename Shared::Stage;
  using Cursor = typename Queue<Tile::kStages>::Cursor;
  static constexpr int kRowTiles = Tile::kWarpRowTiles, kDepthGroups = Tile::kDepthGroups;
  using Work = Batches<Format, Tile>;
  using Batch = typename Work::Batch;
  using Fragments = typename Work::Fragments;
  static constexpr int kBatches = Work::kBatches;
  static constexpr bool kPromotes = Work::kPromotes;
  using First = Constant<0>;
  using Second = Constant<1>;

  template <int kWidth>
  static constexpr bool kDecodesAhead =
      Tile::kWarpgroups == 2 && kBatches % 2 == 0 &&
      (kRowTiles + kPromotes) * kWidth / 2 + (2 * sizeof(Batch) + sizeof(Fragments)) / 4 + 32 <=
          Tile::kConsumerRegisters;

  // Of the formats that promote, FP4 whose scales go into its decoding holds the fewest registers. Some tiles then have
  // room for the next batch's codes while the warp waits, or for unpromoted sums of both row tiles.
  static constexpr bool kIsLean = Format::kIsFp8 && Format::Codes::kBits == 4 && !Format::kScalesSums;
  static constexpr bool kLoadsEarly = !kPromotes || (kIsLean && Tile::kWidths == 1);
  static constexpr bool kPromotesLate = kIsLean && Tile::kWarpgroups == 2 && kRowTiles == 2 && Tile::kTokens <= 64;

 public:
  MQ_DEVICE explicit WgmmaLoop(Shared& ring) : ring_(ring) {}

  // Multiplies this depth group's share of the next `stages` stages, in the narrowest loop that holds these tokens.
  // Then calls finish(sums, part), where `part` is the first of the stages that it took.
  template <int kWidth = Tile::kTokens / Tile::kWidths, class Finish>
  MQ_DEVICE void run(int tokens, u32 stages, Finish finish) {
    if constexpr (kWidth < Tile::kTokens) {
      if (tokens > kWidth) return run<kWidth + Tile::kTokens / Tile::kWidths>(tokens, stages, finish);
    }
    const u32 group = from_lane((thread_index() - Tile::kProducers) / (128 * Tile::kRowGroups), 0);
    const u32 part = first_stage_.template distance_to<kDepthGroups>(group);
    Cursor first = first_stage_;
    first.advance(part);
    first_stage_.skip(stages);
    const int own_stages = (stages - part + kDepthGroups - 1) / kDepthGroups;
    float sums[kRowTiles][kWidth / 2] = {};
    if (kDepthGroups == 1 || part < stages) {
      if constexpr (kPromotesLate) {
        multiply_promoting_late<kWidth>(sums, first, own_stages);
      } else if constexpr (kPromotes || !Format::kIsInt8) {
        multiply<kWidth>(sums, first, own_stages);
      } else {
        int integers[kRowTiles][kWidth / 2] = {};
        multiply<kWidth>(integers, first, own_stages);
#pragma unroll
        for (int i = 0; i < kRowTiles * kWidth / 2; ++i) {
          sums[i % kRowTiles][i / kRowTiles] = integers[i % kRowTiles][i / kRowTiles];
        }
      }
    }
    finish(sums, part);
  }

 private:
  // The steps of a batch, in which `load` and `decode` are for the next one:
  //
  //   ahead              load, issue, wait for the batch before, decode
  //   ahead, promoting   load, issue, decode, wait, promote
  //   promoting          issue, wait, load, promote, decode; or with kLoadsEarly, load before the wait
  //   neither            issue, load, wait, decode
  template <int kWidth, class Sum>
  MQ_DEVICE void multiply(Sum (&sums)[kRowTiles][kWidth / 2], Cursor at, int stages) {
    constexpr bool kAhead = kDecodesAhead<kWidth>;
    Fragments fragments;
    Batch batches[1 + kAhead];
    typename Work::Product unscaled[kWidth / 2] = {};
    // Only then is a stage still being read when the next one begins.
    constexpr bool kLags = kAhead && !kPromotes;
    u32 previous = 0;
    work_.load(First{}, ring_.wait_for(at), fragments);
    work_.decode(First{}, fragments, batches[0]);
#pragma unroll 1
    for (int left = stages; left > 0; --left) {
      const u32 current = at.index;
      const Stage& stage = ring_.stages[current];
      at.advance(kDepthGroups);
      unrolled<kBatches>([&](auto index) {
        constexpr int kBatch = decltype(index)::kValue, kNext = (kBatch + 1) % kBatches;
        constexpr Constant<kNext> next_index = {};
        constexpr int kRowTile = kBatch / (kBatches / kRowTiles);
        const auto row_scales = work_.row_scales_of(index, fragments);
        const auto token_scales = [&](int sixteen) { return work_.token_scales_of(stage, sixteen); };
        const auto await_next = [&]() -> auto& { return kNext > 0 || left == 1 ? stage : ring_.wait_for(at); };

        if constexpr (kAhead) work_.load(next_index, await_next(), fragments);
        if constexpr (kPromotes) {
          work_.issue(index, unscaled, batches[kBatch % (1 + kAhead)], stage);
        } else {
          work_.issue(index, sums[kRowTile], batches[kBatch % (1 + kAhead)], stage);
        }
        const Stage& next = kAhead ? stage : await_next();
        if constexpr (!kAhead && kLoadsEarly) work_.load(next_index, next, fragments);
        wait_wgmma_groups<kAhead>();
        if (kLags && kBatch == 0 && left < stages) ring_.stage_queue.release(previous);
        // Always true, but the assembler cannot tell. So it does not move the decoding across a wait.
        if (current < Tile::kStages + left) {
          if constexpr (!kAhead && kPromotes) {
            if constexpr (!kLoadsEarly) work_.load(next_index, next, fragments);
            work_.promote(sums[kRowTile], unscaled, row_scales, token_scales);
          }
          work_.decode(next_index, fragments, batches[kNext % (1 + kAhead)]);
        }
        if constexpr (kPromotes && kAhead) {
          wait_wgmma_groups<0>();
          work_.promote(sums[kRowTile], unscaled, row_scales, token_scales);
        }
      });
      if constexpr (!kLags) ring_.stage_queue.release(current);
      previous = current;
    }
    if constexpr (kLags) {
      wait_wgmma_groups<0>();
      ring_.stage_queue.release(previous);
    }
#pragma unroll
    for (int i = 0; i < kRowTiles * kWidth / 2; ++i) pin(sums[i % kRowTiles][i / kRowTiles]);
  }

  // A batch is a row tile's whole stage. Each is decoded while the other is multiplied, and the first is promoted then.
  // As above, a wait and a test that is always true keep each piece of work behind its issue. The two tests differ, so
  // that the assembler cannot join them.
  template <int kWidth>
  MQ_DEVICE void multiply_promoting_late(float (&sums)[2][kWidth / 2], Cursor at, int stages) {
    Fragments fragments[2];
    Batch batches[2];
    float unscaled[2][kWidth / 2] = {};
    Quad scales[kWidth / 16];
    const auto token_scales = [&](int sixteen) { return scales[sixteen]; };
    work_.load(First{}, ring_.wait_for(at), fragments[0]);
    work_.load(Second{}, ring_.stages[at.index], fragments[1]);
    work_.decode(First{}, fragments[0], batches[0]);
#pragma unroll 1
    for (int left = stages; left > 0; --left) {
      const u32 current = at.index;
      const Stage& stage = ring_.stages[current];
      if (left > 1) at.advance(kDepthGroups);  // after the last stage, it loads the same one again
      work_.issue(First{}, unscaled[0], batches[0], stage);
      wait_wgmma_groups<1>();
      if (current < Tile::kStages + left) {
        ring_.stage_queue.wait_until_filled(at);
        work_.load(First{}, ring_.stages[at.index], fragments[0]);
#pragma unroll
        for (int i = 0; i < kWidth / 16; ++i) scales[i] = work_.token_scales_of(stage, i);
        work_.decode(Second{}, fragments[1], batches[1]);
        work_.load(Second{}, ring_.stages[at.index], fragments[1]);
      }
      work_.issue(Second{}, unscaled[1], batches[1], stage);
      wait_wgmma_groups<1>();
      if (current <= Tile::kStages + left) {
        work_.decode(First{}, fragments[0], batches[0]);
        work_.promote(sums[0], unscaled[0], {}, token_scales);
      }
      fence_for_async_units();  // for the next stage, as in Ring::wait_for, but where the warp has time to spare
      wait_wgmma_groups<0>();
      ring_.stage_queue.release(current);
      work_.promote(sums[1], unscaled[1], {}, token_scales);
    }
  }

  Shared& ring_;
  Cursor first_stage_;  // of the next job
  const Work work_ = {};
};

}  // namespace mq
