// The two operands of a GEMM in global memory. kernels.py packs these structs.
#pragma once
#include "ptx/arithmetic.cuh"
#include "ptx/memory.cuh"
#include "schedule/run.cuh"

namespace mq {

// A checkpoint has all gate rows, then all up rows.
template <bool kGated>
MQ_DEVICE u32 stored_order(u32 row, u32 rows) {
  return kGated ? row / 2 + row % 2 * (rows / 2) : row;
}

// Packed matrices, one an expert; formats/marlin.py draws them.
struct Weights {
  const u8* codes;
  const u8* records;
  const float* row_scales;  // may be null
  const u16* bias;          // may be null
  int rows;
  int panels;
  int chunks;
  int records_per_row;

  template <class Format>
  MQ_DEVICE const u8* first_codes(int expert, int tile) const {
    return codes + first_of(expert, tile, chunks) * Format::kTileBytes;
  }

  template <class Format>
  MQ_DEVICE const u8* first_record(int expert, int tile) const {
    return records + first_of(expert, tile, records_per_row) * Format::kRecordBytes;
  }

  template <class Format>
  MQ_DEVICE u32 record_of(u32 chunk) const {
    const u32 record = chunk / Format::kChunksPerRecord, last = records_per_row - 1;
    return record < last ? record : last;
  }

  // Where a row's scale and bias are, or -1 for padding. Both keep the checkpoint's order.
  template <bool kGated>
  MQ_DEVICE i64 stored_row(int expert, u32 row) const {
    return row < rows ? static_cast<i64>(expert) * rows + stored_order<kGated>(row, rows) : -1;
  }

  template <class T>
  MQ_DEVICE float bias_of(i64 stored_row) const {
    return bias && stored_row >= 0 ? widen<T>(bias[stored_row]) : 0.0f;
  }

 private:
  // A block may reach past the last panel. It reads that one again, and drops the results.
  MQ_DEVICE i64 first_of(int expert, u32 tile, int per_row) const {
    const int panel = tile / 4 < panels ? tile / 4 : panels - 1;
    return (static_cast<i64>(expert) * panels + panel) * per_row * 4 + tile % 4;
  }
};

// The first of a lane's two neighbouring rows in a tile. With an even tile and the next, it has four.
MQ_DEVICE u32 row_in_block(u32 tile, u32 lane) { return tile / 2 * 32 + lane / 4 * 4 + tile % 2 * 2; }

// Rows of activations, each on a 16-byte boundary. Two 8-bit values count as one column here.
// A slot is one token's use of one expert.
struct Input {
  const u16* x;
  u32 row_bytes;
  int columns;  // a multiple of 8
  int lead;     // packed columns before column 0
  u32 rows_per_slot;  // times 2^31, rounded up
  // 8-bit rows have one scale, or one for each block of 128 values: [group][row of the group][block].
  const float* scales;
  u32 group_rows;
  u32 scale_group_stride;
  u32 scale_row_stride;
  u32 scale_block_stride;

  MQ_DEVICE u32 row_of(u32 slot) const { return static_cast<u64>(slot) * rows_per_slot >> 31; }

  MQ_DEVICE const u16* at(u32 row, int column) const {
    return reinterpret_cast<const u16*>(reinterpret_cast<const u8*>(x + column) + static_cast<u64>(row) * row_bytes);
  }

  MQ_DEVICE const float* first_scale(u32 slot) const {
    const u64 group = row_of(slot) / group_rows, row = row_of(slot) % group_rows;
    return scales + group * scale_group_stride + row * scale_row_stride;
  }
};

template <class Schedule, class Epilogue>
struct GemmParams {
  Weights weights;
  Input input;
  u32 row_blocks;
  int prefetch_chunks;
  typename Schedule::Params schedule;
  typename Epilogue::Params epilogue;
};

// Asks L2 for these chunks of kTiles tiles. That is harmless even if an earlier kernel is still writing them.
template <class Format, int kTiles, int kThreads>
MQ_DEVICE void prefetch_weights(const Weights& weights, int expert, int first_tile, Span span) {
  constexpr int kTogether = kMin<kTiles, 4>, kPanels = kTiles / kTogether;
#pragma unroll 1
  for (u32 i = span.first * kPanels + thread_index(); i < span.end * kPanels; i += kThreads) {
    const int tile = first_tile + i % kPanels * 4, chunk = i / kPanels;
    prefetch(weights.first_codes<Format>(expert, tile) + chunk * 4 * Format::kTileBytes,
             kTogether * Format::kTileBytes);
  }
  if constexpr (Format::kRecordBytes > 0) {
    constexpr u32 kBytes = 4 * Format::kRecordBytes;
    const u32 panel = kThreads - 1 - thread_index();
    if (panel < kPanels && span.end > span.first) {
      const u32 first = weights.record_of<Format>(span.first), last = weights.record_of<Format>(span.end - 1);
      prefetch(weights.first_record<Format>(expert, (first_tile / 4 + panel) * 4) + first * kBytes,
               (last + 1 - first) * kBytes);
    }
  }
}

}  // namespace mq
