// A plain softmax router. The softmax keeps the logits' order, so it chooses by those, and then computes the weights.
//
// Ties go to the expert with the lowest id. A token whose softmax is not finite gets weights of zero.
#pragma once
#include "kernels/top_k.cuh"

namespace mq {

template <int kLogitsPerLane>
struct RouteSoftmax {
  using Params = RouteParams;
  static constexpr int kThreads = 128, kSmemBytes = 0;

  static MQ_DEVICE void run(const Params& params) {
    const u32 token = block_x() * (kThreads / 32) + thread_index() / 32;
    if (token < params.tokens) params.prefetch(token);
    pdl_wait();
    pdl_launch_dependents();
    if (token >= params.tokens) return;

    const u32 lane = thread_index() % 32;
    int keys[kLogitsPerLane] = {};
    params.with_logits(token, [&](auto logit_of) {
#pragma unroll
      for (int i = 0; i < kLogitsPerLane; ++i) {
        const u32 expert = 32 * i + lane;
        const int key = key_of(logit_of(expert < params.experts ? expert : 0));  // no branch around the load
        keys[i] = expert < params.experts ? key : kAbsentKey;
      }
    });
    const bool is_padding = params.is_padding && params.is_padding[token];
    const RankedKey own = params.logit_type == LogitType::f32 ? find_top_k(keys, params.top_k)
                                                              : find_top_k_of_short_keys(keys, params.top_k);
    const int id = is_padding ? -1 : own.position;

    // The softmax, over the chosen logits if it renormalizes, and else over all.
    const float top = value_of_key(shfl(own.key, 0));
    const auto power = [&](int key) { return key == kAbsentKey ? 0.0f : exponential(value_of_key(key) - top); };
    float total = params.renormalizes ? power(own.key) : 0.0f;
    if (!params.renormalizes) {
#pragma unroll
      for (int i = 0; i < kLogitsPerLane; ++i) total += power(keys[i]);
    }
    total = warp_reduce_sum(total);
    params.store(token, id, total == total ? power(own.key) * reciprocal(total) : 0.0f);
  }
};

}  // namespace mq
