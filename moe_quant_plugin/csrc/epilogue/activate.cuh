// The epilogue of an expert's first GEMM: the activation function. See epilogue/store.cuh for the interface.
#pragma once
#include "epilogue/results.cuh"

namespace mq {

// activation.py gives the formulas.
struct Activation {
  enum Function : int { kSilu, kGelu, kGeluTanh, kRelu2, kSiluCapped, kSitu };
  Function function;
  float limit;
  float alpha;
  float beta;

  // Comparisons, unlike fminf, let a NaN through.
  MQ_DEVICE float capped(float x) const { return x > limit ? limit : x; }

  MQ_DEVICE Quad of_gate(const Quad& gate) const {
    switch (function) {
      case kSilu:
        return each(gate, [&](float g) { return capped(g) * sigmoid(alpha * capped(g)); });
      case kGelu:
        return each(gate, [&](float g) { return 0.5f * capped(g) * (1.0f + error_function(0.70710678f * capped(g))); });
      case kGeluTanh:
        return each(gate, [&](float g) {
          const float c = capped(g);
          return c * sigmoid(1.59576912f * (c + 0.044715f * c * c * c));  // (1 + tanh(y)) / 2 is sigmoid(2 y)
        });
      case kRelu2:
        return each(gate, [&](float g) { return g < 0.0f ? 0.0f : capped(g) * capped(g); });
      case kSiluCapped:
        return each(gate, [&](float g) { return capped(g * sigmoid(alpha * g)); });
      default:
        return each(gate, [&](float g) { return alpha * hyperbolic_tangent(g / alpha) * sigmoid(g); });
    }
  }

  MQ_DEVICE Quad of_up(const Quad& up) const {
    if (function == kSitu && limit < float_from_bits(0x7f800000)) {
      return each(up, [&](float u) { return limit * hyperbolic_tangent(u / limit) + beta; });
    }
    return each(up, [&](float u) { return (u < -limit ? -limit : capped(u)) + beta; });
  }

 private:
  template <class F>
  static MQ_DEVICE Quad each(const Quad& x, F f) {
    return {{f(x.at[0]), f(x.at[1]), f(x.at[2]), f(x.at[3])}};
  }
};

template <bool kIsGated>
struct Activate {
  struct Params {
    u16* hidden;                   // [slot][outputs]
    const float* routing_weights;  // null unless they multiply the input
    Activation activation;
    // Cleared for epilogue/combine.cuh: its counters, and the output, since no block visits a token without experts.
    int* counters;
    u16* out;
    u32 counter_count;
    u32 out_count;
  };
  static constexpr bool kGated = kIsGated;
  static constexpr bool kScheduleMustWait = true;

  static MQ_DEVICE const float* routing_weights(const Params& params) { return params.routing_weights; }

  template <int kThreads>
  static MQ_DEVICE void begin(const Params& params) {
    const i64 first = static_cast<i64>(block_x()) * kThreads + thread_index(), step = static_cast<i64>(grid_x()) * kThreads;
#pragma unroll 1
    for (i64 i = first; i < params.counter_count; i += step) params.counters[i] = 0;
#pragma unroll 1
    for (i64 i = first; i < params.out_count; i += step) params.out[i] = 0;
  }

  template <class Results, class Schedule>
  static MQ_DEVICE void run(const Params& params, const Results& results, const Schedule& work, int first, int rows) {
    const int width = kGated ? rows / 2 : rows;
    results.template each_quad<Results::kRows / (kGated ? 2 : 1)>(width, [&](int token, int local, int column) {
      const float weight = results.factors.routing_weights[token];
      const int row = kGated ? local / 8 * 16 + local % 8 : local;
      Quad value = params.activation.of_gate(results.quad(token, row, weight));
      if constexpr (kGated) {
        const Quad up = params.activation.of_up(results.quad(token, row + 8, weight));
#pragma unroll
        for (int i = 0; i < 4; ++i) value.at[i] *= up.at[i];
      }
      store_quad<typename Results::T>(params.hidden + static_cast<i64>(work.slot(first + token)) * width, column, width, value);
    });
  }
};

}  // namespace mq
