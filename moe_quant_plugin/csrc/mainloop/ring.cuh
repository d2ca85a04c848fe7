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

// A block's share of a GEMM: kWarpgroups consumers, whose warps take kWarpRowTiles x 16 rows each, by up to kTokens
// tokens. The main loop exists in kWidths widths, so that a short run of tokens costs less than a full one.
template <int kWarpgroups_, int kWarpRowTiles_, int kTokens_, int kWidths_, int kStages_>
struct WgmmaTile {
  static constexpr int kWarpgroups = kWarpgroups_, kWarpRowTiles = kWarpRowTiles_, kTokens = kTokens_;
  static constexpr int kWidths = kWidths_, kStages = kStages_;
  static constexpr int kProducers = 128, kConsumers = 128 * kWarpgroups;
  static constexpr int kPanels = kWarpgroups * kWarpRowTiles, kRows = 64 * kPanels;
  static_assert(kPanels <= kProducers / 32, "each panel has a producer warp");
  static_assert(kTokens <= kProducers, "each token has a producer thread");
  static_assert(kWarpRowTiles <= 2 && kStages >= 2);
};

// Buffers that are filled and emptied in turn. Either side keeps its own Cursor.
template <int kSize>
struct Queue {
  Barrier filled[kSize];
  Barrier emptied[kSize];

  struct Cursor {
    u32 index = 0, lap = 0;

    MQ_DEVICE void advance() {
      if (++index == kSize) index = 0, lap ^= 1;
    }
  };

  MQ_DEVICE void init(u32 fillers, u32 emptiers) {
    if (thread_index() >= kSize) return;
    init_barrier(filled + thread_index(), fillers);
    init_barrier(emptied + thread_index(), emptiers);
  }

  MQ_DEVICE void wait_until_filled(const Cursor& at) { wait_at(filled + at.index, at.lap); }
  MQ_DEVICE void wait_until_emptied(const Cursor& at) { wait_at(emptied + at.index, at.lap ^ 1); }

  // For a whole warp, which must have finished with the buffer.
  MQ_DEVICE void release(u32 index) {
    if (thread_index() % 32 == 0) arrive_at(emptied + index);
  }
};

template <class Format, class Tile>
struct Ring {
  static constexpr int kSlabs = Format::kScalesTokens ? 1 : 2;  // of 128 bytes a token
  static constexpr int kRecords = 2 / Format::kChunksPerRecord;
  static constexpr int kCodeBytes = 2 * 4 * Format::kTileBytes;  // of a panel, like the next
  static constexpr int kRecordBytes = kRecords * 4 * Format::kRecordBytes;

  // Two chunks, or 128 columns.
  struct alignas(1024) Stage {
    u8 activations[kSlabs][Tile::kTokens * 128];  // as describe_tokens wants them
    u8 codes[Tile::kPanels * kCodeBytes];         // [panel][chunk][tile]
    u8 records[kMax<Tile::kPanels * kRecordBytes, 16>];
    float token_scales[Format::kScalesTokens ? Tile::kTokens : 4];  // in the order of scale_position
  };

  // A block of outputs, and what its epilogue needs from global memory. One with no tokens ends the kernel.
  struct alignas(16) Job {
    float scales[Tile::kRows];
    float biases[Tile::kRows];
    int slots[Tile::kTokens];  // -1 where the tile has no token
    float routing_weights[Tile::kTokens];
    int largest[2][Tile::kTokens];  // zeros, for epilogue/activate_to_fp8.cuh
    int tokens;
    int first_row;
  };

  Stage stages[Tile::kStages];
  Job jobs[2];
  Queue<Tile::kStages> stage_queue;
  Queue<2> job_queue;

  // Puts the four of every 16 tokens that one thread has side by side.
  static MQ_DEVICE u32 scale_position(u32 token) { return (token & ~14u) | (token & 6) << 1 | (token & 8) >> 2; }

  MQ_DEVICE void init() {
    stage_queue.init(Tile::kProducers + Tile::kPanels, Tile::kConsumers / 32);
    job_queue.init(2 * Tile::kProducers, Tile::kConsumers / 32);
    fence_for_async_units();
    sync_block();
  }
};

}  // namespace mq
