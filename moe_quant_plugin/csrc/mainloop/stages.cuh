// Brings weights, scales and activations into a ring of stages in shared memory. A stage holds several chunks:
//
//   activations  [chunk][token][128 bytes], the 16-byte pieces of a row permuted by token % 8 against bank conflicts
//   codes        [chunk][tile][kTileBytes]
//   records      [chunk][tile][kRecordBytes]; a record that serves two chunks is there twice
#pragma once
#include "mainloop/operands.cuh"

namespace mq {

// Shares out the kPieces 16-byte pieces of each chunk of a stage. A thread keeps its place from chunk to chunk.
template <u32 kPieces, u32 kChunks, u32 kThreads>
struct Spread {
  static constexpr int kTurns = (kPieces + kThreads - 1) / kThreads;
  static constexpr int kAbreast = kMin<kChunks, kMax<kThreads / kPieces, 1>>;  // chunks that one turn covers

  static MQ_DEVICE u32 piece(int turn) { return kTurns > 1 ? thread_index() + turn * kThreads : thread_index() % kPieces; }
  static MQ_DEVICE int first_chunk() { return kTurns > 1 ? 0 : thread_index() / kPieces; }

  // Thread i's first piece is the stage's piece i. This is how many bytes further on its others go.
  static MQ_DEVICE u32 distance(int turn, int offset) { return (turn * kThreads + offset * kPieces) * 16; }

  // Calls copy(turn, offset) for each of this thread's pieces; it lies in chunk first_chunk() + offset.
  template <class Copy>
  static MQ_DEVICE void each(int chunks, Copy copy) {
    if (kAbreast * kPieces < kThreads && thread_index() >= kAbreast * kPieces) return;
#pragma unroll
    for (int offset = 0; offset < kChunks; offset += kAbreast) {
      if (offset + kAbreast <= chunks || first_chunk() + offset < chunks) {
#pragma unroll
        for (int turn = 0; turn < kTurns; ++turn) {
          if (kPieces % kThreads == 0 || piece(turn) < kPieces) copy(turn, offset);
        }
      }
    }
  }
};

template <class Format, class Tile>
class StageLoader {
 public:
  static constexpr int kActivationBytes = Tile::kTokens * 128;  // of a chunk, like the next two
  static constexpr int kCodeBytes = Tile::kRowTiles * Format::kTileBytes;
  static constexpr int kRecordBytes = Tile::kRowTiles * Format::kRecordBytes;
  static constexpr int kCodesAt = Tile::kStageChunks * kActivationBytes;
  static constexpr int kRecordsAt = kCodesAt + Tile::kStageChunks * kCodeBytes;
  static constexpr int kStageBytes = (kRecordsAt + Tile::kStageChunks * kRecordBytes + 127) / 128 * 128;

  // `slot_of(token)` is asked only for the first `tokens`. The others' rows stay unwritten, and their sums unused.
  template <class SlotOf>
  MQ_DEVICE StageLoader(const Weights& weights, const Input& input, int expert, int first_tile, int tokens, SlotOf slot_of)
      : weights_(weights), input_(input), tokens_(tokens) {
#pragma unroll
    for (int turn = 0; turn < CodeSpread::kTurns; ++turn) {
      const u32 byte = CodeSpread::piece(turn) * 16;
      codes_[turn] = weights.first_codes<Format>(expert, first_tile + byte / Format::kTileBytes) +
                     byte % Format::kTileBytes + CodeSpread::first_chunk() * kChunkStride;
    }
    if constexpr (kRecordBytes > 0) {
#pragma unroll
      for (int turn = 0; turn < RecordSpread::kTurns; ++turn) {
        const u32 byte = RecordSpread::piece(turn) * 16;
        records_[turn] =
            weights.first_record<Format>(expert, first_tile + byte / Format::kRecordBytes) + byte % Format::kRecordBytes;
      }
    }
    column_ = RowSpread::first_chunk() * 64 + thread_index() % 8 * 8 - input.lead;
#pragma unroll
    for (int turn = 0; turn < RowSpread::kTurns; ++turn) {
      const int token = RowSpread::piece(turn) / 8;
      rows_[turn] = input.at(input.row_of(slot_of(token < tokens ? token : 0)), column_);
    }
  }

  // Starts copying the next chunks, if any are left, as one group of copies.
  MQ_DEVICE void fill(u8* stage) {
    const int left = weights_.chunks - chunk_;
    if (left >= Tile::kStageChunks) {
      copy(stage, Tile::kStageChunks);  // a constant, so that no copy needs a test
    } else if (Tile::kStageChunks > 1 && left > 0) {
      copy(stage, left);
    }
    commit_copies();

    chunk_ += Tile::kStageChunks;
    column_ += Tile::kStageChunks * 64;
#pragma unroll
    for (int turn = 0; turn < CodeSpread::kTurns; ++turn) codes_[turn] += Tile::kStageChunks * kChunkStride;
#pragma unroll
    for (int turn = 0; turn < RowSpread::kTurns; ++turn) rows_[turn] += Tile::kStageChunks * 64;
  }

 private:
  static constexpr int kChunkStride = 4 * Format::kTileBytes;
  using CodeSpread = Spread<kCodeBytes / 16, Tile::kStageChunks, Tile::kThreads>;
  using RecordSpread = Spread<kMax<kRecordBytes / 16, 1>, Tile::kStageChunks, Tile::kThreads>;
  static_assert(Tile::kThreads % 64 == 0, "a thread's tokens share their permutation");
  using RowSpread = Spread<kActivationBytes / 16, Tile::kStageChunks, Tile::kThreads>;

  MQ_DEVICE void copy(u8* stage, int chunks) const {
    CodeSpread::each(chunks, [&](int turn, int offset) {
      copy_async(stage + kCodesAt + first_byte_ + CodeSpread::distance(turn, offset), codes_[turn] + offset * kChunkStride);
    });
    if constexpr (kRecordBytes > 0) {
      RecordSpread::each(chunks, [&](int turn, int offset) {
        const u32 record = weights_.record_of<Format>(chunk_ + RecordSpread::first_chunk() + offset);
        copy_async(stage + kRecordsAt + first_byte_ + RecordSpread::distance(turn, offset),
                   records_[turn] + record * u64{4 * Format::kRecordBytes});
      });
    }
    RowSpread::each(chunks, [&](int turn, int offset) {
      const bool inside = static_cast<u32>(column_ + offset * 64) < input_.columns;  // padding meets zeros
      if (RowSpread::piece(turn) / 8 < tokens_) {
        copy_async_or_zero(stage + permuted_byte_ + RowSpread::distance(turn, offset), rows_[turn] + offset * 64, inside);
      }
    });
  }

  const u32 first_byte_ = kept(16 * thread_index());
  const u32 permuted_byte_ = kept(16 * (thread_index() ^ thread_index() / 8 % 8));
  const Weights& weights_;
  const Input& input_;
  const u32 tokens_;
  const u8* codes_[CodeSpread::kTurns];
  const u8* records_[RecordSpread::kTurns];
  const u16* rows_[RowSpread::kTurns];
  int column_;
  int chunk_ = 0;
};

}  // namespace mq
