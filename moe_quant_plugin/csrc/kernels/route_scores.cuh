// A router that chooses by each expert's score plus its correction bias, and weights by the score alone.
//
// With groups, it first keeps those whose two best experts add up highest. Ties go to the lowest group, and to the
// lowest expert. A score that is NaN counts as zero.
#pragma once
#include "kernels/top_k.cuh"

namespace mq {

// vLLM's kernels compute the sigmoid in two ways. Each rounds differently, and so makes other scores equal.
enum class Scoring { softmax, sigmoid, sigmoid_by_tanh };

template <int kScoresPerLane>
struct RouteScores {
  struct Params {
    RouteParams route;
    const float* bias;  // [experts]; may be null
    Scoring scoring;
    u32 width;        // a lane's score i is that of expert width * i + lane; with groups, i is the group
    u32 kept_groups;  // 0 without groups
    float scaling_factor;
  };
  static constexpr int kThreads = 128, kSmemBytes = 0;
  static constexpr int kMaxGroups = 8;  // MAX_ROUTED_GROUPS in kernels/routers.py

  static MQ_DEVICE void run(const Params& params) {
    const RouteParams& route = params.route;
    const u32 token = block_x() * (kThreads / 32) + thread_index() / 32, lane = thread_index() % 32;
    if (token < route.tokens) route.prefetch(token);
    if (params.bias && token == 0 && 8 * lane < route.experts) prefetch_sector(params.bias + 8 * lane);
    pdl_wait();
    pdl_launch_dependents();
    if (token >= route.tokens) return;

    // Lanes without an expert read expert 0, so that there is no branch around a load.
    const auto is_present = [&](int i) { return lane < params.width && params.width * i + lane < route.experts; };
    const auto expert_of = [&](int i) { return is_present(i) ? params.width * i + lane : 0; };
    float scores[kScoresPerLane] = {}, biases[kScoresPerLane] = {};
    route.with_logits(token, [&](auto logit_of) {
#pragma unroll
      for (int i = 0; i < kScoresPerLane; ++i) scores[i] = logit_of(expert_of(i));
    });
    if (params.bias) {
#pragma unroll
      for (int i = 0; i < kScoresPerLane; ++i) biases[i] = params.bias[expert_of(i)];
    }
    const bool is_padding = route.is_padding && route.is_padding[token];
    score(params.scoring, scores, is_present);

    int keys[kScoresPerLane];
#pragma unroll
    for (int i = 0; i < kScoresPerLane; ++i) keys[i] = is_present(i) ? key_of(scores[i] + biases[i]) : kAbsentKey;
    if constexpr (kScoresPerLane <= kMaxGroups) {
      if (params.kept_groups) keep_best_groups(keys, params.kept_groups);
    }
    const int position = find_top_k(keys, route.top_k).position;
    const int id = is_padding ? -1 : position / 32 * params.width + position % 32;

    // Each lane fetches its choice's score from the lane that holds it. Lanes without a choice keep zero.
    float weight = 0;
#pragma unroll
    for (int i = 0; i < kScoresPerLane; ++i) {
      const float theirs = float_from_bits(shfl(bits_of(scores[i]), position & 31));
      if (position >> 5 == i) weight = theirs;
    }
    const float total = route.renormalizes ? warp_reduce_sum(weight) : 1.0f;
    route.store(token, id, is_padding || total == 0 ? 0.0f : weight / total * params.scaling_factor);
  }

 private:
  // Replaces the logits by their scores.
  template <class IsPresent>
  static MQ_DEVICE void score(Scoring scoring, float (&values)[kScoresPerLane], IsPresent is_present) {
    const auto apply = [&](auto function) {
#pragma unroll
      for (int i = 0; i < kScoresPerLane; ++i) {
        const float score = function(values[i]);
        values[i] = score == score ? score : 0.0f;
        fence_operand(values[i]);  // rounded before the bias is added, and not fused with that
      }
    };
    if (scoring == Scoring::sigmoid) return apply([](float logit) { return 1.0f / (1.0f + exponential(-logit)); });
    if (scoring == Scoring::sigmoid_by_tanh) {
      return apply([](float logit) { return 0.5f * hyperbolic_tangent(0.5f * logit) + 0.5f; });
    }
    int top_key = kAbsentKey;
#pragma unroll
    for (int i = 0; i < kScoresPerLane; ++i) top_key = larger(top_key, key_of(values[i]));
    const float top = value_of_key(warp_reduce_max(top_key));
    float total = 0;
#pragma unroll
    for (int i = 0; i < kScoresPerLane; ++i) total += values[i] = is_present(i) ? exponential(values[i] - top) : 0.0f;
    const float inverse = 1.0f / warp_reduce_sum(total);
    apply([&](float power) { return power * inverse; });
  }

  static MQ_DEVICE int larger(int a, int b) { return a > b ? a : b; }

  // keys[g] is the warp's group g. Removes all groups but the `count` whose two largest keys add up highest.
  static MQ_DEVICE void keep_best_groups(int (&keys)[kScoresPerLane], u32 count) {
    const u32 lane = thread_index() % 32;
    int sums[kScoresPerLane], own_sum = kAbsentKey;
#pragma unroll
    for (int g = 0; g < kScoresPerLane; ++g) {
      const int first = warp_reduce_max(keys[g]);
      const int below = warp_reduce_max(keys[g] == first ? kAbsentKey : keys[g]);
      const int second = count_bits(ballot(keys[g] == first)) > 1 ? first : below;
      sums[g] = first == kAbsentKey ? kAbsentKey : key_of(value_of_key(first) + value_of_key(second));
      if (lane == g) own_sum = sums[g];
    }
    u32 rank = 0;  // of group `lane`
#pragma unroll
    for (int g = 0; g < kScoresPerLane; ++g) rank += sums[g] > own_sum || (sums[g] == own_sum && g < lane);
    const u32 kept = ballot(rank < count);
#pragma unroll
    for (int g = 0; g < kScoresPerLane; ++g) {
      if (!(kept >> g & 1)) keys[g] = kAbsentKey;
    }
  }
};

}  // namespace mq
