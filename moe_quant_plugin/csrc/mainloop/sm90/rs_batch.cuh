// The four things that the RS main loop does to a batch: load, dequantize, issue and promote.
//
// A batch is a few MMA steps of one tile along N, which are issued as one wgmma group. If the format promotes, a batch
// has one scale and accumulates into temporaries that start from zero. Promotion scales those, and adds them in FP32.
#pragma once
#include "mainloop/sm90/shared_storage.cuh"
#include "ptx/wgmma.cuh"

namespace mq {

// HAZARD: a bound that every stage index is below, since left > 0, but that ptxas cannot prove to be one. The RS
// loops branch on `index < opaque_bound(left)`, which is thus always true.
//
// ptxas moves register-only work across a wgmma wait as it likes. A branch ends the basic block, and so keeps the work
// behind it, where it overlaps the wgmma in flight. The branches of one loop differ, or ptxas would merge them.
// A compiler that sees through this would cost speed and change no result. So tests/kernels/test_compiled_kernels.py
// checks that each of the branches still changes the machine code.
template <int kStages>
MQ_DEVICE int opaque_bound(int left) {
  return kStages + left;
}

template <class Format, class Tile>
class RsBatch {
  using Smem = SharedStorage<Format, Tile>;
  using Stage = typename Smem::Stage;
  static constexpr int kTilesN = Tile::kWarpTilesN;

 public:
  // FP8 always promotes, since wgmma keeps only about 14 bits of an FP8 accumulation.
  static constexpr bool kPromotes = Format::kScalesAccum || Format::kIsFp8;
  // MXFP4 folds its E8M0 scales into the dequantization table, so it needs no registers for scales.
  static constexpr bool kFoldsScales = Format::kIsFp8 && Format::Codes::kBits == 4 && !Format::kScalesAccum;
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

  // With kContinues, the temporaries still hold earlier batches that have not been promoted.
  template <bool kContinues = false, int kBatch, int kAccums>
  static MQ_DEVICE void issue(Constant<kBatch>, Accum (&accum)[kAccums], const Operands& operands, const Stage& stage) {
    constexpr int kM = 2 * kAccums, kFirstStep = kBatch * kBatchSteps % kStageSteps;
    const u32 tokens = smem_descriptor(stage.activations);
    wgmma_fence();
    static_for<kBatchSteps>([&](auto index) {
      constexpr int kStep = kFirstStep + decltype(index)::kValue;
      constexpr int kBytes = kStep / 4 * Tile::kBlockM * 128 + kStep % 4 * 32;  // a slab has four steps
      constexpr bool kAccumulates = !kPromotes || kContinues || kStep > kFirstStep;
      wgmma_rs<typename Format::Operands, kM, kAccumulates>(accum, operands[decltype(index)::kValue],
                                                            tokens + kBytes / 16);
    });
    wgmma_commit();
  }

  // The same three for one chunk of a batch that is a tile's whole stage.
  using ChunkOperands = u32[kChunkSteps][4];

  MQ_DEVICE typename Format::Stored load_chunk(const Stage& stage, int tile, int chunk) const {
    return weights_.read(stage.codes, 4 * chunk + tile, chunk / Format::kChunksPerRecord * 4 + tile);
  }

  // Returns the chunk's group scales, as `group_scales_of` does.
  static MQ_DEVICE Vector<float, 2> dequant_chunk(const typename Format::Stored& stored, ChunkOperands& operands) {
    Fragments fragments;
    fragments[0].prepare(stored);
#pragma unroll
    for (int s = 0; s < kChunkSteps; ++s) {
      fragments[0].dequant(s, operands[s]);
#pragma unroll
      for (int i = 0; i < 4; ++i) fence_operand(operands[s][i]);
    }
    return group_scales_of(Constant<0>{}, fragments);
  }

  // `tokens` is the descriptor of the stage's activations.
  template <int kChunk, int kAccums>
  static MQ_DEVICE void issue_chunk(Constant<kChunk>, Accum (&temp)[kAccums], const ChunkOperands& operands,
                                    u32 tokens) {
    wgmma_fence();
    static_for<kChunkSteps>([&](auto index) {
      constexpr int kStep = kChunk * kChunkSteps + decltype(index)::kValue;
      wgmma_rs<typename Format::Operands, 2 * kAccums, (kStep > 0)>(temp, operands[decltype(index)::kValue],
                                                                    tokens + 32 * kStep / 16);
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
  static MQ_DEVICE void promote(float* accum, Accum (&temp)[kAccums], const Vector<float, 2>& group_scales,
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
  const typename Format::SmemOffsets weights_ = Smem::weight_offsets();
};

}  // namespace mq
