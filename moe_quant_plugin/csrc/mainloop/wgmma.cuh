// The wgmma main loop, which the consumer warpgroups run. Weights are the A operand, decoded in registers.
//
// A stage is multiplied in batches of a few steps of one row tile. While the tensor cores work on a batch, the warps
// decode the next, if they have the registers for both; if not, the other warpgroups fill the gap. Where scales belong
// to the sums, a batch has one scale, starts from zero and is then promoted: scaled, and added to the FP32 totals.
#pragma once
#include "mainloop/ring.cuh"
#include "ptx/wgmma.cuh"

namespace mq {

template <class Format, class Tile>
class WgmmaLoop {
  using Shared = Ring<Format, Tile>;
  using Stage = typename Shared::Stage;
  using Cursor = typename Queue<Tile::kStages>::Cursor;
  static constexpr int kRowTiles = Tile::kWarpRowTiles, kDepthGroups = Tile::kDepthGroups;
  static constexpr bool kPromotes = Format::kScalesSums || Format::kIsFp8;
  static constexpr int kSteps = 128 / Format::kStepColumns, kChunkSteps = kSteps / 2;  // of a stage, and of a chunk
  // Four warpgroups do not decode ahead. They wait less often with a whole stage as their batch, if that fits.
  static constexpr bool kTakesWholeStages =
      Tile::kWarpgroups == 4 &&
      kRowTiles * Tile::kTokens / 2 + 4 * kSteps + sizeof(typename Format::Fragment) / 2 + 24 <=
          Tile::kConsumerRegisters;
  static constexpr int kBatchSteps =
      Format::kScalesSums ? Format::kGroup / Format::kStepColumns : kTakesWholeStages ? kSteps : 4;
  static constexpr int kBatches = kRowTiles * kSteps / kBatchSteps;
  using Product = typename SumOf<typename Format::Operands>::Type;
  using Batch = u32[kBatchSteps][4];
  using Fragments = typename Format::Fragment[kMax<kBatchSteps / kChunkSteps, 1>];

  template <int kWidth>
  static constexpr bool kDecodesAhead =
      Tile::kWarpgroups == 2 && kBatches % 2 == 0 &&
      (kRowTiles + kPromotes) * kWidth / 2 + (2 * sizeof(Batch) + sizeof(Fragments)) / 4 + 32 <=
          Tile::kConsumerRegisters;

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
      if constexpr (kPromotes || !Format::kIsInt8) {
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
  static MQ_DEVICE u32 first_tile() { return Tile::first_tile(thread_index()); }

  // The steps of a batch, in which `load` and `decode` are for the next one:
  //
  //   ahead              load, issue, wait for the batch before, decode
  //   ahead, promoting   load, issue, decode, wait, promote
  //   promoting          issue, wait, load, promote, decode
  //   neither            issue, load, wait, decode
  template <int kWidth, class Sum>
  MQ_DEVICE void multiply(Sum (&sums)[kRowTiles][kWidth / 2], Cursor at, int stages) {
    constexpr bool kAhead = kDecodesAhead<kWidth>;
    Fragments fragments;
    Batch batches[1 + kAhead];
    Product unscaled[kWidth / 2] = {};
    // Only then is a stage still being read when the next one begins.
    constexpr bool kLags = kAhead && !kPromotes;
    u32 previous = 0;
    load<0>(ring_.wait_for(at), fragments);
    decode<0>(fragments, batches[0]);
#pragma unroll 1
    for (int left = stages; left > 0; --left) {
      const u32 current = at.index;
      const Stage& stage = ring_.stages[current];
      at.advance(kDepthGroups);
      unrolled<kBatches>([&](auto index) {
        constexpr int kBatch = decltype(index)::kValue, kNext = (kBatch + 1) % kBatches;
        constexpr int kRowTile = kBatch * kBatchSteps / kSteps, kFirstStep = kBatch * kBatchSteps % kSteps;
        Vector<float, 2> row_scales = {};
        if constexpr (Format::kScalesSums) {
          row_scales = fragments[0].scales[kFirstStep % kChunkSteps / Format::kGroupSteps];
        }
        const auto await_next = [&]() -> auto& { return kNext > 0 || left == 1 ? stage : ring_.wait_for(at); };

        if constexpr (kAhead) load<kNext>(await_next(), fragments);
        if constexpr (kPromotes) {
          issue<kWidth, kFirstStep>(unscaled, batches[kBatch % (1 + kAhead)], stage);
        } else {
          issue<kWidth, kFirstStep>(sums[kRowTile], batches[kBatch % (1 + kAhead)], stage);
        }
        const Stage& next = kAhead ? stage : await_next();
        if constexpr (!kAhead && !kPromotes) load<kNext>(next, fragments);
        wait_wgmma_groups<kAhead>();
        if (kLags && kBatch == 0 && left < stages) ring_.stage_queue.release(previous);
        // Always true, but the assembler cannot tell. So it does not move the decoding across a wait.
        if (current < Tile::kStages + left) {
          if constexpr (!kAhead && kPromotes) {
            load<kNext>(next, fragments);
            promote<kWidth>(sums[kRowTile], unscaled, row_scales, stage);
          }
          decode<kNext>(fragments, batches[kNext % (1 + kAhead)]);
        }
        if constexpr (kPromotes && kAhead) {
          wait_wgmma_groups<0>();
          promote<kWidth>(sums[kRowTile], unscaled, row_scales, stage);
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

  template <int kBatch>
  MQ_DEVICE void load(const Stage& stage, Fragments& fragments) const {
    constexpr int kTile = kBatch * kBatchSteps / kSteps, kFirstStep = kBatch * kBatchSteps % kSteps;
    if constexpr (kFirstStep % kChunkSteps == 0) {
#pragma unroll
      for (int i = 0; i * kChunkSteps < kBatchSteps; ++i) {
        const int chunk = kFirstStep / kChunkSteps + i, record = chunk / Format::kChunksPerRecord;
        fragments[i].prepare(weights_.read(stage.codes, 4 * chunk + kTile, 4 * record + kTile));
      }
    }
  }

  template <int kBatch>
  static MQ_DEVICE void decode(const Fragments& fragments, Batch& batch) {
#pragma unroll
    for (int s = 0; s < kBatchSteps; ++s) {
      fragments[s / kChunkSteps].decode((kBatch * kBatchSteps + s) % kChunkSteps, batch[s]);
#pragma unroll
      for (int i = 0; i < 4; ++i) pin(batch[s][i]);
    }
  }

  template <int kWidth, int kFirstStep, int kSums>
  static MQ_DEVICE void issue(Product (&sums)[kSums], const Batch& batch, const Stage& stage) {
    const u32 tokens = describe_tokens(stage.activations);
    open_wgmma_group();
    unrolled<kBatchSteps>([&](auto index) {
      constexpr int kStep = kFirstStep + decltype(index)::kValue;
      constexpr int kBytes = kStep / 4 * Tile::kTokens * 128 + kStep % 4 * 32;
      constexpr bool kAdds = !kPromotes || kStep > kFirstStep;
      wgmma<typename Format::Operands, kWidth, kAdds>(sums, batch[decltype(index)::kValue], tokens + kBytes / 16);
    });
    commit_wgmma_group();
  }

  template <int kWidth>
  MQ_DEVICE void promote(float (&sums)[kWidth / 2], Product (&unscaled)[kWidth / 2], const Vector<float, 2>& row_scales,
                         const Stage& stage) const {
    // The lane % 4, if possible from a register that is in use anyway.
    const u32 quad = (Format::kIsDirect ? thread_index() : weights_.codes / 16) % 4;
#pragma unroll
    for (int first = 0; first < kWidth / 2; first += 8) {
      Quad token_scales = {};
      if constexpr (Format::kScalesTokens) {
        token_scales = reinterpret_cast<const Quad*>(stage.token_scales)[first / 2 + quad];
      }
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        pin(unscaled[first + i]);
        const float of_row = row_scales.at[i / 2 % 2], of_token = token_scales.at[i / 4 * 2 + i % 2];
        const float value = Format::kScalesSums ? unscaled[first + i] * of_row : unscaled[first + i];
        sums[first + i] += Format::kScalesTokens ? value * of_token : value;
        pin(sums[first + i]);
      }
    }
  }

  Shared& ring_;
  Cursor first_stage_;  // of the next job
  // Counted from a stage's codes, which its records follow.
  const typename Format::Places weights_ = {
      first_tile() / 4 * Shared::kCodeBytes + first_tile() % 4 * Format::kTileBytes,
      Tile::kPanels * Shared::kCodeBytes + first_tile() / 4 * Shared::kRecordBytes +
          first_tile() % 4 * Format::kRecordBytes};
};

}  // namespace mq
