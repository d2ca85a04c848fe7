// A router's softmax and top-k. A warp takes one token, and holds all its logits in registers.
//
// Ties go to the expert with the lowest id. A token whose softmax is not finite gets weights of zero.
#pragma once
#include "ptx/arithmetic.cuh"
#include "ptx/pdl.cuh"

namespace mq {

template <int kLogitsPerLane>
struct RouteSoftmax {
  static_assert(1 <= kLogitsPerLane && kLogitsPerLane <= 32, "MAX_ROUTED_EXPERTS in kernels/auxiliary.py");

  enum class LogitType { f32, f16, bf16 };
  struct Params {
    const void* logits;    // [token][experts]
    const u8* is_padding;  // may be null; such tokens get ids of -1
    float* weights;        // [token][top_k]
    int* ids;              // [token][top_k]
    LogitType logit_type;
    u32 tokens;
    u32 experts;
    u32 top_k;  // at most 32
    u32 renormalizes;
  };
  static constexpr int kThreads = 128, kSmemBytes = 0;

  static MQ_DEVICE void run(const Params& params) {
    const u32 token = block_x() * (kThreads / 32) + thread_index() / 32, lane = thread_index() % 32;
    pdl_wait();
    pdl_launch_dependents();
    if (token >= params.tokens) return;

    int keys[kLogitsPerLane] = {};
    if (params.logit_type == LogitType::f32) {
      read_keys<float>(params, token, keys, [](float logit) { return logit; });
    }
    if (params.logit_type == LogitType::f16) {
      read_keys<u16>(params, token, keys, [](u16 bits) { return to_float<F16>(bits); });
    }
    if (params.logit_type == LogitType::bf16) {
      read_keys<u16>(params, token, keys, [](u16 bits) { return to_float<BF16>(bits); });
    }
    const bool is_padding = params.is_padding && params.is_padding[token];

    // Each round finds the largest logit that is left, and removes it. Lane k keeps choice k.
    int own_key = kAbsent, own_id = -1;
#pragma unroll 1
    for (u32 k = 0; k < params.top_k; ++k) {
      int key = keys[0], id = lane;
#pragma unroll
      for (int i = 1; i < kLogitsPerLane; ++i) {
        if (keys[i] > key) key = keys[i], id = 32 * i + lane;
      }
      const int best = warp_reduce_max(key), chosen = -warp_reduce_max(key == best ? -id : kAbsent);
      if (lane == k) own_key = best, own_id = chosen;
#pragma unroll
      for (int i = 0; i < kLogitsPerLane; ++i) {
        if (32 * i + lane == chosen) keys[i] = kAbsent;
      }
    }

    // The softmax, over the chosen logits if it renormalizes, and else over all.
    const float top = logit_of(shfl(own_key, 0));
    const auto power = [&](int key) { return key == kAbsent ? 0.0f : exponential(logit_of(key) - top); };
    float total = power(own_key);
    if (!params.renormalizes) {
#pragma unroll
      for (int i = 0; i < kLogitsPerLane; ++i) total += power(keys[i]);
    }
#pragma unroll
    for (u32 bit = 1; bit < 32; bit *= 2) total += float_from_bits(shfl_xor(bits_of(total), bit));
    if (lane >= params.top_k) return;
    const i64 slot = static_cast<i64>(token) * params.top_k + lane;
    params.weights[slot] = total == total ? power(own_key) * reciprocal(total) : 0.0f;
    params.ids[slot] = is_padding ? -1 : own_id;
  }

 private:
  static constexpr int kAbsent = ~0x7fffffff;  // the key below all others

  template <class Stored, class Convert>
  static MQ_DEVICE void read_keys(const Params& params, u32 token, int (&keys)[kLogitsPerLane], Convert convert) {
    const Stored* row = static_cast<const Stored*>(params.logits) + u64{token} * params.experts;
#pragma unroll
    for (int i = 0; i < kLogitsPerLane; ++i) {
      const u32 expert = 32 * i + thread_index() % 32;
      const int key = key_of(convert(row[expert < params.experts ? expert : 0]));  // no branch around the load
      keys[i] = expert < params.experts ? key : kAbsent;
    }
  }

  // A key is an integer that sorts as its logit does, for the warp's integer reduction. NaN is on top, and both zeros
  // have one key.
  static MQ_DEVICE int key_of(float logit) {
    const int magnitude = bits_of(logit) & 0x7fffffff;
    return logit < 0 ? -magnitude : magnitude;
  }

  static MQ_DEVICE float logit_of(int key) { return key < 0 ? -float_from_bits(-key) : float_from_bits(key); }
};

}  // namespace mq
