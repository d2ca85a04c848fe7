// A GEMM on mma.sync, made of a weight format, a tile, a schedule and an epilogue.
#pragma once
#include "decode/fp8_as_fp8.cuh"
#include "decode/int4_as_int8.cuh"
#include "decode/int4_by_fma.cuh"
#include "epilogue/activate_to_fp8.cuh"
#include "epilogue/combine.cuh"
#include "epilogue/staged.cuh"
#include "epilogue/store.cuh"
#include "mainloop/marlin.cuh"
#include "schedule/dense.cuh"
#include "schedule/indexed.cuh"
#include "schedule/masked.cuh"

namespace mq {

template <class Format, class Tile, template <int, int> class ScheduleOf, class Epilogue>
struct MarlinGemm {
  using Schedule = ScheduleOf<Tile::kTokens, Tile::kThreads>;
  using Loop = MarlinLoop<Format, Tile>;
  using Block = StagedResults<Format, Tile>;
  using Params = GemmParams<Schedule, Epilogue>;

  static constexpr int kFactorsAt = kMax<Loop::kSharedBytes, sizeof(typename Block::Sums)>;
  static constexpr int kScheduleAt = kFactorsAt + sizeof(typename Block::Factors);
  static constexpr int kSharedBytes = kScheduleAt + Schedule::kSharedBytes;
  static constexpr int kThreads = Tile::kThreads;
  static_assert(kHasAsyncCopies || kSharedBytes <= 64 * 1024, "Turing's shared memory");

  static MQ_DEVICE void run(const Params& params) {
    u8* shared = shared_memory();
    const Weights& weights = params.weights;
    const int row_block = block_x() % params.row_blocks, first_tile = row_block * Tile::kRowTiles;

    // Find the work, and start the weights on their way, as early as the kernel before allows.
    if constexpr (Epilogue::kScheduleMustWait) wait_for_previous_kernel();
    const Schedule work(params.schedule, block_x() / params.row_blocks, shared + kScheduleAt);
    if (work.count > 0) {
      prefetch_weights<Format, Tile::kRowTiles, kThreads>(weights, work.expert, first_tile,
                                                          {0, params.prefetch_chunks});
    }
    if constexpr (!Epilogue::kScheduleMustWait) wait_for_previous_kernel();
    release_next_kernel();
    Epilogue::template begin<kThreads>(params.epilogue);

#pragma unroll 1
    for (int first = 0; first < work.count; first += Tile::kTokens) {
      const int tokens = work.count - first < Tile::kTokens ? work.count - first : Tile::kTokens;
      const auto slot_of = [&](int token) { return work.slot(first + token); };
      const auto new_loader = [&] {
        return typename Loop::Loader(weights, params.input, work.expert, first_tile, tokens, slot_of);
      };
      if (first > 0) sync_block();  // the last round's epilogue has finished with shared memory

      auto loader = new_loader();
      Loop loop(shared);
      Block block = {loop, *reinterpret_cast<typename Block::Sums*>(shared),
                     *reinterpret_cast<typename Block::Factors*>(shared + kFactorsAt), row_block, tokens};
      loop.start(loader);
      block.template load_factors<Epilogue::kGated>(weights, params.input, work.expert,
                                                    Epilogue::routing_weights(params.epilogue), slot_of);
      loop.template run<Tile::kShortSums>(loader, weights.chunks);
      block.collect();
      Epilogue::template finish<Epilogue>(params.epilogue, block, weights.rows);
      if constexpr (Tile::kShortSums) {
        if (block.find_misfits()) {  // then all over again, in FP32
          auto again = new_loader();
          loop.start(again);
          loop.template run<false>(again, weights.chunks);
          block.collect();
          Epilogue::template finish<Epilogue>(params.epilogue, block, weights.rows);
        }
      }
      Epilogue::end(params.epilogue, block, work, weights.rows);
      if constexpr (!Schedule::kMayExceedTile) break;
    }
  }
};

}  // namespace mq
