// A router's softmax and top-k. A warp takes a token, and each of its lanes up to kLogits of the token's logits.
//
// Of equal logits, the lowest expert's comes first. A token whose softmax is not finite gets weights of zero.
#pragma once
#include "ptx/arithmetic.cuh"

namespace mq {

template <int kLogits>
struct Route {
  enum class Type { f32, f16, bf16 };
  struct Params {
    const void* logits;    // [token][experts]
    const u8* is_padding;  // may be null; such tokens get ids of -1
    float* weights;        // [token][top_k], like the next
    int* ids;
    Type type;  // of the logits
    u32 tokens;
    u32 experts;
    u32 top_k;  // at most 32
    u32 renormalizes;
  };
  static constexpr int kThreads = 128, kSharedBytes = 0;

  static MQ_DEVICE void run(const Params& params) {
    const u32 token = block_x() * (kThreads / 32) + thread_index() / 32, lane = thread_index() % 32;
    wait_for_previous_kernel();
    release_next_kernel();
    if (token >= params.tokens) return;

    int keys[kLogits] = {};
    if (params.type == Type::f32) read_keys<float>(params, token, keys, [](float logit) { return logit; });
    if (params.type == Type::f16) read_keys<u16>(params, token, keys, [](u16 bits) { return widen<F16>(bits); });
    if (params.type == Type::bf16) read_keys<u16>(params, token, keys, [](u16 bits) { return widen<BF16>(bits); });
    const bool is_padding = params.is_padding && params.is_padding[token];

    // Lane k keeps choice k.
    int own_key = kAbsent, own_id = -1;
#pragma unroll 1
    for (u32 k = 0; k < params.top_k; ++k) {
      int key = keys[0], id = lane;
#pragma unroll
      for (int i = 1; i < kLogits; ++i) {
        if (keys[i] > key) key = keys[i], id = 32 * i + lane;
      }
      const int best = largest_in_warp(key), chosen = -largest_in_warp(key == best ? -id : kAbsent);
      if (lane == k) own_key = best, own_id = chosen;
#pragma unroll
      for (int i = 0; i < kLogits; ++i) {
        if (32 * i + lane == chosen) keys[i] = kAbsent;
      }
    }

    const float top = logit_of(from_lane(own_key, 0));
    const auto power = [&](int key) { return key == kAbsent ? 0.0f : exponential(logit_of(key) - top); };
    float total = power(own_key);
    if (!params.renormalizes) {
#pragma unroll
      for (int i = 0; i < kLogits; ++i) total += power(keys[i]);
    }
#pragma unroll
    for (u32 bit = 1; bit < 32; bit *= 2) total += float_from_bits(from_partner(bits_of(total), bit));
    if (lane >= params.top_k) return;
    const i64 slot = static_cast<i64>(token) * params.top_k + lane;
    params.weights[slot] = total == total ? power(own_key) * reciprocal(total) : 0.0f;
    params.ids[slot] = is_padding ? -1 : own_id;
  }

 private:
  static constexpr int kAbsent = ~0x7fffffff;

  template <class Stored, class Widen>
  static MQ_DEVICE void read_keys(const Params& params, u32 token, int (&keys)[kLogits], Widen widened) {
    const Stored* row = static_cast<const Stored*>(params.logits) + u64{token} * params.experts;
#pragma unroll
    for (int i = 0; i < kLogits; ++i) {
      const u32 expert = 32 * i + thread_index() % 32;
      const int key = key_of(widened(row[expert < params.experts ? expert : 0]));  // so that no load needs a branch
      keys[i] = expert < params.experts ? key : kAbsent;
    }
  }

  // Keys are integers in the order of the logits, with NaN on top and one key for both zeros.
  static MQ_DEVICE int key_of(float logit) {
    const int size = bits_of(logit) & 0x7fffffff;
    return logit < 0 ? -size : size;
  }

  static MQ_DEVICE float logit_of(int key) { return key < 0 ? -float_from_bits(-key) : float_from_bits(key); }
};

}  // namespace mq
