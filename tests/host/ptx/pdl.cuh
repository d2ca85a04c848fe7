// The host twin of csrc/ptx/pdl.cuh.
#pragma once
#include "ptx/thread.cuh"

namespace mq {

MQ_DEVICE void pdl_wait() { host::pdl_wait(); }

MQ_DEVICE void pdl_launch_dependents() {
  if (!host::position.has_waited) host::fail("pdl_launch_dependents came before pdl_wait");
}

}  // namespace mq
