// The four things that the RS main loop does to a batch: load, dequantize, issue and promote.
//
// A batch is a few MMA steps of one tile along N, which are issued as one wgmma group. If the format promotes, a batch
// has one scale and accumulates into temporaries that start from zero. Promotion scales those, and adds them in FP32.
#pragma once
#include "mainloop/sm90/shared_storage.cuh"
#include "ptx/wgmma.cuh"

namespace mq {

template <class Format, class Tile>
class RsBatch {
  using Smem = SharedStorage<Format, Tile>;
  using Stage = typename Smem::Stage;
  static constexpr int kTilesN = Tile::kWarpTilesN;

 public:
  // FP8 always promotes, since wgmma keeps only about 14 bits of an FP8 accumulation.
  static constexpr bool kPromotes = Format::kScalesAccum || Format::kIsFp8;
  static constexpr int kStageSteps = 128 / Format::kMmaK, kChunkSteps = kStageSteps / 2;
  // With four warpgroups, none dequantizes ahead. They wait less often with a whole stage as one batch, if there are
  // registers for the accumulators, the operands, two fragments and 24 more for addresses.
  static constexpr bool kTakesWholeStages =
      Tile::kWarpgroups == 4 &&
      kTilesN * Tile::kBlockM / 2 + 4 * kStageSteps + sizeof(typename Format::Fragment) / 2 + 24 <=
          Tile::kConsumerRegisters;
  static constexpr int kBatchSteps = Format::kScalesAccum ? Format::kGroup / Format::kMmaK
                                     : kTakesWholeStages  ? kStageSteps
                                                          : 4;
  static constexpr int kBatches = kTilesN * kStageSteps / kBatchSteps;  // of a stage
  static_assert(kStageSteps % kBatchSteps == 0, "a batch lies within one stage and one tile");

  using Accum = typename AccumOf<typename Format::Operands>::Type;
  using Operands = u32[kBatchSteps][4];
  using Fragments = typename Format::Fragment[kMax<kBatchSteps / kChunkSteps, 1>];

  // Reads the batch's codes and scales from shared memory, unless an earlier batch of the same chunk already has.
  template <int kBatch>
  MQ_DEVICE void load(Constant<kBatch>, const Stage& stage, Fragments& fragments) const {
    constexpr int kTile = kBatch * kBatchSteps / kStageSteps, kFirstStep = kBatch * kBatchSteps % kStageSteps;
    if constexpr (kFirstStep % kChunkSteps == 0) {
#pragma unroll
      for (int i = 0; i * kChunkSteps < kBatchSteps; ++i) {
        const int chunk = kFirstStep / kChunkSteps + i, record = chunk / Format::kChunksPerRecord;
        fragments[i].prepare(weights_.read(stage.codes, 4 * chunk + kTile, 4 * record + kTile));
      }
    }
  }

  template <int kBatch>
  static MQ_DEVICE void dequant(Constant<kBatch>, const Fragments& fragments, Operands& operands) {
#pragma unroll
    for (int s = 0; s < kBatchSteps; ++s) {
      fragments[s / kChunkSteps].dequant((kBatch * kBatchSteps + s) % kChunkSteps, operands[s]);
#pragma unroll
      for (int i = 0; i < 4; ++i) fence_operand(operands[s][i]);  // all must be written before the wgmma fence
    }
  }

  template <int kBatch, int kAccums>
  static MQ_DEVICE void issue(Constant<kBatch>, Accum (&accum)[kAccums], const Operands& operands, const Stage& stage) {
    constexpr int kM = 2 * kAccums, kFirstStep = kBatch * kBatchSteps % kStageSteps;
    const u32 tokens = smem_descriptor(stage.activations);
    wgmma_fence();
    static_for<kBatchSteps>([&](auto index) {
      constexpr int kStep = kFirstStep + decltype(index)::kValue;
      constexpr int kBytes = kStep / 4 * Tile::kBlockM * 128 + kStep % 4 * 32;  // a slab has four steps
      constexpr bool kAccumulates = !kPromotes || kStep > kFirstStep;
      wgmma_rs<typename Format::Operands, kM, kAccumulates>(accum, operands[decltype(index)::kValue],
                                                            tokens + kBytes / 16);
    });
    wgmma_commit();
  }

  // The batch's group scales for this thread's two rows, if they multiply the accumulators.
  template <int kBatch>
  static MQ_DEVICE Vector<float, 2> group_scales_of(Constant<kBatch>, const Fragments& fragments) {
    Vector<float, 2> scales = {};
    if constexpr (Format::kScalesAccum) {
      scales = fragments[0].scales[kBatch * kBatchSteps % kChunkSteps / Format::kGroupSteps];
    }
    return scales;
  }

  // The activations' block scales for this thread's four tokens, among tokens 16 * `sixteen` and the next fifteen.
  MQ_DEVICE Quad block_scales_of(const Stage& stage, int sixteen) const {
    // lane % 4. Where the codes' offset holds the lane, taking it from there saves a register.
    const u32 t = (Format::kIsDirect ? thread_index() : weights_.codes / 16) % 4;
    return Format::kHasBlockScales ? reinterpret_cast<const Quad*>(stage.block_scales)[4 * sixteen + t] : Quad{};
  }

  template <int kAccums, class BlockScalesOf>
  static MQ_DEVICE void promote(float (&accum)[kAccums], Accum (&temp)[kAccums], const Vector<float, 2>& group_scales,
                                BlockScalesOf block_scales_of) {
#pragma unroll
    for (int first = 0; first < kAccums; first += 8) {
      const Quad block_scales = block_scales_of(first / 8);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        fence_operand(temp[first + i]);  // not before the wgmma wait
        const float of_row = group_scales.at[i / 2 % 2], of_token = block_scales.at[i / 4 * 2 + i % 2];
        const float value = Format::kScalesAccum ? temp[first + i] * of_row : temp[first + i];
        accum[first + i] += Format::kHasBlockScales ? value * of_token : value;
        fence_operand(accum[first + i]);  // and not after the next wgmma, which overwrites `temp`
      }
    }
  }

 private:
  static MQ_DEVICE u32 first_tile() { return Tile::first_tile(thread_index()); }

  // Counted from a stage's `codes`, which its `records` follow directly.
  const typename Format::SmemOffsets weights_ = {
      first_tile() / 4 * Smem::kCodeBytes + first_tile() % 4 * Format::kTileBytes,
      Tile::kPanels * Smem::kCodeBytes + first_tile() / 4 * Smem::kRecordBytes +
          first_tile() % 4 * Format::kRecordBytes};
};

}  // namespace mq
