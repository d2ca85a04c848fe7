// The skinny main loop, for up to eight tokens. It feeds mma.sync as the Marlin main loop does, but each warp has a
// cp.async pipeline of its own. So it has no block-wide barrier, and warps may even multiply by different matrices.
#pragma once
#include "mainloop/operands.cuh"
#include "mainloop/sm80/accumulators.cuh"
#include "ptx/copies.cuh"

namespace mq {

// A block computes kBlockM tokens by kBlockN rows of weights. Each of its warps takes all of those for a part of K,
// through kStages pipeline stages of 128 columns. kernels/mainloops/skinny.py lists the shapes in use.
template <int kBlockM_, int kBlockN_, int kWarps_, int kStages_>
struct SkinnyTile {
  static constexpr int kBlockM = kBlockM_, kBlockN = kBlockN_, kWarps = kWarps_, kStages = kStages_;
  static constexpr int kThreads = 32 * kWarps, kTilesN = kBlockN / 16;

  static_assert(8 % kBlockM == 0, "one MMA has all the tokens");
  static_assert(kBlockN == 16 || kBlockN == 32 || kBlockN == 64, "a block takes a panel, or part of one");
  static_assert(kHasCpAsync || kStages == 1, "Turing's copies are complete at once, so other warps must hide them");
};

template <class Format, class Tile>
class SkinnyMainloop {
  static constexpr int kTilesN = Tile::kTilesN, kRecords = 2 / Format::kChunksPerRecord;
  static constexpr int kCodeBytes = kTilesN * Format::kTileBytes;      // of one chunk
  static constexpr int kRecordBytes = kTilesN * Format::kRecordBytes;  // of one record
  static constexpr int kTokenPasses = (Tile::kBlockM + 1) / 2;         // half a warp copies a token's 128 columns

  // A stage holds activations [token][256 bytes] with the 128-byte swizzle, codes [chunk][tile] and records
  // [record][tile]. Padding in place of the swizzle would misalign the copies, which multiplies their L2 requests.
  static constexpr int kCodesOffset = 256 * Tile::kBlockM, kRecordsOffset = kCodesOffset + 2 * kCodeBytes;
  static constexpr int kStageBytes = (kRecordsOffset + kRecords * kRecordBytes + 127) / 128 * 128;
  static constexpr int kWarpBytes = Tile::kStages * kStageBytes;

 public:
  // A lane's results for its two rows of a tile. A block has kPairs for each token: pair 8 i + g is that of tile i.
  using Pair = Vector<float, 2>;
  static constexpr int kPairs = Tile::kBlockN / 2;
  static constexpr int kSmemBytes = Tile::kWarps * kWarpBytes;
  static_assert(Tile::kBlockM * sizeof(Pair) * kPairs <= kWarpBytes, "a warp's results overwrite its own stages");

  // This warp takes part `part` of `parts` of K: the stages whose index has that remainder.
  MQ_DEVICE SkinnyMainloop(const Weights& weights, const Input& input, int first_tile, u32 part, u32 parts)
      : weights_(weights), input_(input), first_tile_(first_tile), first_chunk_(2 * part), step_(2 * parts) {}

  static MQ_DEVICE u32 warp() { return shfl(thread_index() / 32, 0); }
  static MQ_DEVICE u32 lane() { return thread_index() % 32; }

  MQ_DEVICE void set_expert(int expert) {
    codes_ = weights_.first_codes<Format>(expert, first_tile_) + 16 * lane();
    records_ = weights_.first_record<Format>(expert, first_tile_) + 16 * lane();
  }

  // `slot_of(token)` is called only for the first `valid_m` tokens. The other rows of a stage are never written.
  template <class SlotOf>
  MQ_DEVICE void set_tokens(int valid_m, SlotOf slot_of) {
#pragma unroll
    for (int pass = 0; pass < kTokenPasses; ++pass) {
      const int token = 2 * pass + lane() / 16;
      rows_[pass] = token < valid_m ? input_.at(input_.row_of(slot_of(token)), first_column()) : nullptr;
    }
  }

  // The prologue is these two for every stage, in the stages' order. The second closes a cp.async group.
  MQ_DEVICE void start_weights(int index) const { load_weights(index, first_chunk_ + index * step_); }
  MQ_DEVICE void start_tokens(int index) const { load_tokens(index, first_chunk_ + index * step_); }

  MQ_DEVICE void run() {
    int index = 0;
#pragma unroll 1
    for (int chunk = first_chunk_; chunk < weights_.chunks; chunk += step_) {
      if constexpr (kHasCpAsync) cp_async_wait<Tile::kStages - 1>();
      sync_warp();  // all lanes' copies to this stage are complete
      multiply(stages_ + index * kStageBytes);
      sync_warp();  // and all lanes have read it
      load_weights(index, chunk + Tile::kStages * step_);
      load_tokens(index, chunk + Tile::kStages * step_);
      index = index + 1 == Tile::kStages ? 0 : index + 1;
    }
  }

  // Passes all warps' results through shared memory, each as adjust(tile, pair). For all threads of the block.
  template <class Adjust>
  MQ_DEVICE void collect(Adjust adjust) const {
#pragma unroll
    for (int i = 0; i < kMin<2, Tile::kBlockM>; ++i) {
#pragma unroll
      for (int tile = 0; tile < kTilesN; ++tile) {
        const u32 token = lane() % 4 * 2 + i;
        const Pair pair = adjust(tile, Pair{{accum_.at(tile, 0, i), accum_.at(tile, 0, i + 2)}});
        if (token < Tile::kBlockM) reinterpret_cast<Pair*>(stages_)[token * kPairs + 8 * tile + lane() / 4] = pair;
      }
    }
    sync_block();
  }

  // After `collect`, the sum over the warps. Its order is fixed, so results repeat.
  static MQ_DEVICE Pair total(u32 token, u32 pair) {
    Pair total = {};
#pragma unroll
    for (int warp = 0; warp < Tile::kWarps; ++warp) {
      const Pair more = reinterpret_cast<const Pair*>(dynamic_smem() + warp * kWarpBytes)[token * kPairs + pair];
      total.at[0] += more.at[0], total.at[1] += more.at[1];
    }
    return total;
  }

  MQ_DEVICE u32 n_idx_of_pair(u32 pair) const { return n_idx_of(first_tile_ + pair / 8, 4 * (pair % 8)); }

 private:
  MQ_DEVICE int first_column() const { return lane() % 16 * 8 - input_.lead; }

  // Both addresses include the lane's offset.
  template <int kBytes>
  static MQ_DEVICE void copy(u8* to, const u8* from) {
#pragma unroll
    for (int byte = 0; byte < kBytes; byte += 512) {
      if (byte + 512 <= kBytes || byte + 16 * lane() < kBytes) start_copy(to + byte, from + byte, evict_first());
    }
  }

  // If K ends after the stage's first chunk, that chunk is loaded twice. The second is multiplied by zeros, but stale
  // bytes there could dequantize to NaN.
  MQ_DEVICE void load_weights(int index, int first) const {
    if (first >= weights_.chunks) return;
    u8* own = copy_destination(stages_ + index * kStageBytes + 16 * lane(), evict_first());
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const u32 chunk = i && first + 1 < weights_.chunks ? first + 1 : first;
      copy<kCodeBytes>(own + kCodesOffset + i * kCodeBytes, codes_ + chunk * 4 * Format::kTileBytes);
      if (i >= kRecords) continue;
      const u32 record = weights_.record_of<Format>(chunk);
      copy<kRecordBytes>(own + kRecordsOffset + i * kRecordBytes, records_ + record * 4 * Format::kRecordBytes);
    }
  }

  // Columns outside the activations are filled with zeros, which cancel the weights' padding.
  MQ_DEVICE void load_tokens(int index, int chunk) const {
    const bool inside = static_cast<u32>(first_column() + 64 * chunk) < input_.columns;
#pragma unroll
    for (int pass = 0; pass < kTokenPasses; ++pass) {
      const u32 token = 2 * pass + lane() / 16;
      u8* to = stages_ + index * kStageBytes + 256 * token + 16 * (lane() % 16 ^ token);
      if (rows_[pass] && chunk < weights_.chunks) start_copy(to, rows_[pass] + 64 * chunk, inside);
    }
    if constexpr (kHasCpAsync) cp_async_commit();
  }

  MQ_DEVICE void multiply(const u8* stage) {
    const u32 token = lane() % Tile::kBlockM;  // the MMA's columns beyond kBlockM repeat the first ones
#pragma unroll
    for (int chunk = 0; chunk < 2; ++chunk) {
      typename Format::Fragment fragments[kTilesN];
#pragma unroll
      for (int n = 0; n < kTilesN; ++n) {
        fragments[n].prepare(offsets_.read(stage, chunk * kTilesN + n, chunk / Format::kChunksPerRecord * kTilesN + n));
      }
      accum_.multiply_chunk(fragments, [&](int, int half) {
        return stage + 256 * token + 128 * chunk + 16 * ((4 * half + lane() / 8) ^ token);
      });
    }
  }

  const Weights& weights_;
  const Input& input_;
  const int first_tile_, first_chunk_, step_;
  u8* const stages_ = dynamic_smem() + warp() * kWarpBytes;
  const typename Format::SmemOffsets offsets_ = {kCodesOffset, kRecordsOffset};
  const u8 *codes_, *records_;
  const u16* rows_[kTokenPasses];  // null for a token that the block does not have
  MarlinAccumulators<Format, kTilesN, 1> accum_;
};

}  // namespace mq
