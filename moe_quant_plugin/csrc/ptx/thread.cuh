// Where a thread is, and how threads and kernels wait for each other.
#pragma once
#include "types.cuh"

#define MQ_DEVICE __device__ __forceinline__

#define MQ_KERNEL(name, Body, min_blocks)                                  \
  extern "C" __global__ void __launch_bounds__(Body::kThreads, min_blocks) \
      name(const __grid_constant__ Body::Params params) {                  \
    Body::run(params);                                                     \
  }

namespace mq {

MQ_DEVICE u32 thread_index() { return threadIdx.x; }
MQ_DEVICE u32 block_x() { return blockIdx.x; }
MQ_DEVICE u32 block_y() { return blockIdx.y; }
MQ_DEVICE u32 block_z() { return blockIdx.z; }
MQ_DEVICE u32 grid_x() { return gridDim.x; }
MQ_DEVICE u32 grid_y() { return gridDim.y; }
MQ_DEVICE u32 grid_z() { return gridDim.z; }

// The block's kSharedBytes of shared memory, uninitialized.
MQ_DEVICE u8* shared_memory() {
  extern __shared__ __align__(1024) u8 dynamic_shared[];
  return dynamic_shared;
}

MQ_DEVICE void sync_block() { __syncthreads(); }

// sync_block, which also tells whether any thread voted true.
MQ_DEVICE bool sync_block_any(bool vote) { return __syncthreads_or(vote); }

// A barrier among kThreads of the block's threads, in whole warps. Groups that may wait at once need different names.
template <int kThreads, int kName = 1>
MQ_DEVICE void sync_some() {
  asm volatile("bar.sync %0, %1;" ::"n"(kName), "n"(kThreads) : "memory");
}

MQ_DEVICE void sync_warp() { __syncwarp(); }

// The value of lane `from`. All 32 lanes must call it. With a constant lane, the compiler learns that they agree.
MQ_DEVICE int from_lane(int value, u32 from) { return __shfl_sync(0xffffffffu, value, from); }

// The value of the lane that differs from this one in `bits`.
MQ_DEVICE int from_partner(int value, u32 bits) { return __shfl_xor_sync(0xffffffffu, value, bits); }

// The largest of the lanes' values. All 32 lanes must call it.
MQ_DEVICE int largest_in_warp(int value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_max_sync(0xffffffffu, value);
#else
#pragma unroll
  for (u32 bit = 1; bit < 32; bit *= 2) value = max(value, from_partner(value, bit));
  return value;
#endif
}

// The value, computed once. To save a register, the compiler would otherwise work it out in every round of a loop.
MQ_DEVICE u32 kept(u32 value) { return from_lane(value, thread_index()); }

// Keeps the compiler from moving what writes or reads this register across a load, a fence or a wait.
MQ_DEVICE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
MQ_DEVICE void pin(int& value) { asm volatile("" : "+r"(value)::"memory"); }
MQ_DEVICE void pin(u32& value) { asm volatile("" : "+r"(value)::"memory"); }

// Bit i is lane i's vote. All 32 lanes must call it.
MQ_DEVICE u32 ballot(bool vote) { return __ballot_sync(0xffffffffu, vote); }

// Until this returns, the previous kernel on the stream may be running: its results are not visible yet, and
// memory that it reads may already have been handed to this kernel for output.
MQ_DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Once every block has called this or left, the next kernel's blocks may take the free places on the SMs.
MQ_DEVICE void release_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

}  // namespace mq
