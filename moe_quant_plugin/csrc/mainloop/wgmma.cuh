// The wgmma main loop, which the consumer warpgroups run. Weights are the A operand, decoded in registers.
//
// A stage is multiplied in batches of a few steps of one row tile. While the tensor cores work on a batch, the warps
// decode the next into a second set of registers. Where scales belong to the sums, a run of steps with one scale
// starts from zero and is then promoted: scaled, and added to the FP32 totals.
#pragma once
#include "mainloop/ring.cuh"
#include "ptx/wgmma.cuh"

namespace mq {

template <class Format, class Tile>
class WgmmaLoop {
  using Shared = Ring<Format, Tile>;
  using Stage = typename Shared::Stage;
  using Fragment = typename Format::Fragment;
  static constexpr int kRowTiles = Tile::kWarpRowTiles;
  static constexpr bool kPromotes = Format::kScalesSums || Format::kScalesTokens;
  static constexpr int kSteps = 128 / Format::kStepColumns, kChunkSteps = kSteps / 2;  // of a stage, and of a chunk
  static constexpr int kRunSteps = Format::kScalesSums ? Format::kGroup / Format::kStepColumns : kSteps;
  static constexpr int kBatchSteps = kMin<kRunSteps, kPromotes ? 2 : 4>;
  static constexpr int kBatches = kRowTiles * kSteps / kBatchSteps;
  using Batch = u32[kBatchSteps][4];

 public:
  using Sums = float[kRowTiles][Tile::kTokens / 2];

  MQ_DEVICE explicit WgmmaLoop(Shared& ring) : ring_(ring) {}

  static MQ_DEVICE u32 first_tile() { return (thread_index() - Tile::kProducers) / 32 * kRowTiles; }

  // Sums the products of the next `stages` stages, in the narrowest loop that holds these tokens.
  template <int kWidth = Tile::kTokens / Tile::kWidths>
  MQ_DEVICE void run(Sums& results, int tokens, int stages) {
    if constexpr (kWidth < Tile::kTokens) {
      if (tokens > kWidth) return run<kWidth + Tile::kTokens / Tile::kWidths>(results, tokens, stages);
    }
    Fragment fragment;
    Batch batches[2];
    float sums[kRowTiles][kWidth / 2] = {}, unscaled[kWidth / 2] = {};
    u32 previous = 0;
    decode<0>(next_stage(), fragment, batches[0]);
#pragma unroll 1
    for (int left = stages; left > 0; --left) {
      const u32 current = stage_.index;
      const Stage& stage = ring_.stages[current];
      stage_.advance();
      unrolled<kBatches>([&](auto index) {
        constexpr int kBatch = decltype(index)::kValue, kRowTile = kBatch * kBatchSteps / kSteps;
        constexpr int kFirstStep = kBatch * kBatchSteps % kSteps;
        constexpr bool kEndsRun = kPromotes && (kFirstStep + kBatchSteps) % kRunSteps == 0;
        if constexpr (kPromotes) {
          issue<kWidth, kFirstStep>(unscaled, batches[kBatch % 2], stage);
        } else {
          issue<kWidth, kFirstStep>(sums[kRowTile], batches[kBatch % 2], stage);
        }
        wait_wgmma_groups<1>();
        if (kBatch == 0 && left < stages) ring_.stage_queue.release(previous);

        Vector<float, 2> row_scales = {};
        if constexpr (Format::kScalesSums) row_scales = fragment.scales[kFirstStep % kChunkSteps / Format::kGroupSteps];
        if constexpr (kBatch + 1 < kBatches) {
          // A branch that the assembler cannot see through keeps it from moving the decoding below the next wait.
          if (!kEndsRun || current < Tile::kStages + left) decode<kBatch + 1>(stage, fragment, batches[(kBatch + 1) % 2]);
        } else if (left > 1) {
          decode<0>(next_stage(), fragment, batches[0]);
        }
        if constexpr (kEndsRun) {
          wait_wgmma_groups<0>();
          promote<kWidth>(sums[kRowTile], unscaled, row_scales, stage);
        }
      });
      previous = current;
    }
    wait_wgmma_groups<0>();
    ring_.stage_queue.release(previous);
#pragma unroll
    for (int i = 0; i < kRowTiles * kWidth / 2; ++i) {
      pin(sums[i % kRowTiles][i / kRowTiles]);
      results[i % kRowTiles][i / kRowTiles] = sums[i % kRowTiles][i / kRowTiles];
    }
  }

 private:
  MQ_DEVICE const Stage& next_stage() {
    ring_.stage_queue.wait_until_filled(stage_);
    fence_for_async_units();  // the activations did not come by a bulk copy
    return ring_.stages[stage_.index];
  }

  template <int kBatch>
  static MQ_DEVICE void decode(const Stage& stage, Fragment& fragment, Batch& batch) {
    constexpr int kFirstStep = kBatch * kBatchSteps % kSteps, kChunk = kFirstStep / kChunkSteps;
    if constexpr (kFirstStep % kChunkSteps == 0) {
      const u32 panel = first_tile() / 4, tile = first_tile() % 4 + kBatch * kBatchSteps / kSteps;
      const u32 record = panel * Shared::kRecords + kChunk / Format::kChunksPerRecord;
      fragment.load(stage.codes + ((2 * panel + kChunk) * 4 + tile) * Format::kTileBytes,
                    stage.records + (4 * record + tile) * Format::kRecordBytes, thread_index() % 32);
    }
#pragma unroll
    for (int s = 0; s < kBatchSteps; ++s) {
      fragment.decode(kFirstStep % kChunkSteps + s, batch[s]);
#pragma unroll
      for (int i = 0; i < 4; ++i) pin(batch[s][i]);
    }
  }

  template <int kWidth, int kFirstStep, int kSums>
  static MQ_DEVICE void issue(float (&sums)[kSums], const Batch& batch, const Stage& stage) {
    const u32 tokens = describe_tokens(stage.activations);
    open_wgmma_group();
    unrolled<kBatchSteps>([&](auto index) {
      constexpr int kStep = kFirstStep + decltype(index)::kValue, kBytes = kStep / 4 * Tile::kTokens * 128 + kStep % 4 * 32;
      constexpr bool kAdds = !kPromotes || kStep % kRunSteps > 0;
      wgmma<typename Format::Operands, kWidth, kAdds>(sums, batch[decltype(index)::kValue], tokens + kBytes / 16);
    });
    commit_wgmma_group();
  }

  template <int kWidth>
  static MQ_DEVICE void promote(float (&sums)[kWidth / 2], float (&unscaled)[kWidth / 2],
                                const Vector<float, 2>& row_scales, const Stage& stage) {
#pragma unroll
    for (int first = 0; first < kWidth / 2; first += 8) {
      Quad token_scales = {};
      if constexpr (Format::kScalesTokens) {
        token_scales = reinterpret_cast<const Quad*>(stage.token_scales)[first / 2 + thread_index() % 4];
      }
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        pin(unscaled[first + i]);
        const float of_row = row_scales.at[i / 2 % 2], of_token = token_scales.at[i / 4 * 2 + i % 2];
        const float value = Format::kScalesSums && Format::kScalesTokens ? unscaled[first + i] * of_row : unscaled[first + i];
        sums[first + i] += value * (Format::kScalesTokens ? of_token : of_row);
        pin(sums[first + i]);
      }
    }
  }

  Shared& ring_;
  typename Queue<Tile::kStages>::Cursor stage_;
};

}  // namespace mq
