// The epilogue of an expert's first GEMM: the activation function.
#pragma once
#include "epilogue/epilogue.cuh"

namespace mq {

enum class Function { silu, gelu, gelu_tanh, relu2, silu_capped, situ };

// activation.py gives the formulas.
template <Function kFunction, bool kGated>
struct Activation {
  float limit;
  float alpha;
  float beta;

  template <int N>
  MQ_DEVICE Vector<float, kGated ? N / 2 : N> operator()(const Piece<N>& piece) const {
    const auto input = [&](int i) { return piece.product(i) * piece.routing_weight + piece.biases.at[i]; };
    Vector<float, kGated ? N / 2 : N> values;
#pragma unroll
    for (int i = 0; i < (kGated ? N / 2 : N); ++i) {
      values.at[i] = kGated ? of_gate(input(2 * i)) * of_up(input(2 * i + 1)) : of_gate(input(i));
    }
    return values;
  }

 private:
  MQ_DEVICE float of_gate(float g) const {
    const float c = smaller(g, limit);
    switch (kFunction) {
      case Function::silu:
        return c * sigmoid(alpha * c);
      case Function::gelu:
        return 0.5f * c * (1.0f + error_function(0.70710678f * c));
      case Function::gelu_tanh:
        return c * sigmoid(1.59576912f * (c + 0.044715f * c * c * c));  // (1 + tanh(y)) / 2 is sigmoid(2 y)
      case Function::relu2:
        return larger(c, 0.0f) * larger(c, 0.0f);
      case Function::silu_capped:
        return smaller(g * sigmoid(alpha * g), limit);
      default:
        return alpha * hyperbolic_tangent(g * reciprocal(alpha)) * sigmoid(g);
    }
  }

  MQ_DEVICE float of_up(float up) const {
    if (kFunction == Function::situ && limit < float_from_bits(0x7f800000)) {
      return limit * hyperbolic_tangent(up * reciprocal(limit)) + beta;
    }
    return larger(smaller(up, limit), -limit) + beta;
  }
};

template <Function kFunction, bool kIsGated>
struct Activate : EpilogueDefaults {
  struct Params {
    void* hidden;                  // [slot][outputs]
    const float* routing_weights;  // null unless they multiply the input
    Activation<kFunction, kIsGated> activation;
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
    const i64 first = static_cast<i64>(block_x()) * kThreads + thread_index();
    const i64 step = static_cast<i64>(grid_x()) * kThreads;
#pragma unroll 1
    for (i64 i = first; i < params.counter_count; i += step) params.counters[i] = 0;
#pragma unroll 1
    for (i64 i = first; i < params.out_count; i += step) params.out[i] = 0;
  }

  template <class T, bool kWholePieces, int N>
  static MQ_DEVICE void put(const Params& params, const Piece<N>& piece, int rows) {
    u16* hidden = static_cast<u16*>(params.hidden);
    store_values<T, kWholePieces>(hidden, rows >> kGated, piece.slot, piece.row >> kGated, params.activation(piece));
  }
};

// The same, after adding an adapter's share to each slot's products.
template <Function kFunction, bool kGated>
struct AddAndActivate : Activate<kFunction, kGated> {
  struct Params : Activate<kFunction, kGated>::Params {
    const u16* addend;  // [slot][rows], in the checkpoint's order
  };

  template <class T, bool kWholePieces, int N>
  static MQ_DEVICE void put(const Params& params, Piece<N> piece, int rows) {
    if (piece.slot < 0) return;
    const u16* addend = params.addend + static_cast<i64>(piece.slot) * rows;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (kWholePieces || piece.row + i < rows) {
        piece.biases.at[i] += widen<T>(addend[stored_order<kGated>(piece.row + i, rows)]) * piece.routing_weight;
      }
    }
    Activate<kFunction, kGated>::template put<T, kWholePieces>(params, piece, rows);
  }
};

}  // namespace mq
