// The epilogue of an expert's second GEMM: a token's weighted sum over its experts. A split of K uses it too.
//
// Each slot's term goes to global memory. With counters, the block that brings a token's last term adds them all;
// without, kernels/sum.cuh does.
#pragma once
#include "epilogue/terms.cuh"

namespace mq {

struct Combine : EpilogueDefaults {
  struct Params {
    Terms terms;
    const float* routing_weights;  // null if they multiplied the input, and for a split
    int* counters;                 // [token][row block], zero at the start; may be null
  };
  // The first GEMM lets this kernel start only after its own wait, so the routing is complete.
  static constexpr bool kScheduleMustWait = false;

  static MQ_DEVICE const float* routing_weights(const Params& params) { return params.routing_weights; }

  template <class, class Results>
  static MQ_DEVICE void finish(const Params& params, Results& results, int rows) {
    results.each_piece(rows, [&](const auto& piece) {
      auto term = piece.sums;
#pragma unroll
      for (int i = 0; i < sizeof term / sizeof(float); ++i) {
        term.at[i] = (piece.product(i) + piece.biases.at[i]) * piece.routing_weight;
      }
      params.terms.store<Results::Format::kIsFp8>(piece.slot, piece.row, term);
    });
  }

  template <class Results, class Schedule>
  static MQ_DEVICE void end(const Params& params, Results& results, const Schedule& work, int rows) {
    if (Results::Format::kIsFp8 || !params.counters) return;  // calls with FP8 activations are always sorted
    const Terms& terms = params.terms;
    const auto is_served = [&](u32 slot) { return work.is_served(slot); };
    int* completed = results.factors.slots;  // each becomes its token if that has all its terms now, and else -1
    sync_block();
#pragma unroll 1
    for (int i = thread_index(); i < results.tokens; i += Results::kThreads) {
      const u32 token = completed[i] / terms.top_k, row_blocks = (rows + Results::kRows - 1) / Results::kRows;
      const int earlier = arrive(params.counters + token * row_blocks + results.row_block);
      completed[i] = earlier + 1 == work.count_served(token * terms.top_k, terms.top_k) ? token : -1;
    }
    sync_block();
    static_assert(Results::kPieceRows == 4);
    results.share_out(rows, [&](int i, int, int row) {
      if (completed[i] >= 0) terms.add_up<typename Results::T, false>(completed[i], row, rows, is_served);
    });
  }
};

}  // namespace mq
