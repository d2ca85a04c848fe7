// The mma.sync main loop for a few tokens. Weights go from global memory straight to the registers of the one warp that
// needs them, kStages stages ahead, so the warps never wait for each other's.
//
// Only the activations are shared. They lie in a slab with as many columns as fit: for a token or two, all of them.
#pragma once
#include "mainloop/warps.cuh"
#include "unrolled.cuh"

namespace mq {

template <class Format, class Tile>
class StreamLoop : public WarpSums<Format, Tile> {
  using Base = WarpSums<Format, Tile>;
  using Base::first_chunk, Base::kRowTiles, Base::kTokenTiles, Base::lane, Base::sums_;
  using Stage = typename Format::Stored[Tile::kWarpChunks][kRowTiles];
  static constexpr int kChunkBytes = 128, kPadding = 16;  // of a token; the padding spreads tokens over the banks
  static constexpr int kTokenThreads = Tile::kThreads / Tile::kTokens;
  static_assert(Tile::kTokenWarps == 1 && Format::kStepColumns == 16 && !Tile::kShortSums);

 public:
  static constexpr int kSharedBytes =
      Tile::kTokens * kPadding + kMax<32 * 1024, Tile::kTokens * Tile::kStageChunks * kChunkBytes>;

  class Loader {
   public:
    template <class SlotOf>
    MQ_DEVICE Loader(const Weights& weights, const Input& input, int expert, int first_tile, int tokens, SlotOf slot_of)
        : tokens(tokens),
          weights_(weights),
          input_(input),
          codes_(weights.first_codes<Format>(expert, first_tile + Base::first_tile()) +
                 first_chunk() * 4 * Format::kTileBytes + Format::codes_of(lane())),
          records_(weights.first_record<Format>(expert, first_tile + Base::first_tile()) +
                   Format::scales_of(lane())),
          record_stride_(weights.records_per_row > 1 ? 4 * Format::kRecordBytes : 0),
          row_(input.at(input.row_of(slot_of(own_token() < tokens ? own_token() : 0)), 0)) {}

    // Starts loading this warp's share of the next stage.
    MQ_DEVICE void fetch(Stage& stage) {
#pragma unroll
      for (int i = 0; i < Tile::kWarpChunks; ++i) {
        if (chunk_ + i >= weights_.chunks) break;
        const u8* record = records_ + u64{static_cast<u32>(chunk_ + i) / Format::kChunksPerRecord} * record_stride_;
#pragma unroll
        for (int r = 0; r < kRowTiles; ++r) {
          Format::fetch_codes(codes_ + (4 * i + r) * Format::kTileBytes, stage[i][r]);
          if (i % Format::kChunksPerRecord > 0 && Tile::kWarpChunks % Format::kChunksPerRecord == 0) continue;
          const u8* own = record + r * Format::kRecordBytes;
          Format::read_record(own, own + (Format::zeros_of(lane()) - Format::scales_of(lane())), stage[i][r]);
        }
      }
      chunk_ += Tile::kStageChunks;
      codes_ += Tile::kStageChunks * 4 * Format::kTileBytes;
    }

    // Starts copying the activations of up to `count` chunks from `first` on.
    MQ_DEVICE void fill(u8* slab, int first, int count) const {
      const int end = 64 * (first + count < weights_.chunks ? first + count : weights_.chunks) - input_.lead;
      const int piece = thread_index() % kTokenThreads;
      u8* to = slab + own_token() * (count * kChunkBytes + kPadding) + 16 * piece;
      if (own_token() < tokens) {
#pragma unroll 1
        for (int column = 64 * first + 8 * piece - input_.lead; column < end; column += 8 * kTokenThreads) {
          copy_async_or_zero(to, row_ + column, static_cast<u32>(column) < input_.columns);  // padding meets zeros
          to += 16 * kTokenThreads;
        }
      }
      commit_copies();
    }

    const int tokens;

   private:
    static MQ_DEVICE int own_token() { return thread_index() / kTokenThreads; }

    const Weights& weights_;
    const Input& input_;
    const u8* codes_;
    const u8* const records_;
    const u32 record_stride_;
    const u16* const row_;
    int chunk_ = first_chunk();
  };

  MQ_DEVICE explicit StreamLoop(u8* slab) : slab_(slab) {}

  MQ_DEVICE void start(Loader& loader) {
#pragma unroll
    for (int i = 0; i < Tile::kStages; ++i) loader.fetch(stages_[i]);
    // Fewer tokens leave room for more columns.
    constexpr int kLeast = (kSharedBytes / Tile::kTokens - kPadding) / kChunkBytes / Tile::kStageChunks;
    constexpr int kLeadingZeros = Tile::kTokens == 8 ? 29 : Tile::kTokens == 16 ? 28 : 27;
    slab_chunks_ = kLeast * Tile::kStageChunks << (count_leading_zeros(loader.tokens - 1) - kLeadingZeros);
    loader.fill(slab_, 0, slab_chunks_);
  }

  template <bool>
  MQ_DEVICE void run(Loader& loader, int chunks) {
    // This lane's place in each tile of tokens. The last token stands in for those that are missing.
    u32 places[kTokenTiles];
#pragma unroll
    for (int t = 0; t < kTokenTiles; ++t) {
      const int token = 8 * t + (Format::kIsDirect ? lane() / 4 : lane() % 8);
      const u32 row = (token < loader.tokens ? token : loader.tokens - 1) * (slab_chunks_ * kChunkBytes + kPadding);
      places[t] = row + first_chunk() * kChunkBytes + (Format::kIsDirect ? lane() % 4 * 32 : lane() / 8 * 16);
    }
    wait_copies<0>();
    sync_block();
    int first = 0, in_slab = 0;
#pragma unroll 1
    while (first < chunks) {
      unrolled<Tile::kStages>([&](auto index) {
        Stage& stage = stages_[decltype(index)::kValue];
        if (in_slab == slab_chunks_ && first < chunks) {
          sync_block();
          loader.fill(slab_, first, slab_chunks_);
          wait_copies<0>();
          sync_block();
          in_slab = 0;
        }
#pragma unroll
        for (int i = 0; i < Tile::kWarpChunks; ++i) {
          if (first + first_chunk() + i >= chunks) break;
          multiply(stage, i, slab_ + (in_slab + i) * kChunkBytes, places, loader.tokens);
        }
        loader.fetch(stage);
        first += Tile::kStageChunks, in_slab += Tile::kStageChunks;
      });
    }
  }

 private:
  MQ_DEVICE void multiply(const Stage& stage, int chunk, const u8* activations, const u32 (&places)[kTokenTiles],
                          int tokens) {
    typename Format::Fragment fragments[kRowTiles];
    u32 a[kRowTiles][4][4];
#pragma unroll
    for (int r = 0; r < kRowTiles; ++r) {
      auto stored = stage[chunk][r];
      if constexpr (Tile::kWarpChunks % Format::kChunksPerRecord == 0) {
        const auto& with_record = stage[chunk - chunk % Format::kChunksPerRecord][r];
        stored.scales = with_record.scales, stored.zeros = with_record.zeros;
      }
      fragments[r].prepare(stored);
#pragma unroll
      for (int step = 0; step < 4; ++step) fragments[r].decode(step, a[r][step]);
    }
#pragma unroll
    for (int t = 0; t < kTokenTiles; ++t) {
      if (t > 0 && 8 * t >= tokens) break;
      u32 b[2][4];
      if constexpr (Format::kIsDirect) {
        // Format::fetch_codes gave this lane 16 columns in a row, of which step s has pairs s and 4 + s.
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const auto pairs = reinterpret_cast<const Vector<u32, 4>*>(activations + places[t])[half];
#pragma unroll
          for (int step = 0; step < 4; ++step) b[step / 2][step % 2 * 2 + half] = pairs.at[step];
        }
      } else {
        load_matrices(b[0], activations + places[t]);
        load_matrices(b[1], activations + places[t] + 64);
      }
#pragma unroll
      for (int r = 0; r < kRowTiles; ++r) sums_.template add<false>(r, t, a[r], b, fragments[r], 0, {});
    }
  }

  u8* const slab_;
  int slab_chunks_;
  Stage stages_[Tile::kStages];
};

}  // namespace mq
