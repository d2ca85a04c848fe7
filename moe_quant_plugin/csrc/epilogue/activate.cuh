// The epilogue of the experts' first GEMM: the activation function, fused with the gate's multiplication.
#pragma once
#include "epilogue/epilogue.cuh"

namespace mq {

enum class Function { silu, gelu, gelu_tanh, relu2, silu_capped, situ };

// kernels/activation.py gives the formulas.
template <Function kFunction, bool kGated>
struct Activation {
  float limit;
  float alpha;
  float beta;

  template <int N>
  MQ_DEVICE Vector<float, kGated ? N / 2 : N> operator()(const AccumFragment<N>& fragment) const {
    static_assert(!kGated || N % 2 == 0, "a fragment has the up row of each of its gate rows");
    const auto input = [&](int i) { return fragment.scaled(i) * fragment.routing_weight + fragment.biases.at[i]; };
    Vector<float, kGated ? N / 2 : N> values;
#pragma unroll
    for (int i = 0; i < (kGated ? N / 2 : N); ++i) {
      values.at[i] = kGated ? of_gate(input(2 * i)) * of_up(input(2 * i + 1)) : of_gate(input(i));
    }
    return values;
  }

 private:
  MQ_DEVICE float of_gate(float g) const {
    const float c = min_nan(g, limit);
    switch (kFunction) {
      case Function::silu:
        return c * sigmoid(alpha * c);
      case Function::gelu:
        return 0.5f * c * (1.0f + error_function(0.70710678f * c));
      case Function::gelu_tanh:
        return c * sigmoid(1.59576912f * (c + 0.044715f * c * c * c));  // (1 + tanh(y)) / 2 is sigmoid(2 y)
      case Function::relu2:
        return max_nan(c, 0.0f) * max_nan(c, 0.0f);
      case Function::silu_capped:
        return min_nan(g * sigmoid(alpha * g), limit);
      default:  // situ
        return alpha * hyperbolic_tangent(g * reciprocal(alpha)) * sigmoid(g);
    }
  }

  MQ_DEVICE float of_up(float up) const {
    constexpr u32 kInfinityBits = 0x7f800000;
    if (kFunction == Function::situ && limit < float_from_bits(kInfinityBits)) {
      return limit * hyperbolic_tangent(up * reciprocal(limit)) + beta;
    }
    return max_nan(min_nan(up, limit), -limit) + beta;
  }
};

// What the first GEMM of an unsorted call zeroes for epilogue/combine.cuh, which saves a launch: the arrival counters,
// and the call's output, since no block would visit a token that has no expert on this device.
struct ZeroFill {
  int* counters;
  u16* out;
  u32 counter_count;
  u32 out_count;

  // All blocks of the grid share the work.
  template <int kThreads>
  MQ_DEVICE void run() const {
    const i64 first = static_cast<i64>(block_x()) * kThreads + thread_index();
    const i64 step = static_cast<i64>(grid_x()) * kThreads;
#pragma unroll 1
    for (i64 i = first; i < counter_count; i += step) counters[i] = 0;
#pragma unroll 1
    for (i64 i = first; i < out_count; i += step) out[i] = 0;
  }
};

template <Function kFunction, bool kIsGated>
struct ActivateEpilogue : EpilogueBase {
  struct Params {
    void* hidden;                  // [slot][n], or [slot][n / 2] if gated
    const float* routing_weights;  // [slot]; null unless they multiply the input
    Activation<kFunction, kIsGated> activation;
    ZeroFill zero_fill;
  };
  static constexpr bool kGated = kIsGated;

  static MQ_DEVICE const float* routing_weights(const Params& params) { return params.routing_weights; }

  template <int kThreads>
  static MQ_DEVICE void begin(const Params& params) {
    params.zero_fill.template run<kThreads>();
  }

  template <class T, bool kIsAligned, int N>
  static MQ_DEVICE void store(const Params& params, const AccumFragment<N>& fragment, int n) {
    u16* hidden = static_cast<u16*>(params.hidden);
    store_values<T, kIsAligned>(hidden, n >> kGated, fragment.slot, fragment.n_idx >> kGated,
                                params.activation(fragment));
  }
};

// The base of an epilogue whose Params has ActivateEpilogue's as its member `activate`.
template <Function kFunction, bool kIsGated>
struct ExtendsActivate : EpilogueBase {
  using Activate = ActivateEpilogue<kFunction, kIsGated>;
  static constexpr bool kGated = kIsGated;

  template <class Params>
  static MQ_DEVICE const float* routing_weights(const Params& params) {
    return Activate::routing_weights(params.activate);
  }

  template <int kThreads, class Params>
  static MQ_DEVICE void begin(const Params& params) {
    Activate::template begin<kThreads>(params.activate);
  }
};

// Adds a LoRA adapter's result to each slot's, and then applies the activation function.
template <Function kFunction, bool kGated>
struct AddActivateEpilogue : ExtendsActivate<kFunction, kGated> {
  using Activate = ActivateEpilogue<kFunction, kGated>;
  struct Params {
    typename Activate::Params activate;
    const u16* addend;  // [slot][n], in the checkpoint's order of rows
  };

  template <class T, bool kIsAligned, int N>
  static MQ_DEVICE void store(const Params& params, AccumFragment<N> fragment, int n) {
    if (fragment.slot < 0) return;
    const u16* addend = params.addend + static_cast<i64>(fragment.slot) * n;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (kIsAligned || fragment.n_idx + i < n) {
        fragment.biases.at[i] +=
            to_float<T>(addend[checkpoint_row<kGated>(fragment.n_idx + i, n)]) * fragment.routing_weight;
      }
    }
    Activate::template store<T, kIsAligned>(params.activate, fragment, n);
  }
};

}  // namespace mq
