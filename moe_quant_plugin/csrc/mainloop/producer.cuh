// The warpgroup that fills the ring. Weights come by bulk copies. Activations come in 16-byte pieces, so their rows
// may lie anywhere.
#pragma once
#include "mainloop/operands.cuh"
#include "mainloop/ring.cuh"
#include "ptx/wgmma.cuh"

namespace mq {

template <class Format, class Tile>
class Producer {
  using Shared = Ring<Format, Tile>;
  static constexpr int kTurns = Tile::kTokens / 16;  // eight threads take a token's 128 bytes
  static constexpr u32 kNoRow = ~0u;

 public:
  MQ_DEVICE Producer(Shared& ring, const Weights& weights, const Input& input)
      : ring_(ring), weights_(weights), input_(input) {}

  // Queues a block of outputs, then its operands. `slot_of` gives a slot, or -1, for any of the tile's tokens.
  template <bool kGated, class SlotOf>
  MQ_DEVICE void feed(int expert, int row_block, int tokens, SlotOf slot_of, const float* routing_weights) {
    const int slot = thread_index() < Tile::kTokens ? slot_of(thread_index()) : -1;
    u32 rows[kTurns];
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) rows[turn] = slot_of(16 * turn + thread_index() / 8);
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) rows[turn] = rows[turn] == kNoRow ? kNoRow : input_.row_of(rows[turn]);
    describe<kGated>(expert, row_block * Tile::kRows, tokens, slot, routing_weights);

    const u32 panel = from_lane(thread_index() / 32, 0), tile = 4 * (row_block * Tile::kPanels + panel);
    const u8* codes = weights_.first_codes<Format>(expert, tile);
    const u8* records = weights_.first_record<Format>(expert, tile);
    const float* token_scale = Format::kScalesTokens && slot >= 0 ? input_.first_scale(slot) : nullptr;
#pragma unroll 1
    for (int chunk = 0; chunk < weights_.chunks; chunk += 2) {
      ring_.stage_queue.wait_until_emptied(stage_);
      auto& stage = ring_.stages[stage_.index];
      Barrier* filled = ring_.stage_queue.filled + stage_.index;
      if (panel < Tile::kPanels && thread_index() % 32 == 0) copy_panel(stage, panel, codes, records, chunk, filled);
      copy_activations(stage, rows, chunk);
      if (token_scale) {
        copy_float_async(stage.token_scales + Shared::scale_position(thread_index()), token_scale);
        token_scale += input_.scale_block_stride;
      }
      arrive_after_copies(filled);
      stage_.advance();
    }
  }

  MQ_DEVICE void finish() {
    post([](auto& job) {
      if (thread_index() == 0) job.tokens = 0;
    });
    commit_copies();
    wait_copies<0>();
  }

 private:
  template <class Write>
  MQ_DEVICE void post(Write write) {
    ring_.job_queue.wait_until_emptied(job_);
    write(ring_.jobs[job_.index]);
    arrive_after_copies(ring_.job_queue.filled + job_.index);
    arrive_at(ring_.job_queue.filled + job_.index);
    job_.advance();
  }

  template <bool kGated>
  MQ_DEVICE void describe(int expert, int first_row, int tokens, int slot, const float* routing_weights) {
    const auto copy_or_one = [](float* to, const float* from, i64 index) {
      if (from && index >= 0) return copy_float_async(to, from + index);
      *to = 1.0f;
    };
    post([&](auto& job) {
      const u32 thread = thread_index();
#pragma unroll 1
      for (u32 i = thread; i < Tile::kRows; i += Tile::kProducers) {
        const i64 row = weights_.stored_row<kGated>(expert, first_row + i);
        copy_or_one(job.scales + i, weights_.row_scales, row);
        job.biases[i] = weights_.bias_of<typename Format::Activation>(row);
      }
      if (thread < Tile::kTokens) {
        job.slots[thread] = slot;
        job.largest[0][thread] = job.largest[1][thread] = 0;
        copy_or_one(job.routing_weights + thread, routing_weights, slot);
      }
      if (thread == 0) job.tokens = tokens, job.first_row = first_row;
    });
  }

  // A stage that has only one chunk left takes it twice. The second meets zeros, and so must be finite.
  MQ_DEVICE void copy_panel(typename Shared::Stage& stage, u32 panel, const u8* codes, const u8* records, int chunk,
                            Barrier* filled) const {
    const auto copy_two = [&](u8* to, const u8* from, u32 bytes) {
      if (chunk + 1 < weights_.chunks) return copy_bulk(to, from, 2 * bytes, filled);
      copy_bulk(to, from, bytes, filled);
      copy_bulk(to + bytes, from, bytes, filled);
    };
    arrive_expecting(filled, Shared::kCodeBytes + Shared::kRecordBytes);
    copy_two(stage.codes + panel * Shared::kCodeBytes, codes + chunk * 4 * Format::kTileBytes, 4 * Format::kTileBytes);
    if constexpr (Shared::kRecordBytes > 0) {
      u8* to = stage.records + panel * Shared::kRecordBytes;
      const u8* from = records + weights_.record_of<Format>(chunk) * 4 * Format::kRecordBytes;
      if constexpr (Shared::kRecords == 1) {
        copy_bulk(to, from, Shared::kRecordBytes, filled);
      } else {
        copy_two(to, from, 4 * Format::kRecordBytes);
      }
    }
  }

  MQ_DEVICE void copy_activations(typename Shared::Stage& stage, u32 (&rows)[kTurns], int chunk) const {
    const u32 token = thread_index() / 8, piece = thread_index() % 8;
#pragma unroll
    for (int slab = 0; slab < Shared::kSlabs; ++slab) {
      const int column = (chunk / 2 * Shared::kSlabs + slab) * 64 + piece * 8 - input_.lead;
      const bool inside = static_cast<u32>(column) < input_.columns;
      u8* to = stage.activations[slab] + token * 128 + (piece ^ token % 8) * 16;
#pragma unroll
      for (int turn = 0; turn < kTurns; ++turn) {
        pin(rows[turn]);  // there are no registers for whole addresses
        if (rows[turn] != kNoRow) copy_async_or_zero(to + turn * 16 * 128, input_.at(rows[turn], column), inside);
      }
    }
  }

  Shared& ring_;
  const Weights& weights_;
  const Input& input_;
  typename Queue<Tile::kStages>::Cursor stage_;
  Queue<2>::Cursor job_;
};

}  // namespace mq
