// The producer warpgroup, which fills both pipelines for the main loops of this folder.
//
// Weights come by TMA, and so do the activations if kUsesTma. Routed tokens are not consecutive rows, so those are
// gathered by cp.async, which slows the tensor cores by a few percent.
#pragma once
#include "mainloop/operands.cuh"
#include "mainloop/sm90/shared_storage.cuh"
#include "ptx/tma.cuh"

namespace mq {

// The activations as TMA sees them. The map's box has Tile::kBoxM rows, or `rows` if that is less.
struct TmaInput {
  const TensorMap* map;
  int rows;
};

template <class Format, class Tile, class Scheduler>
class Producer {
  static constexpr bool kUsesTma = Scheduler::kRowsAreConsecutive;
  using Smem = SharedStorage<Format, Tile>;
  static constexpr int kTeams = Tile::kTeams;
  static constexpr int kTokensAtOnce = Tile::kTeamThreads / 8;  // eight threads gather a token's 128 bytes
  static constexpr int kPasses = Tile::kBlockM / kTokensAtOnce;
  static constexpr int kOwnTokens = kMax<Tile::kBlockM / Tile::kTeamThreads, 1>;
  static constexpr int kWarpPanels = kMax<Tile::kPanels / (Tile::kTeamThreads / 32), 1>;
  static constexpr u32 kNoRow = ~0u;
  static constexpr bool kUsesCpAsync = !kUsesTma || Format::kHasBlockScales;

  static_assert(Tile::kTeamThreads % 32 == 0, "a team has whole warps");
  static_assert(kUsesTma || kOwnTokens == 1, "a thread has registers for the rows of only 128 gathered tokens");
  static_assert(kUsesTma || (Tile::kBlockM % kTokensAtOnce == 0 && kPasses % 2 == 0), "a tile is gathered in halves");
  static_assert(Tile::kPanels % kWarpPanels == 0, "the warps that load weights get equal shares");

 public:
  // As scheduler/work_tile.cuh describes. With 8-bit activations, the host makes every M block late.
  static constexpr bool kOverlaps = Scheduler::kOverlapsGemms && Format::kMmaK == 16;

  // At a stage's full barrier: every thread of the team for its cp.async, and one thread of each warp that issues TMA.
  static constexpr u32 kArrivals = kUsesCpAsync * Tile::kTeamThreads + Tile::kPanels / kWarpPanels;

  MQ_DEVICE Producer(Smem& smem, const Weights& weights, const Input& input, TmaInput tma)
      : smem_(smem), weights_(weights), input_(input), tma_(tma) {}

  // Publishes a work tile, then loads all its stages. `slot_of` gives a slot, or -1, for any token below kBlockM.
  template <bool kGated, class SlotOf>
  MQ_DEVICE void load_tile(WorkTile tile, int n_block, SlotOf slot_of, const float* routing_weights) {
    const Boxes boxes = place_boxes(tile);
    tile.valid_m += boxes.moved;
    Token tokens[kOwnTokens];
#pragma unroll
    for (int i = 0; i < kOwnTokens; ++i) {
      const int place = own_place(i), token = boxes.token_at(place);
      const int slot = place < Tile::kBlockM && !boxes.is_gained(place) ? slot_of(token) : -1;
      tokens[i] = {slot, slot < 0 ? kNoRow : kUsesTma ? tile.first_row + token : input_.row_of(slot)};
    }
    u32 rows[kPasses];
    if constexpr (!kUsesTma) {
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) rows[pass] = shfl(tokens[0].row, thread_index() / 8 * 8 + pass);
    }
    publish_tile<kGated>(tile, n_block * Tile::kBlockN, tokens, routing_weights);

    // Find this team's first stage, and this warp's panels and box.
    const u32 warp = shfl(thread_index() / 32, 0), panel = warp % (Tile::kTeamThreads / 32) * kWarpPanels;
    if (!kUsesCpAsync && panel >= Tile::kPanels) return;  // this warp loads nothing, and is not among kArrivals
    const u32 first = stage_state_.template distance_to<kTeams>(warp / (Tile::kTeamThreads / 32));
    const u8 *codes[kWarpPanels], *records[kWarpPanels];
#pragma unroll
    for (int i = 0; i < kWarpPanels; ++i) {
      codes[i] = weights_.first_codes<Format>(tile.expert, 4 * (n_block * Tile::kPanels + panel + i));
      records[i] = weights_.first_record<Format>(tile.expert, 4 * (n_block * Tile::kPanels + panel + i));
    }
    int chunk = tile.chunks.first + 2 * first;
    const float* block_scales[kOwnTokens] = {};
#pragma unroll
    for (int i = 0; i < kOwnTokens; ++i) {
      if (!Format::kHasBlockScales || tokens[i].slot < 0) continue;
      block_scales[i] = input_.first_scale_of_row(tokens[i].row) + u64{chunk / 2u} * input_.scale_block_stride;
    }
    const int box = panel / kWarpPanels * Tile::kBoxM, box_row = tile.first_row + boxes.token_at(box);
    const u32 box_bytes = kUsesTma && box <= boxes.last ? Smem::kSlabs * 128 * box_rows() : 0;
    const auto policy = policy_for(tile);
    auto state = stage_state_;
    state.advance(first);

    const auto load_stage = [&](auto chunks) {
      smem_.stage_pipeline.producer_acquire(state);
      auto& stage = smem_.stages[state.index];
      Mbarrier* full = smem_.stage_pipeline.full + state.index;
      if (panel < Tile::kPanels && elect_one()) {
        mbarrier_arrive_expect_tx(full, kWarpPanels * (Smem::kCodeBytes + Smem::kRecordBytes) + box_bytes);
#pragma unroll
        for (int i = 0; i < kWarpPanels; ++i) {
          load_panel<decltype(chunks)::kValue>(stage, panel + i, codes[i], records[i], chunk, full, policy);
        }
        if (box_bytes) load_box(stage, box, box_row, chunk, full);
      }
      if constexpr (!kUsesTma) {
        gather_activations<0>(stage, rows, chunk);
        if (tile.valid_m > Tile::kBlockM / 2) gather_activations<1>(stage, rows, chunk);
      }
#pragma unroll
      for (int i = 0; i < kOwnTokens; ++i) {
        if (!block_scales[i]) continue;
        cp_async_float(stage.block_scales + Smem::scale_index(own_place(i)), block_scales[i]);
        block_scales[i] += u64{kTeams} * input_.scale_block_stride;
      }
      if constexpr (kUsesCpAsync) cp_async_mbarrier_arrive(full);
      state.advance(kTeams);
    };
#pragma unroll 1
    for (; chunk + 1 < tile.chunks.end; chunk += 2 * kTeams) load_stage(Constant<2>{});
    if (chunk < tile.chunks.end) load_stage(Constant<1>{});
    if constexpr (kTeams == 1) {
      stage_state_ = state;  // equal to the skip below, without its division
    } else {
      stage_state_.skip(tile.chunks.stages());
    }
  }

  // Tells the consumers to exit. A thread must not exit itself while its copies are pending.
  MQ_DEVICE void finish() {
    publish([](auto& info) {
      if (thread_index() == 0) {
        if constexpr (Scheduler::kOverlapsGemms) info.is_early = 0;
        info.valid_m = 0;
      }
    });
    cp_async_commit();
    cp_async_wait<0>();
  }

 private:
  // For routed experts, the sort knows whether another tile reads the same weights.
  static MQ_DEVICE auto policy_for(const WorkTile& tile) {
    if constexpr (Scheduler::kOverlapsGemms) {
      return l2_policy(/*evicts_first=*/shfl(tile.is_only_m_block, 0));
    } else {
      return weights_policy<Tile>();
    }
  }

  // A token that this thread looks after: it finds the slot, and loads the scales and the routing weight.
  struct Token {
    int slot;  // -1 if there is none
    u32 row;   // of the activations
  };

  // The place of such a token in a stage. Eight neighbouring threads gather the same tokens, one in each pass, and each
  // of the eight looks after one of those.
  static MQ_DEVICE u32 own_place(int own) {
    if constexpr (kUsesTma) return thread_index() % Tile::kTeamThreads + own * Tile::kTeamThreads;
    return thread_index() % 8 * kTokensAtOnce + thread_index() / 8 % kTokensAtOnce;
  }

  // TMA is several times slower on a box that reaches past the last row. So a work tile's last box is then moved back
  // to end there, and the rows that it gains at the front get no slot.
  struct Boxes {
    int last;   // the place where the last box begins
    int moved;  // by so many rows

    MQ_DEVICE int token_at(int place) const { return place < last ? place : place - moved; }
    MQ_DEVICE bool is_gained(int place) const { return place >= last && place < last + moved; }
  };

  MQ_DEVICE Boxes place_boxes(const WorkTile& tile) const {
    if constexpr (!kUsesTma) return {};
    const int last = Tile::kBoxM == Tile::kBlockM ? 0 : (tile.valid_m - 1) / Tile::kBoxM * Tile::kBoxM;
    const int beyond = tile.first_row + last + box_rows() - tma_.rows;
    return {last, beyond > 0 ? beyond : 0};
  }

  MQ_DEVICE int box_rows() const { return tma_.rows < Tile::kBoxM ? tma_.rows : Tile::kBoxM; }

  // Fills the next TileInfo by `write`, which may use both stores and cp.async.
  template <class Write>
  MQ_DEVICE void publish(Write write) {
    smem_.tile_pipeline.producer_acquire(tile_state_);
    write(smem_.tiles[tile_state_.index]);
    cp_async_mbarrier_arrive(smem_.tile_pipeline.full + tile_state_.index);
    mbarrier_arrive(smem_.tile_pipeline.full + tile_state_.index);
    tile_state_.advance();
  }

  template <bool kGated>
  MQ_DEVICE void publish_tile(const WorkTile& tile, int first_n_idx, const Token (&tokens)[kOwnTokens],
                              const float* routing_weights) {
    const auto copy_or_one = [](float* to, const float* from, i64 index) {
      if (from && index >= 0) return cp_async_float(to, from + index);
      *to = 1.0f;
    };
    publish([&](auto& info) {
      const u32 thread = thread_index();
#pragma unroll 1
      for (u32 i = thread; i < Tile::kBlockN; i += Tile::kProducers) {
        const i64 channel = weights_.channel<kGated>(tile.expert, first_n_idx + i);
        copy_or_one(info.scales + i, weights_.row_scales, channel);
        // With split-K, only the first part adds the bias.
        info.biases[i] = tile.chunks.first == 0 ? weights_.bias_of<typename Format::Activation>(channel) : 0.0f;
      }
#pragma unroll
      for (int i = 0; i < kOwnTokens; ++i) {
        const u32 place = own_place(i);
        if (thread >= Tile::kTeamThreads || place >= Tile::kBlockM) continue;
        const auto [slot, row] = tokens[i];
        info.slots[place] = Scheduler::kStoresSorted && slot >= 0 ? tile.first_row + place : slot;
        if constexpr (Format::kHasTokenScales) {
          copy_or_one(info.token_scales + place, input_.scales, slot < 0 ? -1 : i64{row});
        } else {
          info.amax[0][place] = info.amax[1][place] = 0;
        }
        copy_or_one(info.routing_weights + place, routing_weights, slot);
      }
      if (thread > 0) return;
      info.valid_m = tile.valid_m, info.first_n_idx = first_n_idx, info.stages = tile.chunks.stages();
      if constexpr (kOverlaps) info.is_early = tile.is_early;
    });
  }

  // If K ends after the stage's first chunk (kChunks is 1), that chunk is loaded twice. The second is multiplied by
  // zeros, but stale bytes there could dequantize to NaN.
  template <int kChunks, class Policy>
  MQ_DEVICE void load_panel(typename Smem::Stage& stage, u32 panel, const u8* codes, const u8* records, u32 chunk,
                            Mbarrier* full, Policy policy) const {
    const auto load_two = [&](u8* to, u32 stride, const u8* from, u32 bytes) {
      if (kChunks == 2 && stride == bytes) return tma_load_1d(to, from, 2 * bytes, full, policy);
      tma_load_1d(to, from, bytes, full, policy);
      tma_load_1d(to + stride, from + (kChunks - 1) * bytes, bytes, full, policy);
    };
    constexpr u32 kBytes = 4 * Format::kTileBytes;
    load_two(stage.codes + Smem::codes_offset(panel, 0), Smem::codes_offset(0, 1), codes + chunk * kBytes, kBytes);
    if constexpr (Smem::kRecordBytes > 0) {
      u8* to = stage.records + panel * Smem::kRecordBytes;
      const u8* from = records + weights_.record_of<Format>(chunk) * 4 * Format::kRecordBytes;
      if constexpr (Smem::kRecords == 1) {
        tma_load_1d(to, from, Smem::kRecordBytes, full, policy);
      } else {
        load_two(to, 4 * Format::kRecordBytes, from, 4 * Format::kRecordBytes);
      }
    }
  }

  MQ_DEVICE int first_column(u32 chunk, int slab) const { return (chunk / 2 * Smem::kSlabs + slab) * 64 - input_.lead; }

  MQ_DEVICE void load_box(typename Smem::Stage& stage, int place, int first_row, u32 chunk, Mbarrier* full) const {
#pragma unroll
    for (int slab = 0; slab < Smem::kSlabs; ++slab) {
      tma_load_2d(stage.activations[slab] + 128 * place, *tma_.map, first_row, first_column(chunk, slab), full);
    }
  }

  // Gathers half of the tile's tokens, with the swizzle that TMA would give them. A tile with few tokens skips the
  // second half: stale rows there reach only accumulators that have no slot.
  template <int kHalf>
  MQ_DEVICE void gather_activations(typename Smem::Stage& stage, const u32 (&rows)[kPasses], u32 chunk) const {
    const u32 token = thread_index() / 8 % kTokensAtOnce, vector = thread_index() % 8;
    const auto swizzled = [&](u32 token) { return stage.activations[0] + token * 128 + (vector ^ token % 8) * 16; };
    // The swizzle repeats every second pass at the latest, so two addresses and constant offsets serve all passes.
    u8* const to[2] = {swizzled(token), swizzled(token + kTokensAtOnce)};
    static_for<Smem::kSlabs>([&](auto slab) {
      constexpr int kSlab = decltype(slab)::kValue;
      const int column = first_column(chunk, kSlab) + vector * 8;
      // Columns outside the activations are filled with zeros, which cancel the weights' padding.
      const u32 row_limit = static_cast<u32>(column) < input_.columns ? kNoRow : 0;
      static_for<kPasses / 2>([&](auto pass) {
        constexpr int kPass = kHalf * kPasses / 2 + decltype(pass)::kValue, kOdd = kTokensAtOnce % 8 ? kPass % 2 : 0;
        constexpr int kOffset = (kSlab * Tile::kBlockM + kTokensAtOnce * (kPass - kOdd)) * 128;
        cp_async_row_zfill<kOffset>(to[kOdd], input_.x + column, rows[kPass], input_.row_bytes, row_limit);
      });
    });
  }

  Smem& smem_;
  const Weights& weights_;
  const Input& input_;
  TmaInput tma_;
  PipelineState<Tile::kStages> stage_state_;
  PipelineState<2> tile_state_;
};

}  // namespace mq
