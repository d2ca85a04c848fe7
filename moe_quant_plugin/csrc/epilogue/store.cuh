// A linear layer's epilogue: round and store.
#pragma once
#include "epilogue/results.cuh"

namespace mq {

struct Store {
  struct Params {
    u16* out;
  };
  static constexpr bool kGated = false;
  // Whether the schedule reads what the kernel just before this one wrote.
  static constexpr bool kScheduleMustWait = false;

  static MQ_DEVICE const float* routing_weights(const Params&) { return nullptr; }

  // Every block calls this once, even one without work.
  template <int kThreads>
  static MQ_DEVICE void begin(const Params&) {}

  template <class Results, class Schedule>
  static MQ_DEVICE void run(const Params& params, const Results& results, const Schedule& work, int first, int rows) {
    results.template each_quad<Results::kRows>(rows, [&](int token, int row, int column) {
      u16* out = params.out + static_cast<i64>(work.slot(first + token)) * rows;
      store_quad<typename Results::T>(out, column, rows, results.quad(token, row));
    });
  }
};

}  // namespace mq
