// The RS main loop, which the consumer warpgroups run. The weights are wgmma's A operand, dequantized in registers,
// and the tokens are its B operand, in shared memory.
//
// A stage is multiplied in the batches of mainloop/sm90/rs_batch.cuh. While the tensor cores work on one batch, a
// warpgroup dequantizes the next if it has the registers for both. If not, the other warpgroups fill the gap.
// mainloop/sm90/rs_8_bit_loops.cuh has faster orders for some tiles with 8-bit activations.
#pragma once
#include "mainloop/sm90/rs_8_bit_loops.cuh"
#include "mainloop/sm90/rs_batch.cuh"

namespace mq {

template <class Format, class Tile, bool kIsGathered>
class RsMainloop {
  using Smem = SharedStorage<Format, Tile>;
  using Stage = typename Smem::Stage;
  using State = PipelineState<Tile::kStages>;
  using Batch = RsBatch<Format, Tile>;
  using EightBitLoops = Rs8BitLoops<Format, Tile, kIsGathered>;
  using Operands = typename Batch::Operands;
  using Fragments = typename Batch::Fragments;
  using First = Constant<0>;
  static constexpr int kTilesN = Tile::kWarpTilesN, kWarpgroupsK = Tile::kWarpgroupsK, kBatches = Batch::kBatches;
  static constexpr bool kPromotes = Batch::kPromotes;
  static_assert(!Tile::kIsSs, "an SsTile orders a stage's codes differently");
  static_assert(Tile::kPanels % Tile::kWarpgroupsN == 0 && kTilesN <= 2, "a warpgroup takes one panel or two");

  // Whether the registers hold the accumulators, the temporaries, two batches of operands, the fragments and 32 more
  // for addresses. The two sets of operands alternate, so a stage needs an even number of batches.
  template <int kM>
  static constexpr bool kDequantsAhead =
      Tile::kWarpgroups == 2 && kBatches % 2 == 0 &&
      (kTilesN + kPromotes) * kM / 2 + (2 * sizeof(Operands) + sizeof(Fragments)) / 4 + 32 <= Tile::kConsumerRegisters;

  // Whether there are registers to load the next fragment before the wait.
  static constexpr bool kLoadsBeforeWait = !kPromotes || (Batch::kFoldsScales && Tile::kStepM == Tile::kBlockM);

 public:
  MQ_DEVICE explicit RsMainloop(Smem& smem) : smem_(smem) {}

  // Multiplies this warpgroup's share of the next `stages` stages, in the loop for the smallest kM that holds valid_m.
  // Then calls finish(accumulators, k_part), where `k_part` is the first of those stages that this warpgroup took.
  template <int kM = Tile::kStepM, class Finish>
  MQ_DEVICE void run(int valid_m, u32 stages, Finish finish) {
    if constexpr (kM < Tile::kBlockM) {
      if (valid_m > kM) return run<kM + Tile::kStepM>(valid_m, stages, finish);
    }
    const u32 k_group = shfl((thread_index() - Tile::kProducers) / (128 * Tile::kWarpgroupsN), 0);
    const u32 k_part = next_tile_.template distance_to<kWarpgroupsK>(k_group);
    State first = next_tile_;
    first.advance(k_part);
    next_tile_.skip(stages);
    const int own_stages = (stages - k_part + kWarpgroupsK - 1) / kWarpgroupsK;
    float accum[kTilesN][kM / 2] = {};
    if (kWarpgroupsK == 1 || k_part < stages) {
      if constexpr (EightBitLoops::template kServes<kM>) {
        EightBitLoops(smem_, batch_).template multiply<kM>(accum, first, own_stages);
      } else if constexpr (kPromotes || !Format::kIsInt8) {
        multiply<kM>(accum, first, own_stages);
      } else {  // INT8 with no group scales accumulates exactly, in integers, over all of K
        int integers[kTilesN][kM / 2] = {};
        multiply<kM>(integers, first, own_stages);
#pragma unroll
        for (int i = 0; i < kTilesN * kM / 2; ++i) accum[i % kTilesN][i / kTilesN] = integers[i % kTilesN][i / kTilesN];
      }
    }
    finish(accum, k_part);
  }

 private:
  MQ_DEVICE const Stage& wait_for_stage(const State& at) { return smem_.template wait_for_stage<kIsGathered>(at); }

  // The order of the work for one batch. `load` and `dequant` are those of the next batch.
  //
  //   kAhead  kPromotes
  //   yes     no          load, issue, wait for the previous batch, dequant
  //   yes     yes         load, issue, dequant, wait, promote
  //   no      yes         issue, wait, load, promote, dequant; with kLoadsBeforeWait, load before the wait
  //   no      no          issue, load, wait, dequant
  template <int kM, class Accum>
  MQ_DEVICE void multiply(Accum (&accum)[kTilesN][kM / 2], State state, int stages) {
    constexpr bool kAhead = kDequantsAhead<kM>;
    Fragments fragments;
    Operands operands[1 + kAhead];
    // Uninitialized, the second set would count as live from the kernel's start, and make the loops for other M spill.
    // Without promotion there are registers to spare, and there the zeros make ptxas serialize the wgmmas.
    if constexpr (kAhead && kPromotes) {
#pragma unroll
      for (int i = 0; i < 4 * Batch::kBatchSteps; ++i) operands[1][i / 4][i % 4] = 0;
    }
    typename Batch::Accum temp[kM / 2] = {};
    // In the first row above, a stage's last wgmma is still in flight when the next stage begins.
    constexpr bool kReleasesLate = kAhead && !kPromotes;
    u32 previous = 0;
    batch_.load(First{}, wait_for_stage(state), fragments);
    batch_.dequant(First{}, fragments, operands[0]);
#pragma unroll 1
    for (int left = stages; left > 0; --left) {
      const u32 current = state.index;
      const Stage& stage = smem_.stages[current];
      state.advance(kWarpgroupsK);
      static_for<kBatches>([&](auto index) {
        constexpr int kBatch = decltype(index)::kValue, kNext = (kBatch + 1) % kBatches;
        constexpr Constant<kNext> next_index = {};
        constexpr int kTile = kBatch / (kBatches / kTilesN);
        const auto group_scales = batch_.group_scales_of(index, fragments);
        const auto block_scales = [&](int sixteen) { return batch_.block_scales_of(stage, sixteen); };
        // The stage of the next batch. After the very last batch, this one is read again and the result unused.
        const auto wait_for_next = [&]() -> auto& {
          return kNext > 0 || left == 1 ? stage : wait_for_stage(state);
        };

        if constexpr (kAhead) batch_.load(next_index, wait_for_next(), fragments);
        if constexpr (kPromotes) {
          batch_.issue(index, temp, operands[kBatch % (1 + kAhead)], stage);
        } else {
          batch_.issue(index, accum[kTile], operands[kBatch % (1 + kAhead)], stage);
        }
        const Stage& next = kAhead ? stage : wait_for_next();
        if constexpr (!kAhead && kLoadsBeforeWait) batch_.load(next_index, next, fragments);
        wgmma_wait<kAhead>();
        if (kReleasesLate && kBatch == 0 && left < stages) smem_.stage_pipeline.consumer_release(previous);
        if (current < opaque_bound<Tile::kStages>(left)) {
          if constexpr (!kAhead && kPromotes) {
            if constexpr (!kLoadsBeforeWait) batch_.load(next_index, next, fragments);
            batch_.promote(accum[kTile], temp, group_scales, block_scales);
          }
          batch_.dequant(next_index, fragments, operands[kNext % (1 + kAhead)]);
        }
        if constexpr (kPromotes && kAhead) {
          wgmma_wait<0>();
          batch_.promote(accum[kTile], temp, group_scales, block_scales);
        }
      });
      if constexpr (!kReleasesLate) smem_.stage_pipeline.consumer_release(current);
      previous = current;
    }
    if constexpr (kReleasesLate) {
      wgmma_wait<0>();
      smem_.stage_pipeline.consumer_release(previous);
    }
#pragma unroll
    for (int i = 0; i < kTilesN * kM / 2; ++i) fence_operand(accum[i % kTilesN][i / kTilesN]);  // not before the wait
  }

  Smem& smem_;
  State next_tile_;  // the first stage of the next work tile
  const Batch batch_ = {};
};

}  // namespace mq
