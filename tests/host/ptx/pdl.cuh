// The host twin of csrc/ptx/pdl.cuh.
#pragma once
#include "ptx/thread.cuh"

namespace mq {

MQ_DEVICE void pdl_wait() { host::pdl_wait(); }

MQ_DEVICE void pdl_launch_dependents() { host::pdl_launch_dependents(); }

template <int kThreads>
MQ_DEVICE void pdl_publish() {
  if constexpr (__CUDA_ARCH__ >= 900) {
    named_barrier_sync<kThreads>();
    host::pdl_publish();
  }
}

}  // namespace mq
