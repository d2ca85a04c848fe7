// Brings weights, scales and activations into a ring of stages in shared memory. A stage holds several chunks:
//
//   activations  [slab][token][128 bytes], the 16-byte pieces of a row permuted by token % 8 against bank conflicts;
//                a slab is one chunk of 16-bit values, or two of 8-bit ones
//   codes        [chunk][tile][kTileBytes]
//   records      [chunk][tile][kRecordBytes]; a record that serves two chunks is there twice
//   token scales [slab][token], if the format has them
#pragma once
#include "mainloop/operands.cuh"
#include "ptx/copies.cuh"

namespace mq {

// Shares out the kPieces 16-byte pieces of each chunk of a stage. A thread keeps its place from chunk to chunk.
template <u32 kPieces, u32 kChunks, u32 kThreads>
struct Spread {
  static constexpr int kTurns = (kPieces + kThreads - 1) / kThreads;
  static constexpr int kAbreast = kMin<kChunks, kMax<kThreads / kPieces, 1>>;  // chunks that one turn covers
  static constexpr int kCopies = (kChunks + kAbreast - 1) / kAbreast * kTurns;  // of a thread, at most

  static MQ_DEVICE int index(int turn, int offset) { return offset / kAbreast * kTurns + turn; }
  static MQ_DEVICE u32 piece(int turn) {
    return kTurns > 1 ? thread_index() + turn * kThreads : thread_index() % kPieces;
  }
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
  static constexpr int kSlabChunks = Format::kStepColumns / 16, kSlabs = Tile::kStageChunks / kSlabChunks;
  static constexpr int kSlabBytes = Tile::kTokens * 128;
  static constexpr int kCodeBytes = Tile::kRowTiles * Format::kTileBytes;  // of a chunk, like the next
  static constexpr int kRecordBytes = Tile::kRowTiles * Format::kRecordBytes;
  static constexpr int kCodesAt = kSlabs * kSlabBytes;
  static constexpr int kRecordsAt = kCodesAt + Tile::kStageChunks * kCodeBytes;
  static constexpr int kTokenScalesAt = kRecordsAt + Tile::kStageChunks * kRecordBytes;
  static constexpr int kStageBytes =
      (kTokenScalesAt + Format::kScalesTokens * kSlabs * 4 * Tile::kTokens + 127) / 128 * 128;
  static_assert(Tile::kWarpChunks % kSlabChunks == 0, "a warp takes whole slabs");
  static_assert(kHasAsyncCopies ? Tile::kStages >= 2 : Tile::kStages <= 2,
                "a stage is in flight while another is read; on Turing just one, in registers");

  // `slot_of(token)` is asked only for the first `tokens`. The others' rows stay unwritten, and their sums unused.
  template <class SlotOf>
  MQ_DEVICE StageLoader(const Weights& weights, const Input& input, int expert, int first_tile, int tokens,
                        SlotOf slot_of)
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
        records_[turn] = weights.first_record<Format>(expert, first_tile + byte / Format::kRecordBytes) +
                         byte % Format::kRecordBytes;
      }
    }
    column_ = RowSpread::first_chunk() * 64 + thread_index() % 8 * 8 - input.lead;
#pragma unroll
    for (int turn = 0; turn < RowSpread::kTurns; ++turn) {
      const int token = RowSpread::piece(turn) / 8;
      rows_[turn] = input.at(input.row_of(slot_of(token < tokens ? token : 0)), column_);
    }
    if (Format::kScalesTokens && thread_index() < tokens) token_scales_ = input.first_scale(slot_of(thread_index()));
  }

  // Starts copying the next chunks, if any are left, as one group of copies.
  MQ_DEVICE void fill(u8* stage) {
    each_copy(stage, weights_.chunks - chunk_, [&](auto... copy) { copies_.start(copy...); });
    if constexpr (Format::kScalesTokens) copy_token_scales(reinterpret_cast<float*>(stage + kTokenScalesAt));
    copies_.commit();

    chunk_ += Tile::kStageChunks;
    column_ += kSlabs * 64;
#pragma unroll
    for (int turn = 0; turn < CodeSpread::kTurns; ++turn) codes_[turn] += Tile::kStageChunks * kChunkStride;
#pragma unroll
    for (int turn = 0; turn < RowSpread::kTurns; ++turn) rows_[turn] += kSlabs * 64;
  }

  // Completes this thread's oldest group of copies, which was started with `left` chunks to go.
  MQ_DEVICE void land(u8* stage, int left) {
    if constexpr (kHasAsyncCopies) {
      wait_copies<Tile::kStages - 2>();
    } else {
      each_copy(stage, left, [&](int index, void* to, auto...) { copies_.land(index, to); });
    }
  }

 private:
  static constexpr int kChunkStride = 4 * Format::kTileBytes;
  using CodeSpread = Spread<kCodeBytes / 16, Tile::kStageChunks, Tile::kThreads>;
  using RecordSpread = Spread<kMax<kRecordBytes / 16, 1>, Tile::kStageChunks, Tile::kThreads>;
  static_assert(Tile::kThreads % 64 == 0, "a thread's tokens share their permutation");
  using RowSpread = Spread<kSlabBytes / 16, kSlabs, Tile::kThreads>;

  static constexpr int kFirstRecordCopy = CodeSpread::kCopies, kFirstRowCopy = kFirstRecordCopy + RecordSpread::kCopies;

  MQ_DEVICE void copy_token_scales(float* to) const {
    static_assert(Tile::kThreads >= Tile::kTokens);
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      if (thread_index() < tokens_ && chunk_ + 2 * slab < weights_.chunks) {
        const float* from = token_scales_ + (chunk_ / 2 + slab) * u64{input_.scale_block_stride};
        copy_float_async(to + slab * Tile::kTokens + thread_index(), from);
      }
    }
  }

  // Calls visit(index, to, from) for weights, and visit(index, to, from, inside) for activations.
  template <class Visit>
  MQ_DEVICE void each_copy(u8* stage, int left, Visit visit) {
    if (left >= Tile::kStageChunks) {
      each_copy_of(stage, Tile::kStageChunks, visit);  // a constant, so that no copy needs a test
    } else if (Tile::kStageChunks > 1 && left > 0) {
      each_copy_of(stage, left, visit);
    }
  }

  template <class Visit>
  MQ_DEVICE void each_copy_of(u8* stage, int chunks, Visit visit) {
    CodeSpread::each(chunks, [&](int turn, int offset) {
      visit(CodeSpread::index(turn, offset), stage + kCodesAt + first_byte_ + CodeSpread::distance(turn, offset),
            codes_[turn] + offset * kChunkStride);
    });
    if constexpr (kRecordBytes > 0) {
      RecordSpread::each(chunks, [&](int turn, int offset) {
        const u32 record = weights_.record_of<Format>(chunk_ + RecordSpread::first_chunk() + offset);
        visit(kFirstRecordCopy + RecordSpread::index(turn, offset),
              stage + kRecordsAt + first_byte_ + RecordSpread::distance(turn, offset),
              records_[turn] + record * u64{4 * Format::kRecordBytes});
      });
    }
    RowSpread::each((chunks + kSlabChunks - 1) / kSlabChunks, [&](int turn, int offset) {
      const bool inside = static_cast<u32>(column_ + offset * 64) < input_.columns;  // padding meets zeros
      if (RowSpread::piece(turn) / 8 < tokens_) {
        visit(kFirstRowCopy + RowSpread::index(turn, offset),
              stage + permuted_byte_ + RowSpread::distance(turn, offset), rows_[turn] + offset * 64, inside);
      }
    });
  }

  Copies<kFirstRowCopy + RowSpread::kCopies> copies_;
  const u32 first_byte_ = kept(16 * thread_index());
  const u32 permuted_byte_ = kept(16 * (thread_index() ^ thread_index() / 8 % 8));
  const Weights& weights_;
  const Input& input_;
  const u32 tokens_;
  const u8* codes_[CodeSpread::kTurns];
  const u8* records_[RecordSpread::kTurns];
  const u16* rows_[RowSpread::kTurns];
  const float* token_scales_ = nullptr;  // of token thread_index()
  int column_;
  int chunk_ = 0;
};

}  // namespace mq
