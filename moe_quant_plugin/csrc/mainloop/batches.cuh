// What a consumer warpgroup of mainloop/wgmma.cuh does to a batch: load, decode, issue and promote.
//
// A batch is a few steps of one row tile. Where scales belong to the sums, it has one scale, starts from zero and is
// then promoted: scaled, and added to the FP32 totals.
#pragma once
#include "mainloop/ring.cuh"
#include "ptx/wgmma.cuh"

namespace mq {

template <class Format, class Tile>
class Batches {
  using Shared = Ring<Format, Tile>;
  using Stage = typename Shared::Stage;
  static constexpr int kRowTiles = Tile::kWarpRowTiles;

 public:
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

  template <int kBatch>
  MQ_DEVICE void load(Constant<kBatch>, const Stage& stage, Fragments& fragments) const {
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
  static MQ_DEVICE void decode(Constant<kBatch>, const Fragments& fragments, Batch& batch) {
#pragma unroll
    for (int s = 0; s < kBatchSteps; ++s) {
      fragments[s / kChunkSteps].decode((kBatch * kBatchSteps + s) % kChunkSteps, batch[s]);
#pragma unroll
      for (int i = 0; i < 4; ++i) pin(batch[s][i]);
    }
  }

  template <int kBatch, int kSums>
  static MQ_DEVICE void issue(Constant<kBatch>, Product (&sums)[kSums], const Batch& batch, const Stage& stage) {
    constexpr int kWidth = 2 * kSums, kFirstStep = kBatch * kBatchSteps % kSteps;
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

  template <int kBatch>
  static MQ_DEVICE Vector<float, 2> row_scales_of(Constant<kBatch>, const Fragments& fragments) {
    Vector<float, 2> scales = {};
    if constexpr (Format::kScalesSums) {
      scales = fragments[0].scales[kBatch * kBatchSteps % kChunkSteps / Format::kGroupSteps];
    }
    return scales;
  }

  // The scales of the four tokens that this thread has in a group of sixteen.
  MQ_DEVICE Quad token_scales_of(const Stage& stage, int sixteen) const {
    // The lane % 4, if possible from a register that is in use anyway.
    const u32 quad = (Format::kIsDirect ? thread_index() : weights_.codes / 16) % 4;
    return Format::kScalesTokens ? reinterpret_cast<const Quad*>(stage.token_scales)[4 * sixteen + quad] : Quad{};
  }

  template <int kSums, class TokenScales>
  static MQ_DEVICE void promote(float (&sums)[kSums], Product (&unscaled)[kSums], const Vector<float, 2>& row_scales,
                                TokenScales scales_of) {
#pragma unroll
    for (int first = 0; first < kSums; first += 8) {
      const Quad token_scales = scales_of(first / 8);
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

 private:
  static MQ_DEVICE u32 first_tile() { return Tile::first_tile(thread_index()); }

  // Counted from a stage's codes, which its records follow.
  const typename Format::Places weights_ = {
      first_tile() / 4 * Shared::kCodeBytes + first_tile() % 4 * Format::kTileBytes,
      Tile::kPanels * Shared::kCodeBytes + first_tile() / 4 * Shared::kRecordBytes +
          first_tile() % 4 * Format::kRecordBytes};
};

}  // namespace mq
