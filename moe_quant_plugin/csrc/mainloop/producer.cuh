// The warpgroup that fills the ring. Weights come by bulk copies, and so do activations if kIsMapped. Otherwise their
// rows may lie anywhere, and come in 16-byte pieces, which slows the tensor cores by a few percent.
#pragma once
#include "mainloop/operands.cuh"
#include "mainloop/ring.cuh"

namespace mq {

// A tile of the map has as many rows as the GEMM's has tokens, or `count` if that is less.
struct MappedRows {
  const RowMap* map;
  int count;
};

template <class Format, class Tile, bool kIsMapped>
class Producer {
  using Shared = Ring<Format, Tile>;
  static constexpr int kTeams = Tile::kTeams;
  static constexpr int kAbreast = Tile::kTeamThreads / 8;  // eight threads take a token's 128 bytes
  static constexpr int kTurns = Tile::kTokens / kAbreast;
  static constexpr int kWarpPanels = kMax<Tile::kPanels / (Tile::kTeamThreads / 32), 1>;
  static constexpr u32 kNoRow = ~0u;
  static constexpr bool kCopiesPieces = !kIsMapped || Format::kScalesTokens;

 public:
  static constexpr u32 kArrivals = kCopiesPieces * Tile::kTeamThreads + Tile::kPanels / kWarpPanels;  // for a stage

  MQ_DEVICE Producer(Shared& ring, const Weights& weights, const Input& input, MappedRows mapped)
      : ring_(ring), weights_(weights), input_(input), mapped_(mapped) {}

  // Queues a block of outputs, then its operands. `slot_of` gives a slot, or -1, for any of the tile's tokens.
  template <bool kGated, class SlotOf>
  MQ_DEVICE void feed(Run run, int row_block, SlotOf slot_of, const float* routing_weights) {
    // A copy that reaches past the matrix is slow. So the last tile starts early, and its first rows get no slot.
    const int beyond = kIsMapped ? run.first_token + tile_rows() - mapped_.count : 0, unused = beyond > 0 ? beyond : 0;
    run.first_token -= unused, run.tokens += unused;
    const int slot = own_token() < Tile::kTokens && own_token() >= unused ? slot_of(own_token() - unused) : -1;
    u32 rows[kTurns];
    if constexpr (!kIsMapped) {
      const u32 row = slot < 0 ? kNoRow : input_.row_of(slot);
#pragma unroll
      for (int turn = 0; turn < kTurns; ++turn) rows[turn] = from_lane(row, thread_index() / 8 * 8 + turn);
    }
    describe<kGated>(run, row_block * Tile::kRows, slot, routing_weights);

    const u32 warp = from_lane(thread_index() / 32, 0), panel = warp % (Tile::kTeamThreads / 32) * kWarpPanels;
    if (!kCopiesPieces && panel >= Tile::kPanels) return;  // nothing to copy, and not among kArrivals
    const u32 first = stage_.template distance_to<kTeams>(warp / (Tile::kTeamThreads / 32));
    const u8 *codes[kWarpPanels], *records[kWarpPanels];
#pragma unroll
    for (int i = 0; i < kWarpPanels; ++i) {
      codes[i] = weights_.first_codes<Format>(run.expert, 4 * (row_block * Tile::kPanels + panel + i));
      records[i] = weights_.first_record<Format>(run.expert, 4 * (row_block * Tile::kPanels + panel + i));
    }
    int chunk = run.span.first + 2 * first;
    const float* token_scale = nullptr;
    if (Format::kScalesTokens && slot >= 0) {
      token_scale = input_.first_scale(slot) + static_cast<u64>(chunk / 2) * input_.scale_block_stride;
    }
    auto at = stage_;
    at.advance(first);
    const auto fill = [&](auto chunks) {
      ring_.stage_queue.wait_until_emptied(at);
      auto& stage = ring_.stages[at.index];
      Barrier* filled = ring_.stage_queue.filled + at.index;
      if (panel < Tile::kPanels && is_elected()) {
        const u32 tile_bytes = kIsMapped && panel == 0 ? Shared::kSlabs * 128 * tile_rows() : 0;
        arrive_expecting(filled, kWarpPanels * (Shared::kCodeBytes + Shared::kRecordBytes) + tile_bytes);
#pragma unroll
        for (int i = 0; i < kWarpPanels; ++i) {
          copy_panel<decltype(chunks)::kValue>(stage, panel + i, codes[i], records[i], chunk, filled);
        }
        if (tile_bytes) copy_tiles(stage, run.first_token, chunk, filled);
      }
      if constexpr (!kIsMapped) {
        copy_activations<0>(stage, rows, chunk);
        if (run.tokens > Tile::kTokens / 2) copy_activations<1>(stage, rows, chunk);
      }
      if (token_scale) {
        copy_float_async(stage.token_scales + Shared::scale_position(own_token()), token_scale);
        token_scale += u64{kTeams} * input_.scale_block_stride;
      }
      if constexpr (kCopiesPieces) arrive_after_copies(filled);
      at.advance(kTeams);
    };
#pragma unroll 1
    for (; chunk + 1 < run.span.end; chunk += 2 * kTeams) fill(Constant<2>{});
    if (chunk < run.span.end) fill(Constant<1>{});
    if constexpr (kTeams == 1) {
      stage_ = at;  // the same as below, but cheaper
    } else {
      stage_.skip(run.span.stages());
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
  // Eight neighbouring threads copy the same tokens, one in each turn. Each of them looks after one of those.
  static MQ_DEVICE u32 own_token() { return thread_index() % 8 * kAbreast + thread_index() / 8 % kAbreast; }

  MQ_DEVICE int tile_rows() const { return mapped_.count < Tile::kTokens ? mapped_.count : Tile::kTokens; }

  template <class Write>
  MQ_DEVICE void post(Write write) {
    ring_.job_queue.wait_until_emptied(job_);
    write(ring_.jobs[job_.index]);
    arrive_after_copies(ring_.job_queue.filled + job_.index);
    arrive_at(ring_.job_queue.filled + job_.index);
    job_.advance();
  }

  template <bool kGated>
  MQ_DEVICE void describe(const Run& run, int first_row, int slot, const float* routing_weights) {
    const auto copy_or_one = [](float* to, const float* from, i64 index) {
      if (from && index >= 0) return copy_float_async(to, from + index);
      *to = 1.0f;
    };
    post([&](auto& job) {
      const u32 thread = thread_index(), token = own_token();
#pragma unroll 1
      for (u32 i = thread; i < Tile::kRows; i += Tile::kProducers) {
        const i64 row = weights_.stored_row<kGated>(run.expert, first_row + i);
        copy_or_one(job.scales + i, weights_.row_scales, row);
        job.biases[i] = run.span.first == 0 ? weights_.bias_of<typename Format::Activation>(row) : 0.0f;
      }
      if (thread < Tile::kTeamThreads && token < Tile::kTokens) {
        job.slots[token] = slot;
        if constexpr (Format::kScalesResults) {
          copy_or_one(job.result_scales + token, input_.scales, slot < 0 ? -1 : i64{input_.row_of(slot)});
        } else {
          job.largest[0][token] = job.largest[1][token] = 0;
        }
        copy_or_one(job.routing_weights + token, routing_weights, slot);
      }
      if (thread == 0) job.tokens = run.tokens, job.first_row = first_row, job.stages = run.span.stages();
    });
  }

  // A stage that has only one chunk left takes it twice. The second meets zeros, and so must be finite.
  template <int kChunks>
  MQ_DEVICE void copy_panel(typename Shared::Stage& stage, u32 panel, const u8* codes, const u8* records, u32 chunk,
                            Barrier* filled) const {
    const auto copy_two = [&](u8* to, u32 distance, const u8* from, u32 bytes) {
      if (kChunks == 2 && distance == bytes) return copy_bulk(to, from, 2 * bytes, filled);
      copy_bulk(to, from, bytes, filled);
      copy_bulk(to + distance, from + (kChunks - 1) * bytes, bytes, filled);
    };
    constexpr u32 kBytes = 4 * Format::kTileBytes;
    copy_two(stage.codes + Shared::codes_at(panel, 0), Shared::codes_at(0, 1), codes + chunk * kBytes, kBytes);
    if constexpr (Shared::kRecordBytes > 0) {
      u8* to = stage.records + panel * Shared::kRecordBytes;
      const u8* from = records + weights_.record_of<Format>(chunk) * 4 * Format::kRecordBytes;
      if constexpr (Shared::kRecords == 1) {
        copy_bulk(to, from, Shared::kRecordBytes, filled);
      } else {
        copy_two(to, 4 * Format::kRecordBytes, from, 4 * Format::kRecordBytes);
      }
    }
  }

  MQ_DEVICE int first_column(u32 chunk, int slab) const {
    return (chunk / 2 * Shared::kSlabs + slab) * 64 - input_.lead;
  }

  MQ_DEVICE void copy_tiles(typename Shared::Stage& stage, int first_token, u32 chunk, Barrier* filled) const {
#pragma unroll
    for (int slab = 0; slab < Shared::kSlabs; ++slab) {
      copy_tile(stage.activations[slab], *mapped_.map, first_token, first_column(chunk, slab), filled);
    }
  }

  // Copies for half of the tile's tokens. A short run skips the second half, whose stale rows reach no token's sums.
  template <int kHalf>
  MQ_DEVICE void copy_activations(typename Shared::Stage& stage, const u32 (&rows)[kTurns], u32 chunk) const {
    const u32 token = thread_index() / 8 % kAbreast, piece = thread_index() % 8;
    const auto place = [&](u32 token) { return stage.activations[0] + token * 128 + (piece ^ token % 8) * 16; };
    u8* const to[2] = {place(token), place(token + kAbreast)};  // two turns later, the permutation is the same again
    unrolled<Shared::kSlabs>([&](auto slab) {
      constexpr int kSlab = decltype(slab)::kValue;
      const int column = first_column(chunk, kSlab) + piece * 8;
      const u32 row_limit = static_cast<u32>(column) < input_.columns ? kNoRow : 0;  // padding meets zeros
      unrolled<kTurns / 2>([&](auto turn) {
        constexpr int kTurn = kHalf * kTurns / 2 + decltype(turn)::kValue, kOdd = kAbreast % 8 ? kTurn % 2 : 0;
        constexpr int kOffset = (kSlab * Tile::kTokens + kAbreast * (kTurn - kOdd)) * 128;
        copy_from_row_async<kOffset>(to[kOdd], input_.x + column, rows[kTurn], input_.row_bytes, row_limit);
      });
    });
  }

  Shared& ring_;
  const Weights& weights_;
  const Input& input_;
  MappedRows mapped_;
  typename Queue<Tile::kStages>::Cursor stage_;
  Queue<2>::Cursor job_;
};

}  // namespace mq
