// A persistent GEMM on wgmma, made of a main loop, a weight format, a tile, a schedule and an epilogue.
//
// The first warpgroup walks the schedule and loads. The others multiply, and finish their sums straight from registers
// while the next block's operands arrive.
#pragma once
#include "decode/fp4_as_fp8.cuh"
#include "decode/fp8_as_fp8.cuh"
#include "decode/int4_as_int8.cuh"
#include "decode/int4_by_fma.cuh"
#include "epilogue/activate_to_fp8.cuh"
#include "epilogue/combine.cuh"
#include "epilogue/direct.cuh"
#include "epilogue/registers.cuh"
#include "epilogue/store.cuh"
#include "mainloop/direct.cuh"
#include "mainloop/producer.cuh"
#include "mainloop/wgmma.cuh"
#include "schedule/contiguous.cuh"
#include "schedule/dense.cuh"
#include "schedule/indexed.cuh"
#include "schedule/masked.cuh"
#include "schedule/split.cuh"
#include "schedule/turns.cuh"

namespace mq {

// The parameters of a kernel whose rows of activations are consecutive end with their map.
template <class Plain, bool kIsMapped>
struct WithRowMap : Plain {
  int rows;
  u8 padding[60 - sizeof(Plain) % 64];
  RowMap map;

  MQ_DEVICE MappedRows mapped_rows() const { return {&map, rows}; }
};

template <class Plain>
struct WithRowMap<Plain, false> : Plain {
  MQ_DEVICE MappedRows mapped_rows() const { return {}; }
};

template <template <class, class> class LoopOf, class Format, class Tile, template <int, int> class ScheduleOf,
          class Epilogue>
struct WgmmaGemm {
  using Schedule = ScheduleOf<Tile::kTokens, Tile::kProducers>;
  using Shared = Ring<Format, Tile>;
  using Loop = LoopOf<Format, Tile>;
  using Feeder = Producer<Format, Tile, Schedule::kRowsAreConsecutive>;
  using Params = WithRowMap<GemmParams<Schedule, Epilogue>, Schedule::kRowsAreConsecutive>;
  static constexpr int kThreads = Tile::kProducers + Tile::kConsumers, kSharedBytes = sizeof(Shared);

  static MQ_DEVICE void run(const Params& params) {
    Shared& ring = *reinterpret_cast<Shared*>(shared_memory());
    if (Schedule::kRowsAreConsecutive && thread_index() == 0) prefetch_map(*params.mapped_rows().map);
    ring.init(Feeder::kArrivals);
    if constexpr (Schedule::kIsKnownEarly && !Epilogue::kScheduleMustWait) prefetch_first_job(params);
    wait_for_previous_kernel();
    release_next_kernel();
    if (from_lane(thread_index(), 0) < Tile::kProducers) {
      shrink_registers<Tile::kProducerRegisters>();
      produce(params, ring);
    } else {
      grow_registers<Tile::kConsumerRegisters>();
      consume(params, ring);
    }
  }

 private:
  using Order = Turns<Schedule, Params, Tile>;

  static MQ_DEVICE void prefetch_first_job(const Params& params) {
    if (thread_index() >= Tile::kProducers) return;
    const Order turns(params);
    if (block_x() >= turns.count()) return;
    turns.each_job(block_x(), [&](u32 row_block, const Run& run, auto) {
      constexpr int kTiles = Tile::kRows / 16;
      prefetch_weights<Format, kTiles, Tile::kProducers>(params.weights, run.expert, row_block * kTiles,
                                                         run.span.cut_at(run.span.first + params.prefetch_chunks));
    });
  }

  static MQ_DEVICE void produce(const Params& params, Shared& ring) {
    Feeder producer(ring, params.weights, params.input, params.mapped_rows());
    Order(params).each_own_job(ring.drawn_turns, [&](u32 row_block, const Run& run, auto slot_of) {
      producer.template feed<Epilogue::kGated>(run, row_block, slot_of, Epilogue::routing_weights(params.epilogue));
    });
    producer.finish();
  }

  // The depth group with part 0 adds the others' sums to its own, in a fixed order.
  template <int kSums>
  static MQ_DEVICE void add_parts(float (&sums)[Tile::kWarpRowTiles][kSums], u32 part, Quad* shared) {
    constexpr int kQuads = Tile::kWarpRowTiles * kSums / 4, kMembers = 128 * Tile::kRowGroups;
    const auto each_sum = [&](u32 of_part, auto visit) {
#pragma unroll
      for (int i = 0; i < 4 * kQuads; ++i) {
        Quad& quad = shared[((of_part - 1) * kQuads + i / 4) * kMembers + Tile::member(thread_index())];
        visit(sums[i / kSums][i % kSums], quad.at[i % 4]);
      }
    };
    sync_some<Tile::kConsumers>();  // the last job's have been read
    if (part > 0) each_sum(part, [](float own, float& passed) { passed = own; });
    sync_some<Tile::kConsumers>();
    if (part > 0) return;
#pragma unroll 1
    for (u32 other = 1; other < Tile::kDepthGroups; ++other) {
      each_sum(other, [](float& own, float passed) { own += passed; });
    }
  }

  template <int kParts, int kSums>
  static MQ_DEVICE auto results_of(float (&sums)[kParts][kSums], typename Shared::Job& job) {
    if constexpr (Tile::kIsDirect) {
      return DirectResults<Format, Tile, kParts>(sums, job);
    } else {
      return RegisterResults<Format, Tile, 2 * kSums>(sums, job);
    }
  }

  static MQ_DEVICE void consume(const Params& params, Shared& ring) {
    Loop loop(ring);
#pragma unroll 1
    for (u32 done = 0;; ++done) {
      const Queue<2>::Cursor at = {done % 2, done / 2 % 2};
      ring.job_queue.wait_until_filled(at);
      auto& job = ring.jobs[at.index];
      const int tokens = from_lane(job.tokens, 0);
      if (tokens == 0) return;
      loop.run(tokens, from_lane(job.stages, 0), [&](auto& sums, u32 part) {
        if constexpr (Tile::kDepthGroups > 1) add_parts(sums, part, ring.partial_sums);
        if (part > 0) return;
        auto results = results_of(sums, job);
        Epilogue::template finish<Epilogue>(params.epilogue, results, params.weights.rows);
      });
      ring.job_queue.release(at.index);
    }
  }
};

}  // namespace mq
