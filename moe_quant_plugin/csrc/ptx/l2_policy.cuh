// How L2 is to treat the lines that a load brings in. A load takes either a u64 policy, or NoL2Policy for the default.
//
// Weights that are read once should be evicted first. Otherwise they push out what the next kernels need: activations,
// partials and, in a running engine, the code of those kernels.
#pragma once
#include "ptx/thread.cuh"

namespace mq {

struct NoL2Policy {};

// Needs sm80.
MQ_DEVICE u64 l2_policy(bool evicts_first) {
  u64 first, normal;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(first));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(normal));
  return evicts_first ? first : normal;
}

// Other loads get no policy: with one of normal priority, FP8 linear layers took up to 11% longer.
template <bool kIsWanted = true>
MQ_DEVICE auto evict_first() {
  if constexpr (kIsWanted && __CUDA_ARCH__ >= 800) {
    return l2_policy(/*evicts_first=*/true);
  } else {
    return NoL2Policy{};
  }
}

}  // namespace mq
