// The operands of a GEMM in global memory: out[M, N] = input[M, K] weights[N, K]^T.
//
// kernels/params.py has the Python twins of these structs. Throughout the GEMMs, a `token` is an index along M within a
// block, and an `n_idx` is a row of the weights, counted with each gate row followed by its up row.
#pragma once
#include "ptx/arithmetic.cuh"
#include "ptx/memory.cuh"
#include "scheduler/work_tile.cuh"

namespace mq {

// The checkpoint's row for an n_idx. A checkpoint has all gate rows, then all up rows.
template <bool kGated>
MQ_DEVICE u32 checkpoint_row(u32 n_idx, u32 n) {
  return kGated ? n_idx / 2 + n_idx % 2 * (n / 2) : n_idx;
}

// Packed matrices, one for each expert. formats/marlin.py draws them, and defines tile, panel, chunk and record.
struct Weights {
  const u8* codes;
  const u8* records;
  const float* row_scales;  // [expert][n]; may be null
  const u16* bias;          // [expert][n]; may be null
  int n;
  int panels;
  int chunks;
  int records_per_row;

  // A tile's codes for chunk 0. Those of the next chunk are four tiles further on.
  template <class Format>
  MQ_DEVICE const u8* first_codes(int expert, int tile) const {
    return codes + first_of(expert, tile, chunks) * Format::kTileBytes;
  }

  template <class Format>
  MQ_DEVICE const u8* first_record(int expert, int tile) const {
    return records + first_of(expert, tile, records_per_row) * Format::kRecordBytes;
  }

  // The last record also serves all later chunks, so per-channel zero points need only one.
  template <class Format>
  MQ_DEVICE u32 record_of(u32 chunk) const {
    const u32 record = chunk / Format::kChunksPerRecord, last = records_per_row - 1;
    return record < last ? record : last;
  }

  // The index into `row_scales` and `bias`, which keep the checkpoint's order, or -1 for padding.
  template <bool kGated>
  MQ_DEVICE i64 channel(int expert, u32 n_idx) const {
    return n_idx < n ? static_cast<i64>(expert) * n + checkpoint_row<kGated>(n_idx, n) : -1;
  }

  template <class T>
  MQ_DEVICE float bias_of(i64 channel) const {
    return bias && channel >= 0 ? to_float<T>(bias[channel]) : 0.0f;
  }

 private:
  // A block may reach past the last panel. It then reads that panel again, and the epilogue drops the results.
  MQ_DEVICE i64 first_of(int expert, u32 tile, int per_row) const {
    const int panel = tile / 4 < panels ? tile / 4 : panels - 1;
    return (static_cast<i64>(expert) * panels + panel) * per_row * 4 + tile % 4;
  }
};

// The n_idx of the first of a lane's two rows in a tile. Packing interleaves rows so that these two are neighbours, and
// so that with an even tile and the next, a lane has four neighbours.
MQ_DEVICE u32 n_idx_of(u32 tile, u32 lane) { return tile / 2 * 32 + lane / 4 * 4 + tile % 2 * 2; }

// The activations. Every row starts on a 16-byte boundary. Two 8-bit values count as one column here, so that the same
// loaders serve both widths.
struct Input {
  const u16* x;
  u32 row_bytes;
  int columns;        // a multiple of 8
  int lead;           // the columns of padding that the packed weights have before column 0
  u32 rows_per_slot;  // 2^31 / top_k, rounded up, where a token's slots share its row; else 2^31
  // The scales of 8-bit activations: [group][row of the group][block of 128 values], with any strides.
  const float* scales;
  u32 group_rows;
  u32 scale_group_stride;
  u32 scale_row_stride;
  u32 scale_block_stride;

  MQ_DEVICE u32 row_of(u32 slot) const { return static_cast<u64>(slot) * rows_per_slot >> 31; }

  MQ_DEVICE const u16* at(u32 row, int column) const {
    return reinterpret_cast<const u16*>(reinterpret_cast<const u8*>(x + column) + static_cast<u64>(row) * row_bytes);
  }

  MQ_DEVICE const float* first_scale(u32 slot) const { return first_scale_of_row(row_of(slot)); }
  MQ_DEVICE const float* first_scale_of_row(u32 row) const {
    return scales + u64{row / group_rows} * scale_group_stride + u64{row % group_rows} * scale_row_stride;
  }
};

template <class Scheduler, class Epilogue>
struct GemmParams {
  Weights weights;
  Input input;
  u32 n_blocks;
  int prefetch_chunks;  // of the weights, for each block's first work tile
  typename Scheduler::Params scheduler;
  typename Epilogue::Params epilogue;
};

// A tile of few tokens serves calls that read each weight once, or from several blocks at about the same time.
template <class Tile>
MQ_DEVICE auto weights_policy() {
  return evict_first<Tile::kBlockM <= 64>();
}

// Prefetches these chunks of kTiles tiles to L2. That is safe before the PDL wait, even if they are still being
// written.
template <class Format, int kTiles, int kThreads, class Policy>
MQ_DEVICE void prefetch_weights(const Weights& weights, int expert, int first_tile, ChunkRange chunks, Policy policy) {
  static_assert(kTiles <= 4 || kTiles % 4 == 0, "whole panels, or part of one");
  constexpr int kContiguousTiles = kMin<kTiles, 4>, kPanels = kTiles / kContiguousTiles;
#pragma unroll 1
  for (u32 i = chunks.first * kPanels + thread_index(); i < chunks.end * kPanels; i += kThreads) {
    const int tile = first_tile + i % kPanels * 4, chunk = i / kPanels;
    prefetch_l2(weights.first_codes<Format>(expert, tile) + chunk * 4 * Format::kTileBytes,
                kContiguousTiles * Format::kTileBytes, policy);
  }
  if constexpr (Format::kRecordBytes > 0) {
    constexpr u32 kBytes = 4 * Format::kRecordBytes;
    const u32 panel = kThreads - 1 - thread_index();  // the last threads have the fewest codes to prefetch
    if (panel < kPanels && chunks.end > chunks.first) {
      const u32 first = weights.record_of<Format>(chunks.first), last = weights.record_of<Format>(chunks.end - 1);
      prefetch_l2(weights.first_record<Format>(expert, (first_tile / 4 + panel) * 4) + first * kBytes,
                  (last + 1 - first) * kBytes, policy);
    }
  }
}

}  // namespace mq
