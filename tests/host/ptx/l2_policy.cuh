// The host twin of csrc/ptx/l2_policy.cuh.
#pragma once
#include "ptx/thread.cuh"

namespace mq {

struct NoL2Policy {};

MQ_DEVICE u64 l2_policy(bool) { return 0; }

template <bool kIsWanted = true>
MQ_DEVICE NoL2Policy evict_first() {
  return {};
}

}  // namespace mq
