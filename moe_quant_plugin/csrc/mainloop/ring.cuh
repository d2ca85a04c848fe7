// The shared memory through which the wgmma kernel's producer feeds its consumers.
#pragma once
#include "ptx/barriers.cuh"

namespace mq {

// Calls body(Constant<i>) for i from 0 to kCount - 1.
template <int kCount, class Body>
MQ_DEVICE void unrolled(Body body) {
  if constexpr (kCount > 1) unrolled<kCount - 1>(body);
  body(Constant<kCount - 1>{});
}

// A block's share of a GEMM. Its consumers are kDepthGroups x kRowGroups warpgroups, whose warps each take
// kWarpRowTiles x 16 rows by up to kTokens tokens. The depth groups take the stages in turn. The main loop exists in
// kWidths widths, so that a short run of tokens costs less than a full one.
template <int kRowGroups_, int kDepthGroups_, int kWarpRowTiles_, int kTokens_, int kWidths_, int kStages_>
struct WgmmaTile {
  static constexpr int kRowGroups = kRowGroups_, kDepthGroups = kDepthGroups_, kWarpRowTiles = kWarpRowTiles_;
  static constexpr int kTokens = kTokens_, kWidths = kWidths_, kStages = kStages_;
  static constexpr int kWarpgroups = kRowGroups * kDepthGroups, kProducers = 128, kConsumers = 128 * kWarpgroups;
  static constexpr bool kIsDirect = false;
  static constexpr int kPanels = kRowGroups * kWarpRowTiles, kRows = 64 * kPanels;

  // Small stages come faster than one team of producers can start them, so several take turns.
  // A team has a thread for each token.
  static constexpr int kTeams = kMin<kMax<kDepthGroups, kWarpgroups / 2>, kProducers / kTokens>;
  static constexpr int kTeamThreads = kProducers / kTeams;

  // All threads start with equal shares of the SM's registers. The producers then give most of theirs to the consumers.
  static constexpr int kAllRegisters = 512 / (kWarpgroups + 1) / 8 * 8 * (kWarpgroups + 1);
  static constexpr int kConsumerRegisters = (kAllRegisters - 40) / kWarpgroups / 8 * 8;
  static constexpr int kProducerRegisters = kAllRegisters - kWarpgroups * kConsumerRegisters;

  // A consumer's place within its depth group, and the first of its row tiles.
  static MQ_DEVICE u32 member(u32 thread) { return (thread - kProducers) % (128 * kRowGroups); }
  static MQ_DEVICE u32 first_tile(u32 thread) { return member(thread) / 32 * kWarpRowTiles; }

  static_assert(kStages % kDepthGroups == 0 && kStages % kTeams == 0, "a stage keeps its team and its depth group");
  static_assert(kWarpgroups >= 2 && kWarpRowTiles <= 2 && kStages >= 2 * kDepthGroups);
};

// One lane releases a buffer for its warp. compute-sanitizer's racecheck does not follow a warp barrier into an
// mbarrier, and would report the other 31, so its test builds with 32.
#ifndef MQ_RELEASING_LANES
#define MQ_RELEASING_LANES 1
#endif

// Buffers that are filled and emptied in turn. Either side keeps its own Cursor.
template <int kSize>
struct Queue {
  Barrier filled[kSize];
  Barrier emptied[kSize];

  struct Cursor {
    u32 index = 0, lap = 0;

    // By at most kSize.
    MQ_DEVICE void advance(u32 places = 1) {
      if ((index += places) >= kSize) index -= kSize, lap ^= 1;
    }

    MQ_DEVICE void skip(u32 places) {
      lap ^= places / kSize % 2;
      advance(places % kSize);
    }

    // If kTakers take the buffers in turn, how many places on the next one of `taker` is.
    template <u32 kTakers>
    MQ_DEVICE u32 distance_to(u32 taker) const {
      return (taker + kSize - index) % kTakers;
    }
  };

  MQ_DEVICE void init(u32 fillers, u32 emptying_warps) {
    if (thread_index() >= kSize) return;
    init_barrier(filled + thread_index(), fillers);
    init_barrier(emptied + thread_index(), emptying_warps * MQ_RELEASING_LANES);
  }

  MQ_DEVICE void wait_until_filled(const Cursor& at) { wait_at(filled + at.index, at.lap); }
  MQ_DEVICE void wait_until_emptied(const Cursor& at) { wait_at(emptied + at.index, at.lap ^ 1); }

  // For a whole warp, which must have finished with the buffer.
  MQ_DEVICE void release(u32 index) {
    sync_warp();
    if (MQ_RELEASING_LANES == 32 || is_elected()) arrive_at(emptied + index);
  }
};

template <class Format, class Tile>
struct Ring {
  static constexpr int kSlabs = 32 / Format::kStepColumns;  // of 128 bytes a token
  static constexpr int kRecords = 2 / Format::kChunksPerRecord;
  static constexpr int kCodeBytes = 2 * 4 * Format::kTileBytes;  // of a panel, like the next
  static constexpr int kRecordBytes = kRecords * 4 * Format::kRecordBytes;

  // Two chunks, or 128 columns.
  struct alignas(1024) Stage {
    u8 activations[kSlabs][Tile::kTokens * 128];  // as describe_tokens wants them
    u8 codes[Tile::kPanels * kCodeBytes];         // see codes_at
    u8 records[kMax<Tile::kPanels * kRecordBytes, 16>];
    float token_scales[Format::kScalesTokens ? Tile::kTokens : 4];  // in the order of scale_position
  };

  // A block of outputs, and what its epilogue needs from global memory. One with no tokens ends the kernel.
  struct alignas(16) Job {
    float scales[Tile::kRows];
    float biases[Tile::kRows];
    int slots[Tile::kTokens];  // -1 where the tile has no token
    float routing_weights[Tile::kTokens];
    union {
      int largest[2][Tile::kTokens];  // zeros, for epilogue/activate_to_fp8.cuh
      float result_scales[Tile::kTokens];
    };
    int tokens;
    int first_row;
    int stages;
  };

  Stage stages[Tile::kStages];
  Job jobs[2];
  Quad partial_sums[kMax<(Tile::kDepthGroups - 1) * Tile::kRows * Tile::kTokens / 4, 1>];
  Queue<Tile::kStages> stage_queue;
  Queue<2> job_queue;
  u32 drawn_turns[2];

  // The direct loop needs a chunk's rows to follow each other. Otherwise a panel's two chunks do, and take one copy.
  static MQ_DEVICE constexpr u32 codes_at(u32 panel, u32 chunk) {
    return (Tile::kIsDirect ? chunk * Tile::kPanels + panel : 2 * panel + chunk) * kCodeBytes / 2;
  }

  // Puts the four of every 16 tokens that one thread has side by side.
  static MQ_DEVICE u32 scale_position(u32 token) { return (token & ~14u) | (token & 6) << 1 | (token & 8) >> 2; }

  // Waits until wgmma may read this stage.
  MQ_DEVICE const Stage& wait_for(const typename Queue<Tile::kStages>::Cursor& at) {
    stage_queue.wait_until_filled(at);
    fence_for_async_units();  // the activations may not have come by a bulk copy
    return stages[at.index];
  }

  MQ_DEVICE void init(u32 arrivals_a_stage) {
    stage_queue.init(arrivals_a_stage, 4 * Tile::kRowGroups);
    job_queue.init(2 * Tile::kProducers, Tile::kConsumers / 32);
    fence_for_async_units();
    sync_block();
  }
};

}  // namespace mq
