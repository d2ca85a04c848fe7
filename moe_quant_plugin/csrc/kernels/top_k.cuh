// What the routers' kernels have in common. A warp takes one token, and holds a key for each expert in registers.
#pragma once
#include "ptx/arithmetic.cuh"
#include "ptx/memory.cuh"
#include "ptx/pdl.cuh"

namespace mq {

enum class LogitType { f32, f16, bf16 };

struct RouteParams {
  const void* logits;    // [token][experts]
  const u8* is_padding;  // may be null; such tokens get ids of -1
  float* weights;        // [token][top_k]
  int* ids;              // [token][top_k]
  LogitType logit_type;
  u32 tokens;
  u32 experts;
  u32 top_k;  // at most 32
  u32 renormalizes;

  // Calls visit(logit_of), where logit_of(expert) reads one of this token's logits. The branch on their type is
  // outside `visit`, so that its loads can all be in flight at once.
  template <class Visit>
  MQ_DEVICE void with_logits(u32 token, Visit visit) const {
    const auto row = [&](auto type) { return static_cast<const decltype(type)*>(logits) + u64{token} * experts; };
    if (logit_type == LogitType::f32) visit([at = row(float{})](u32 expert) { return at[expert]; });
    if (logit_type == LogitType::f16) visit([at = row(u16{})](u32 expert) { return to_float<F16>(at[expert]); });
    if (logit_type == LogitType::bf16) visit([at = row(u16{})](u32 expert) { return to_float<BF16>(at[expert]); });
  }

  // For a whole warp, before the PDL wait. It covers a row of up to 1 KB, and a longer one in part.
  MQ_DEVICE void prefetch(u32 token) const {
    const u32 row_bytes = experts * (logit_type == LogitType::f32 ? 4 : 2), byte = thread_index() % 32 * 32;
    if (byte < row_bytes) prefetch_sector(static_cast<const u8*>(logits) + u64{token} * row_bytes + byte);
  }

  // For a whole warp. Lane k has the token's choice of rank k.
  MQ_DEVICE void store(u32 token, int id, float weight) const {
    const u32 lane = thread_index() % 32;
    if (lane >= top_k) return;
    const i64 slot = static_cast<i64>(token) * top_k + lane;
    weights[slot] = weight;
    ids[slot] = id;
  }
};

// A key is an integer that sorts as its value does, for the warp's integer reduction. NaN is on top, and both zeros
// have one key.
MQ_DEVICE int key_of(float value) {
  const int magnitude = bits_of(value) & 0x7fffffff;
  return value < 0 ? -magnitude : magnitude;
}

MQ_DEVICE float value_of_key(int key) { return key < 0 ? -float_from_bits(-key) : float_from_bits(key); }

constexpr int kAbsentKey = ~0x7fffffff;  // below all others

// Lane l's keys[i] has the position 32 i + l.
struct RankedKey {
  int key = kAbsentKey;
  int position = -1;
};

// Gives lane k the warp's key of rank k, for k below `top_k`. Ties go to the lowest position.
template <int kKeysPerLane>
MQ_DEVICE RankedKey find_top_k(const int (&all_keys)[kKeysPerLane], u32 top_k) {
  static_assert(1 <= kKeysPerLane && kKeysPerLane <= 32, "MAX_ROUTED_EXPERTS in kernels/routers.py");
  const u32 lane = thread_index() % 32;
  int keys[kKeysPerLane];
#pragma unroll
  for (int i = 0; i < kKeysPerLane; ++i) keys[i] = all_keys[i];
  RankedKey own;
#pragma unroll 1
  for (u32 k = 0; k < top_k; ++k) {
    int key = keys[0], position = lane;
#pragma unroll
    for (int i = 1; i < kKeysPerLane; ++i) {
      if (keys[i] > key) key = keys[i], position = 32 * i + lane;
    }
    const int best = warp_reduce_max(key), chosen = -warp_reduce_max(key == best ? -position : kAbsentKey);
    if (lane == k) own = {best, chosen};
#pragma unroll
    for (int i = 0; i < kKeysPerLane; ++i) {
      if (32 * i + lane == chosen) keys[i] = kAbsentKey;
    }
  }
  return own;
}

// The same for the keys of 16-bit values. Their low bits are free to hold the position, which halves the reductions.
template <int kKeysPerLane>
MQ_DEVICE RankedKey find_top_k_of_short_keys(const int (&all_keys)[kKeysPerLane], u32 top_k) {
  constexpr int kLast = 1023;  // position
  const u32 lane = thread_index() % 32;
  int keys[kKeysPerLane], own = kAbsentKey;
#pragma unroll
  for (int i = 0; i < kKeysPerLane; ++i) keys[i] = (all_keys[i] | kLast) - (32 * i + lane);
#pragma unroll 1
  for (u32 k = 0; k < top_k; ++k) {
    int key = keys[0];
#pragma unroll
    for (int i = 1; i < kKeysPerLane; ++i) key = keys[i] > key ? keys[i] : key;
    const int best = warp_reduce_max(key);
    if (lane == k) own = best;
#pragma unroll
    for (int i = 0; i < kKeysPerLane; ++i) keys[i] = keys[i] == best ? kAbsentKey : keys[i];
  }
  return {own & ~kLast, kLast - (own & kLast)};
}

MQ_DEVICE float warp_reduce_sum(float value) {
#pragma unroll
  for (u32 bit = 1; bit < 32; bit *= 2) value += float_from_bits(shfl_xor(bits_of(value), bit));
  return value;
}

}  // namespace mq
