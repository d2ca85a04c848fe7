// WgmmaGemm's shared memory. It has two pipelines: one of operand stages, and one that describes the work tiles.
#pragma once
#include "mainloop/sm90/pipeline.cuh"
#include "mainloop/sm90/tile.cuh"

namespace mq {

template <class Format, class Tile>
struct SharedStorage {
  static constexpr int kSlabs = 32 / Format::kMmaK;  // of 128 bytes a token: two for 16-bit activations, else one
  static constexpr int kRecords = 2 / Format::kChunksPerRecord;
  static constexpr int kCodeBytes = 2 * 4 * Format::kTileBytes;             // of one panel in one stage
  static constexpr int kRecordBytes = kRecords * 4 * Format::kRecordBytes;  // of one panel in one stage
  static_assert(Tile::kBlockM % 8 == 0, "each slab starts on the 1024-byte period of the swizzle");

  // Two chunks, or 128 columns. An array that a format does not use still has 16 bytes.
  struct alignas(1024) Stage {
    u8 activations[kSlabs][Tile::kBlockM * 128];  // with the 128-byte swizzle
    u8 codes[Tile::kPanels * kCodeBytes];         // see codes_offset
    u8 records[kMax<Tile::kPanels * kRecordBytes, 16>];
    float block_scales[Format::kHasBlockScales ? Tile::kBlockM : 4];  // of the activations; see scale_index
  };

  // A work tile, with all that its epilogue needs from global memory. A `valid_m` of zero ends the kernel.
  struct alignas(16) TileInfo {
    float scales[Tile::kBlockN];
    float biases[Tile::kBlockN];
    int slots[Tile::kBlockM];  // -1 where the tile has no token
    float routing_weights[Tile::kBlockM];
    union {
      int amax[2][Tile::kBlockM];         // starts as zeros, for epilogue/activate_quant.cuh
      float token_scales[Tile::kBlockM];  // of the activations, if the format has them
    };
    int valid_m;
    int first_n_idx;
    int stages;
    int is_early;
  };

  Stage stages[Tile::kStages];
  TileInfo tiles[2];
  Quad k_reduction[kMax<(Tile::kWarpgroupsK - 1) * Tile::kBlockN * Tile::kBlockM / 4, 1>];
  Pipeline<Tile::kStages> stage_pipeline;
  Pipeline<2> tile_pipeline;
  u32 fetched_indices[2];  // for scheduler/tile_scheduler.cuh

  // For RS a panel's two chunks are adjacent, so that one TMA load brings both. SS needs a chunk's panels adjacent,
  // since one wgmma reads two of them.
  static MQ_DEVICE constexpr u32 codes_offset(u32 panel, u32 chunk) {
    return (Tile::kIsSs ? chunk * Tile::kPanels + panel : 2 * panel + chunk) * kCodeBytes / 2;
  }

  // This consumer thread's offsets, unless the tile is SS. They count from a stage's `codes`, which `records` follows.
  static MQ_DEVICE typename Format::SmemOffsets weight_offsets() {
    const u32 panel = Tile::first_tile(thread_index()) / 4, tile = Tile::first_tile(thread_index()) % 4;
    return {panel * kCodeBytes + tile * Format::kTileBytes,
            Tile::kPanels * kCodeBytes + panel * kRecordBytes + tile * Format::kRecordBytes};
  }

  // An RS thread has accumulators for four of every 16 tokens, and an SS thread for tokens 8 and 64 apart. This makes
  // the block scales of four such tokens one 16-byte load.
  static MQ_DEVICE u32 scale_index(u32 token) {
    if constexpr (Tile::kIsSs) return (token & 48) << 1 | (token & 7) << 2 | (token & 64) >> 5 | (token & 8) >> 3;
    return (token & ~14u) | (token & 6) << 1 | (token & 8) >> 2;
  }

  // Waits until wgmma may read this stage. Gathered activations were written by cp.async, through the generic proxy.
  template <bool kIsGathered>
  MQ_DEVICE const Stage& wait_for_stage(const PipelineState<Tile::kStages>& state) {
    stage_pipeline.consumer_wait(state);
    if constexpr (kIsGathered) fence_proxy_async();
    return stages[state.index];
  }

  // For all threads of the block.
  MQ_DEVICE void init(u32 producer_arrivals) {
    stage_pipeline.init(producer_arrivals, 4 * Tile::kWarpgroupsN);
    tile_pipeline.init(2 * Tile::kProducers, Tile::kConsumers / 32);  // each producer arrives for copies and for stores
    fence_proxy_async();
    sync_block();
  }
};

}  // namespace mq
