// The GEMM on mma.sync, made of a weight format, a tile, a scheduler and an epilogue. Each block takes one M block and
// one N block, and several blocks share an SM.
#pragma once
#include "dequant/fp8_as_fp8.cuh"
#include "dequant/int4_as_int8.cuh"
#include "dequant/int4_by_fma.cuh"
#include "dequant/int8_as_int8.cuh"
#include "epilogue/activate_quant.cuh"
#include "epilogue/combine.cuh"
#include "epilogue/marlin_results.cuh"
#include "epilogue/store.cuh"
#include "mainloop/sm80/mainloop.cuh"
#include "ptx/pdl.cuh"
#include "scheduler/dense.cuh"
#include "scheduler/indexed.cuh"
#include "scheduler/masked.cuh"

namespace mq {

template <class Format, class Tile, template <int, int> class SchedulerOf, class Epilogue, RoutingState kRouting>
struct MarlinGemm {
  using Scheduler = SchedulerOf<Tile::kBlockM, Tile::kThreads>;
  using Mainloop = MarlinMainloop<Format, Tile>;
  using Results = MarlinResults<Format, Tile>;
  using Params = GemmParams<Scheduler, Epilogue>;

  // Shared memory: the pipeline's stages, which the accumulators later overwrite; the factors; the scheduler's.
  static constexpr int kFactorsOffset = kMax<Mainloop::kSmemBytes, sizeof(typename Results::SmemAccumulators)>;
  static constexpr int kSchedulerOffset = kFactorsOffset + sizeof(typename Results::Factors);
  static constexpr int kSmemBytes = kSchedulerOffset + Scheduler::kSmemBytes;
  static constexpr int kThreads = Tile::kThreads;
  static constexpr bool kSchedulesEarly = kMayScheduleBeforePdlWait<Scheduler, kRouting>;
  static_assert(kHasCpAsync || kSmemBytes <= 64 * 1024, "Turing's shared memory");
  static_assert(!kSame<typename Format::Operands, E5m2ByE4m3>, "mma_fp8 takes only E4M3 weights");

  static MQ_DEVICE void run(const Params& params) {
    u8* smem = dynamic_smem();
    const Weights& weights = params.weights;
    const int n_block = block_x() % params.n_blocks, first_tile = n_block * Tile::kTilesN;

    // Find the work and prefetch its weights, before the PDL wait if the routing allows that.
    if constexpr (!kSchedulesEarly) pdl_wait();
    const Scheduler work(params.scheduler, block_x() / params.n_blocks, smem + kSchedulerOffset);
    if (work.count > 0) {
      prefetch_weights<Format, Tile::kTilesN, kThreads>(weights, work.expert, first_tile, {0, params.prefetch_chunks},
                                                        weights_policy<Tile>());
    }
    // An early M block of the experts' second GEMM need not wait, since the first publishes its results.
    const bool publishes = !kSchedulesEarly && work.is_early;
    if (kSchedulesEarly && !work.is_early) pdl_wait();
    if (!publishes) pdl_launch_dependents();
    Epilogue::template begin<kThreads>(params.epilogue);

#pragma unroll 1
    for (int first = 0; first < work.count; first += Tile::kBlockM) {
      const int valid_m = work.count - first < Tile::kBlockM ? work.count - first : Tile::kBlockM;
      const auto slot_of = [&](int token) { return work.slot(first + token); };
      const auto new_loader = [&] {
        return typename Mainloop::Loader(weights, params.input, work.expert, first_tile, valid_m, slot_of);
      };
      if (first > 0) sync_block();  // the previous iteration's epilogue has finished with shared memory

      auto loader = new_loader();
      Mainloop mainloop(smem);
      Results results = {mainloop, *reinterpret_cast<typename Results::SmemAccumulators*>(smem),
                         *reinterpret_cast<typename Results::Factors*>(smem + kFactorsOffset), n_block, valid_m};
      mainloop.prologue(loader);
      results.template load_factors<Epilogue::kGated>(weights, params.input, work.expert,
                                                      Epilogue::routing_weights(params.epilogue), slot_of);
      mainloop.template run<Tile::kFp16Accum>(loader, weights.chunks);
      results.collect();
      Epilogue::template finish<Epilogue>(params.epilogue, results, weights.n);

      // If FP16 accumulators overflowed or underflowed, compute the tile again in FP32.
      if constexpr (Tile::kFp16Accum) {
        if (results.needs_fp32_retry()) {
          auto again = new_loader();
          mainloop.prologue(again);
          mainloop.template run<false>(again, weights.chunks);
          results.collect();
          Epilogue::template finish<Epilogue>(params.epilogue, results, weights.n);
        }
      }
      Epilogue::end(params.epilogue, results, work, weights.n);
      if constexpr (!Scheduler::kMayExceedBlockM) break;
    }
    if (publishes) pdl_publish<kThreads>();
  }
};

}  // namespace mq
