// The order in which WgmmaGemm's persistent blocks take work tiles.
//
// Tile indices are rasterized in bands of M blocks, with M varying fastest, so that the blocks which run together share
// both operands in L2. That works only while they keep in step. Routed experts' tiles differ in length, so there the
// schedule is dynamic: a block fetches its next index from a global counter. No result depends on who takes a tile.
#pragma once
#include "mainloop/operands.cuh"

namespace mq {

template <class Scheduler, class Params, class Tile, RoutingState kRouting>
class TileScheduler {
  // M blocks in a band. With a prime, a static schedule seldom gives one block the same M block in every band, so full
  // and partial tiles spread evenly.
  // Experts with few tokens share nothing between M blocks, so they go in order, and the first are finished soonest.
  static constexpr u32 kBand = Tile::kIsMmaSync ? 1 : 13;
  // A small tile is too short to hide the atomic's latency, so it fetches the next index before it starts. Large tiles
  // keep in step better if they fetch afterwards.
  static constexpr bool kFetchesAhead = Tile::kBlockM <= 64;
  // If the last wave would leave half of the blocks idle, each of its tiles is halved along M, and takes two indices.
  static constexpr bool kHalvesLastWave = Scheduler::kMayHalveTiles && Tile::kStepM == 64 && Tile::kBlockM == 128;
  static constexpr int kProducerBarrier = 2;  // the consumers use barrier 1

 public:
  MQ_DEVICE explicit TileScheduler(const Params& params)
      : params_(params), m_blocks_(Scheduler::count_m_blocks(params.scheduler)) {
    const u32 last_wave = m_blocks_ * params.n_blocks % grid_x();
    if (kHalvesLastWave && 2 * last_wave <= grid_x()) halved_ = last_wave;
  }

  MQ_DEVICE u32 count() const { return m_blocks_ * params_.n_blocks + halved_; }

  // Calls visit(n_block, WorkTile, slot_of) for the work tiles of one index. A scheduler may find none, or several.
  template <class Visit>
  MQ_DEVICE void for_each_tile_at(u32 index, Visit visit) const {
    const u32 whole_tiles = count() - 2 * halved_;
    const bool is_half = kHalvesLastWave && index >= whole_tiles;
    const int skipped = is_half ? (index - whole_tiles) % 2 * Tile::kStepM : 0;
    if (is_half) index = whole_tiles + (index - whole_tiles) / 2;

    const u32 band_size = kBand * params_.n_blocks, first = index / band_size * kBand, in_band = index % band_size;
    const u32 height = m_blocks_ - first < kBand ? m_blocks_ - first : kBand;
    Scheduler::for_each_tile(params_.scheduler, first + in_band % height, [&](WorkTile tile, auto slot_of) {
      tile.chunks = tile.chunks.cut_at(params_.weights.chunks);
      if constexpr (Scheduler::kOverlapsGemms) {  // by whole bands, so that no early tile follows a late one
        tile.is_early = first + kBand <= Scheduler::count_early(params_.scheduler, m_blocks_);
      }
      if constexpr (kHalvesLastWave) {
        tile.first_row += skipped, tile.valid_m -= skipped;
        if (is_half && tile.valid_m > Tile::kStepM) tile.valid_m = Tile::kStepM;
        const auto slot_of_half = [&](int token) { return token < tile.valid_m ? slot_of(skipped + token) : -1; };
        if (tile.valid_m > 0) visit(in_band / height, tile, slot_of_half);
      } else {
        visit(in_band / height, tile, slot_of);
      }
    });
  }

  // The same for all of this block's indices. All producer threads call this together. Thread 0 passes each index that
  // it fetches through `fetched`, whose two entries alternate so that one barrier a tile is enough.
  template <class Visit>
  MQ_DEVICE void for_each_own_tile(u32 (&fetched)[2], Visit visit) const {
#pragma unroll 1
    for (u32 index = block_x(), parity = 0; index < count(); parity ^= 1) {
      if constexpr (Scheduler::kIsDynamic) {
        const auto fetch = [&] {
          return thread_index() == 0 ? atomic_increment(Scheduler::tile_counter(params_.scheduler, kRouting)) : 0;
        };
        const u32 ahead = kFetchesAhead ? fetch() : 0;
        for_each_tile_at(index, visit);
        const u32 next = kFetchesAhead ? ahead : fetch();
        if (thread_index() == 0) fetched[parity] = next;
        named_barrier_sync<Tile::kProducers, kProducerBarrier>();
        index = grid_x() + shfl(fetched[parity], 0);
      } else {
        for_each_tile_at(index, visit);
        index += grid_x();
      }
    }
  }

 private:
  const Params& params_;
  u32 m_blocks_;
  u32 halved_ = 0;  // how many tiles are halved
};

}  // namespace mq
