// Programmatic dependent launch (PDL). From sm90, a kernel may start while the previous one on its stream still runs.
//
// Every kernel here follows two rules. The host build enforces the second, and tests/kernels/test_pdl.py checks the
// reads.
//
// 1. Before pdl_wait, it writes no global memory, and reads only what was complete before the previous kernel started.
//    A prefetch to L2 is always allowed, since it returns no data.
// 2. It calls pdl_launch_dependents only after pdl_wait. So when the next kernel starts, all kernels before this one
//    have ended, and a call's second kernel may read the call's inputs before its own wait.
//
// pdl_publish gives the one exception. Before its wait, the next kernel may read what was published, draw from its tile
// counter and write partials. Its blocks that do so may skip the wait, as long as some block keeps rule 2.
#pragma once
#include "ptx/thread.cuh"

namespace mq {

// Waits until the previous kernel has ended and its writes are visible. Until then it may also still be reading memory
// that torch has already handed to this kernel for output.
MQ_DEVICE void pdl_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Once every block has called this or exited, the next kernel's blocks may start wherever an SM has room.
MQ_DEVICE void pdl_launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// pdl_launch_dependents, after which the next kernel sees what these threads have written, even before its own wait.
// The kThreads must call it together, and no other thread of the block may have called either function.
template <int kThreads>
MQ_DEVICE void pdl_publish() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.proxy.async.global;" ::: "memory");  // it may read them by TMA
  asm volatile("fence.acq_rel.gpu;" ::: "memory");
  named_barrier_sync<kThreads>();
  pdl_launch_dependents();
#endif
}

}  // namespace mq
