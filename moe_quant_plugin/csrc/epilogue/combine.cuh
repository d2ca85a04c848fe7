// The epilogue of an expert's second GEMM: a token's weighted sum over its experts. A split of K uses it too.
//
// Each slot's term goes to global memory in FP32. With counters, the block that brings a token's last term adds them
// all; without, kernels/sum.cuh does. Either adds in the router's order, so the result never depends on timing.
#pragma once
#include "epilogue/epilogue.cuh"

namespace mq {

struct Terms {
  float* values;  // [slot][stride]
  u16* out;       // [token][rows]
  int stride;     // a multiple of 4
  u32 top_k;

  MQ_DEVICE float* at(u32 slot, u32 column) const { return place_in(values, stride, slot, column); }

  template <class T, class IsServed>
  MQ_DEVICE void add_up(u32 token, int column, int rows, IsServed is_served) const {
    constexpr int kInFlight = 8;
    Quad total = {};
#pragma unroll 1
    for (u32 first = 0; first < top_k; first += kInFlight) {
      Quad terms[kInFlight] = {};
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) {
        const u32 slot = token * top_k + first + k;
        if (first + k < top_k && is_served(slot)) terms[k] = load_fresh(at(slot, column));
      }
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) {
#pragma unroll
        for (int i = 0; i < 4; ++i) total.at[i] += terms[k].at[i];
      }
    }
    if (rows % 4 == 0) return store_values<T, true>(out, rows, token, column, total);
    store_values<T, false>(out, rows, token, column, total);
  }
};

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
      constexpr int kRows = sizeof piece.sums / sizeof(float);
      Vector<u32, kRows> term;
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        term.at[i] = bits_of((piece.product(i) + piece.biases.at[i]) * piece.routing_weight);
      }
      store_if(piece.slot >= 0, params.terms.at(piece.slot, piece.row), term);
    });
  }

  template <class Results, class Schedule>
  static MQ_DEVICE void end(const Params& params, Results& results, const Schedule& work, int rows) {
    if (!params.counters) return;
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
      if (completed[i] >= 0) terms.add_up<typename Results::T>(completed[i], row, rows, is_served);
    });
  }
};

}  // namespace mq
