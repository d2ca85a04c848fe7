// The warpgroup that fills the ring. Weights come by bulk copies. Activations come in 16-byte pieces, so their rows
// may lie anywhere.
#pragma once
#include "mainloop/operands.cuh"
#include "mainloop/ring.cuh"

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
    const int slot = own_token() < Tile::kTokens ? slot_of(own_token()) : -1;
    const u32 row = slot < 0 ? kNoRow : input_.row_of(slot);
    u32 rows[kTurns];
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) rows[turn] = from_lane(row, thread_index() / 8 * 8 + turn);
    describe<kGated>(expert, row_block * Tile::kRows, tokens, slot, routing_weights);

    const u32 panel = from_lane(thread_index() / 32, 0), tile = 4 * (row_block * Tile::kPanels + panel);
    const u8* codes = weights_.first_codes<Format>(expert, tile);
    const u8* records = weights_.first_record<Format>(expert, tile);
    const float* token_scale = Format::kScalesTokens && slot >= 0 ? input_.first_scale(slot) : nullptr;
    const auto fill = [&](int chunk, auto chunks) {
      ring_.stage_queue.wait_until_emptied(stage_);
      auto& stage = ring_.stages[stage_.index];
      Barrier* filled = ring_.stage_queue.filled + stage_.index;
      if (panel < Tile::kPanels && is_elected()) {
        copy_panel<decltype(chunks)::kValue>(stage, panel, codes, records, chunk, filled);
      }
      copy_activations(stage, rows, chunk);
      if (token_scale) {
        copy_float_async(stage.token_scales + Shared::scale_position(own_token()), token_scale);
        token_scale += input_.scale_block_stride;
      }
      arrive_after_copies(filled);
      stage_.advance();
    };
#pragma unroll 1
    for (int chunk = 0; chunk + 1 < weights_.chunks; chunk += 2) fill(chunk, Constant<2>{});
    if (weights_.chunks % 2) fill(weights_.chunks - 1, Constant<1>{});
  }

  MQ_DEVICE void finish() {
    post([](auto& job) {
      if (thread_index() == 0) job.tokens = 0;
    });
    commit_copies();
    wait_copies<0>();
  }

 private:
  // Eight neighbouring threads copy the same tokens, one in each turn. Each of them looks after one of those.
  static MQ_DEVICE u32 own_token() { return thread_index() % 8 * 16 + thread_index() / 8; }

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
      const u32 thread = thread_index(), token = own_token();
#pragma unroll 1
      for (u32 i = thread; i < Tile::kRows; i += Tile::kProducers) {
        const i64 row = weights_.stored_row<kGated>(expert, first_row + i);
        copy_or_one(job.scales + i, weights_.row_scales, row);
        job.biases[i] = weights_.bias_of<typename Format::Activation>(row);
      }
      if (token < Tile::kTokens) {
        job.slots[token] = slot;
        job.largest[0][token] = job.largest[1][token] = 0;
        copy_or_one(job.routing_weights + token, routing_weights, slot);
      }
      if (thread == 0) job.tokens = tokens, job.first_row = first_row;
    });
  }

  // A stage that has only one chunk left takes it twice. The second meets zeros, and so must be finite.
  template <int kChunks>
  MQ_DEVICE void copy_panel(typename Shared::Stage& stage, u32 panel, const u8* codes, const u8* records, u32 chunk,
                            Barrier* filled) const {
    const auto copy_two = [&](u8* to, const u8* from, u32 bytes) {
      if (kChunks == 2) return copy_bulk(to, from, 2 * bytes, filled);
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

  MQ_DEVICE void copy_activations(typename Shared::Stage& stage, const u32 (&rows)[kTurns], u32 chunk) const {
    const u32 token = thread_index() / 8, piece = thread_index() % 8;
    u8* to = stage.activations[0] + token * 128 + (piece ^ token % 8) * 16;
    unrolled<Shared::kSlabs>([&](auto slab) {
      constexpr int kSlab = decltype(slab)::kValue;
      const int column = (chunk / 2 * Shared::kSlabs + kSlab) * 64 + piece * 8 - input_.lead;
      const u32 row_limit = static_cast<u32>(column) < input_.columns ? kNoRow : 0;  // padding meets zeros
      unrolled<kTurns>([&](auto turn) {
        constexpr int kTurn = decltype(turn)::kValue, kOffset = (kSlab * Tile::kTokens + 16 * kTurn) * 128;
        copy_from_row_async<kOffset>(to, input_.x + column, rows[kTurn], input_.row_bytes, row_limit);
      });
    });
  }

  Shared& ring_;
  const Weights& weights_;
  const Input& input_;
  typename Queue<Tile::kStages>::Cursor stage_;
  Queue<2>::Cursor job_;
};

}  // namespace mq
