// The shape of a block in the persistent kernel. kernels/mainloops/wgmma.py lists the shapes in use.
#pragma once
#include "ptx/thread.cuh"

namespace mq {

// Calls body(Constant<i>) for i from 0 to kCount - 1. wgmma needs its indices at compile time, before any unrolling.
template <int kCount, class Body>
MQ_DEVICE void static_for(Body body) {
  if constexpr (kCount > 1) static_for<kCount - 1>(body);
  body(Constant<kCount - 1>{});
}

// A block computes up to kBlockM tokens by kBlockN rows of weights, through kStages pipeline stages of 128 columns.
//
// It is warp-specialized: warpgroup 0 produces, and kWarpgroupsN x kWarpgroupsK more consume. Those along K take the
// stages in turn. The main loop is compiled for each multiple of kStepM tokens, so a partial tile costs less.
template <int kBlockM_, int kBlockN_, int kWarpgroupsN_, int kWarpgroupsK_, int kStepM_, int kStages_,
          int kBlocksPerSm = 1>
struct WgmmaTile {
  static constexpr int kBlockM = kBlockM_, kBlockN = kBlockN_, kStepM = kStepM_, kStages = kStages_;
  static constexpr int kWarpgroupsN = kWarpgroupsN_, kWarpgroupsK = kWarpgroupsK_;
  static constexpr int kWarpgroups = kWarpgroupsN * kWarpgroupsK;
  static constexpr int kProducers = 128, kConsumers = 128 * kWarpgroups;  // threads
  static constexpr int kPanels = kBlockN / 64, kWarpTilesN = kPanels / kWarpgroupsN;
  static constexpr bool kIsSs = false, kIsMmaSync = kStepM == 8;

  // Small stages are consumed faster than one team of producers can issue them, so several teams take them in turn.
  // A team needs a thread for each token.
  static constexpr int kTeams =
      kIsMmaSync ? 2 : kMin<kMax<kWarpgroupsK, kWarpgroups / 2>, kMax<kProducers / kBlockM, 1>>;
  static constexpr int kTeamThreads = kProducers / kTeams;

  // TMA loads the activations in boxes of this many tokens, so that a partial tile can leave some out. Each box needs a
  // warp of its own among those that load the panels.
  static constexpr int kSmallBoxM = kMax<kStepM, 32>;
  static constexpr int kBoxM = kTeams == 1 && kBlockM <= kSmallBoxM * kPanels ? kSmallBoxM : kBlockM;

  // Registers of a thread, for setmaxnreg. An SM has 512 for each thread of one warpgroup, and the launch shares them
  // equally in units of 8. The producers then keep at least 40, and give the rest to the consumers.
  static constexpr int kAllRegisters = 512 / kBlocksPerSm / (kWarpgroups + 1) / 8 * 8 * (kWarpgroups + 1);
  static constexpr int kConsumerRegisters = (kAllRegisters - 40) / kWarpgroups / 8 * 8;
  static constexpr int kProducerRegisters = kAllRegisters - kWarpgroups * kConsumerRegisters;

  static_assert(kWarpgroups == 2 || kWarpgroups == 4, "one would leave the tensor cores idle while it dequantizes");
  static_assert(kBlockN % 64 == 0 && kBlockM % kBoxM == 0, "whole panels, and whole boxes");
  static_assert(kBlockM % kStepM == 0, "the last loop is for the whole tile");
  static_assert(kIsMmaSync || (kStepM % 16 == 0 && kBlockM <= 256), "the shapes that ptx/wgmma.cuh has");
  static_assert(kStages % kWarpgroupsK == 0 && kStages % kTeams == 0, "a stage keeps its consumers and its team");
  static_assert(kStages >= 2 * kWarpgroupsK, "a consumer waits for its next stage before it releases the last");

  // A consumer thread's index among those that share its stages, and the first of its warp's tiles along N.
  static MQ_DEVICE u32 index_in_k_group(u32 thread) { return (thread - kProducers) % (128 * kWarpgroupsN); }
  static MQ_DEVICE u32 first_tile(u32 thread) { return index_in_k_group(thread) / 32 * kWarpTilesN; }
};

}  // namespace mq
