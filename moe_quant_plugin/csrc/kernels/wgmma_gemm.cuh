// Hopper's persistent, warp-specialized GEMM, made of a main loop, a weight format, a tile, a scheduler and an
// epilogue. The main loop is on wgmma or, for experts with few tokens, on mma.sync.
//
// The first warpgroup runs the scheduler and loads. The others multiply, and run the epilogue from their registers
// while the next work tile's operands arrive.
#pragma once
#include "dequant/fp4_as_fp8.cuh"
#include "dequant/fp8_as_fp8.cuh"
#include "dequant/int4_as_fp8.cuh"
#include "dequant/int4_as_int8.cuh"
#include "dequant/int4_by_fma.cuh"
#include "dequant/int8_as_int8.cuh"
#include "epilogue/activate_quant.cuh"
#include "epilogue/combine.cuh"
#include "epilogue/rs_results.cuh"
#include "epilogue/ss_results.cuh"
#include "epilogue/store.cuh"
#include "mainloop/sm90/mma_sync_mainloop.cuh"
#include "mainloop/sm90/producer.cuh"
#include "mainloop/sm90/rs_mainloop.cuh"
#include "mainloop/sm90/ss_mainloop.cuh"
#include "ptx/pdl.cuh"
#include "scheduler/contiguous.cuh"
#include "scheduler/dense.cuh"
#include "scheduler/indexed.cuh"
#include "scheduler/masked.cuh"
#include "scheduler/split_k.cuh"
#include "scheduler/tile_scheduler.cuh"

namespace mq {

// Appends the activations' tensor map to a kernel's parameters, if it loads them by TMA.
template <class Base, bool kUsesTma>
struct WithTensorMap : Base {
  int input_rows;
  u8 padding[60 - sizeof(Base) % 64];  // explicit, since the host build's TensorMap has no 64-byte alignment
  TensorMap tensor_map;

  MQ_DEVICE TmaInput tma_input() const { return {&tensor_map, input_rows}; }
};

template <class Base>
struct WithTensorMap<Base, false> : Base {
  MQ_DEVICE TmaInput tma_input() const { return {}; }
};

template <template <class, class, bool> class MainloopOf, class Format, class Tile,
          template <int, int> class SchedulerOf, class Epilogue, RoutingState kRouting>
struct WgmmaGemm {
  using Scheduler = SchedulerOf<Tile::kBlockM, Tile::kProducers>;
  static constexpr bool kUsesTma = Scheduler::kRowsAreConsecutive;  // for the activations; the weights always do
  using Smem = SharedStorage<Format, Tile>;
  using Mainloop = MainloopOf<Format, Tile, /*kIsGathered=*/!kUsesTma>;
  using Loader = Producer<Format, Tile, Scheduler>;
  using Params = WithTensorMap<GemmParams<Scheduler, Epilogue>, kUsesTma>;
  static constexpr int kThreads = Tile::kProducers + Tile::kConsumers, kSmemBytes = sizeof(Smem);
  static constexpr bool kSchedulesEarly = kMayScheduleBeforePdlWait<Scheduler, kRouting>;
  // The two sides of overlapping GEMMs, as scheduler/work_tile.cuh describes them.
  static constexpr bool kOverlaps = Loader::kOverlaps;
  static constexpr bool kPublishes = kOverlaps && !kSchedulesEarly, kWaitsLate = kOverlaps && kSchedulesEarly;
  static_assert(kSmemBytes <= 227 * 1024, "Hopper's shared memory");

  static MQ_DEVICE void run(const Params& params) {
    Smem& smem = *reinterpret_cast<Smem*>(dynamic_smem());
    if (kUsesTma && thread_index() == 0) prefetch_tensor_map(*params.tma_input().map);
    smem.init(Loader::kArrivals);
    if constexpr (kSchedulesEarly && Scheduler::kHasCheapFirstTile) prefetch_first_tile(params);
    if constexpr (!kWaitsLate) pdl_wait();
    if constexpr (!kOverlaps) pdl_launch_dependents();
    if (shfl(thread_index(), 0) < Tile::kProducers) {
      setmaxnreg_dec<Tile::kProducerRegisters>();
      produce(params, smem);
    } else {
      setmaxnreg_inc<Tile::kConsumerRegisters>();
      consume(params, smem);
    }
  }

 private:
  using Tiles = TileScheduler<Scheduler, Params, Tile, kRouting>;

  static MQ_DEVICE void prefetch_first_tile(const Params& params) {
    if (thread_index() >= Tile::kProducers) return;
    const Tiles tiles(params);
    if (block_x() >= tiles.count()) return;
    tiles.for_each_tile_at(block_x(), [&](u32 n_block, const WorkTile& tile, auto) {
      constexpr int kTilesN = Tile::kBlockN / 16;
      prefetch_weights<Format, kTilesN, Tile::kProducers>(
          params.weights, tile.expert, n_block * kTilesN,
          tile.chunks.cut_at(tile.chunks.first + params.prefetch_chunks), weights_policy<Tile>());
    });
  }

  static MQ_DEVICE void produce(const Params& params, Smem& smem) {
    Loader loader(smem, params.weights, params.input, params.tma_input());
    bool must_wait = kWaitsLate;
    const auto wait_once = [&] {
      if (!must_wait) return;
      pdl_wait();
      pdl_launch_dependents();
      must_wait = false;
    };
    Tiles(params).for_each_own_tile(smem.fetched_indices, [&](u32 n_block, const WorkTile& tile, auto slot_of) {
      if (!tile.is_early) wait_once();
      loader.template load_tile<Epilogue::kGated>(tile, n_block, slot_of, Epilogue::routing_weights(params.epilogue));
    });
    wait_once();
    loader.finish();
  }

  // Adds up the accumulators of the warpgroups that shared K, into those of the one with k_part 0. The order is that of
  // the parts and not of the warpgroups, so it does not depend on which tiles the block had before.
  template <int kAccums>
  static MQ_DEVICE void reduce_over_k(float (&accum)[Tile::kWarpTilesN][kAccums], u32 k_part, Quad* buffer) {
    constexpr int kQuads = Tile::kWarpTilesN * kAccums / 4, kGroupThreads = 128 * Tile::kWarpgroupsN;
    const auto for_each_accumulator = [&](u32 part, auto visit) {
#pragma unroll
      for (int i = 0; i < 4 * kQuads; ++i) {
        Quad& quad = buffer[((part - 1) * kQuads + i / 4) * kGroupThreads + Tile::index_in_k_group(thread_index())];
        visit(accum[i / kAccums][i % kAccums], quad.at[i % 4]);
      }
    };
    named_barrier_sync<Tile::kConsumers>();  // the buffer has been read for the previous work tile
    if (k_part > 0) for_each_accumulator(k_part, [](float own, float& passed) { passed = own; });
    named_barrier_sync<Tile::kConsumers>();
    if (k_part > 0) return;
#pragma unroll 1
    for (u32 other = 1; other < Tile::kWarpgroupsK; ++other) {
      for_each_accumulator(other, [](float& own, float passed) { own += passed; });
    }
  }

  template <int kMmas, int kAccums>
  static MQ_DEVICE auto results_of(float (&accum)[kMmas][kAccums], typename Smem::TileInfo& info) {
    if constexpr (Tile::kIsSs) {
      return SsResults<Format, Tile, kMmas>(accum, info);
    } else {
      return RsResults<Format, Tile, 2 * kAccums>(accum, info);
    }
  }

  static MQ_DEVICE void consume(const Params& params, Smem& smem) {
    Mainloop mainloop(smem);
    bool must_publish = kPublishes;
#pragma unroll 1
    for (u32 done = 0;; ++done) {
      const PipelineState<2> state = {done % 2, done / 2 % 2};
      smem.tile_pipeline.consumer_wait(state);
      auto& info = smem.tiles[state.index];
      const int valid_m = shfl(info.valid_m, 0);
      if (must_publish && !shfl(info.is_early, 0)) {  // so this block has stored all its early tiles
        pdl_publish<Tile::kConsumers>();
        must_publish = false;
      }
      if (valid_m == 0) return;
      mainloop.run(valid_m, shfl(info.stages, 0), [&](auto& accum, u32 k_part) {
        if constexpr (Tile::kWarpgroupsK > 1) reduce_over_k(accum, k_part, smem.k_reduction);
        if (k_part > 0) return;
        auto results = results_of(accum, info);
        Epilogue::template finish<Epilogue>(params.epilogue, results, params.weights.n);
      });
      smem.tile_pipeline.consumer_release(state.index);
    }
  }
};

}  // namespace mq
