// A loop whose index is a constant expression.
#pragma once
#include "ptx/thread.cuh"

namespace mq {

// Calls body(Constant<i>) for i from 0 to kCount - 1.
template <int kCount, class Body>
MQ_DEVICE void unrolled(Body body) {
  if constexpr (kCount > 1) unrolled<kCount - 1>(body);
  body(Constant<kCount - 1>{});
}

}  // namespace mq
