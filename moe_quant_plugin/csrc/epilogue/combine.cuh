// The epilogue of an expert's second GEMM: a token's weighted sum over its experts. See epilogue/store.cuh for the
// interface.
//
// Each slot's term goes to global memory in FP32. With counters, the block that brings a token's last term adds them
// all; without, kernels/sum.cuh does. Either adds in the router's order, so the result never depends on timing.
#pragma once
#include "epilogue/results.cuh"

namespace mq {

struct Terms {
  float* values;  // [slot][stride]
  u16* out;       // [token][rows]
  int stride;     // a multiple of 4
  u32 top_k;

  MQ_DEVICE float* of(u32 slot) const { return values + static_cast<i64>(slot) * stride; }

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
        if (first + k < top_k && is_served(slot)) terms[k] = load_fresh(of(slot) + column);
      }
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) {
#pragma unroll
        for (int i = 0; i < 4; ++i) total.at[i] += terms[k].at[i];
      }
    }
    store_quad<T>(out + static_cast<i64>(token) * rows, column, rows, total);
  }
};

struct Combine {
  struct Params {
    Terms terms;
    const float* routing_weights;  // null if they multiplied the input
    int* counters;                 // [token][row block], zero at the start; may be null
  };
  static constexpr bool kGated = false;
  // The first GEMM lets this kernel start only after its own wait, so the routing is complete.
  static constexpr bool kScheduleMustWait = false;

  static MQ_DEVICE const float* routing_weights(const Params& params) { return params.routing_weights; }

  template <int kThreads>
  static MQ_DEVICE void begin(const Params&) {}

  template <class Results, class Schedule>
  static MQ_DEVICE void run(const Params& params, const Results& results, const Schedule& work, int first, int rows) {
    constexpr int kRows = Results::kRows;
    const Terms& terms = params.terms;
    results.template each_quad<kRows>(rows, [&](int token, int row, int column) {
      Quad term = results.quad(token, row);
#pragma unroll
      for (int i = 0; i < 4; ++i) term.at[i] *= results.factors.routing_weights[token];
      *reinterpret_cast<Quad*>(terms.of(work.slot(first + token)) + column) = term;
    });
    if (!params.counters) return;

    const auto is_served = [&](u32 slot) { return work.is_served(slot); };
    sync_block();
#pragma unroll 1
    for (int i = thread_index(); i < results.tokens; i += Results::kThreads) {
      const u32 token = work.slot(first + i) / terms.top_k;
      int awaited = 0;
#pragma unroll 1
      for (u32 k = 0; k < terms.top_k; ++k) awaited += is_served(token * terms.top_k + k);
      const int row_blocks = (rows + kRows - 1) / kRows;
      results.factors.is_last[i] = arrive(params.counters + token * row_blocks + results.row_block) == awaited - 1;
    }
    sync_block();
    results.template each_quad<kRows>(rows, [&](int i, int, int column) {
      if (!results.factors.is_last[i]) return;
      terms.add_up<typename Results::T>(work.slot(first + i) / terms.top_k, column, rows, is_served);
    });
  }
};

}  // namespace mq
