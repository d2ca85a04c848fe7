// A thread's position, block-wide barriers, warp shuffles, and two ways to steer register allocation.
#pragma once
#include "types.cuh"

#define MQ_DEVICE __device__ __forceinline__

// NVRTC has neither offsetof nor __builtin_offsetof. This builtin of its front end makes an address a constant.
#define MQ_OFFSETOF(Type, member) __INTADDR__(&static_cast<Type*>(nullptr)->member)

// The entry point that kernels/kernel.py generates for a kernel's body.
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

// The block's kSmemBytes of shared memory, uninitialized. The alignment is what the 128-byte swizzle needs.
MQ_DEVICE u8* dynamic_smem() {
  extern __shared__ __align__(1024) u8 smem[];
  return smem;
}

MQ_DEVICE void sync_block() { __syncthreads(); }

// sync_block, which also tells whether any thread voted true.
MQ_DEVICE bool sync_block_any(bool vote) { return __syncthreads_or(vote); }

// A barrier among kThreads of the block's threads, in whole warps. Groups that may wait at once need different ids.
template <int kThreads, int kBarrierId = 1>
MQ_DEVICE void named_barrier_sync() {
  asm volatile("bar.sync %0, %1;" ::"n"(kBarrierId), "n"(kThreads) : "memory");
}

MQ_DEVICE void sync_warp() { __syncwarp(); }

// The value of lane `from`. All 32 lanes must call it. With a constant lane, the compiler also learns that the result
// is warp-uniform, and can keep it in a uniform register.
MQ_DEVICE int shfl(int value, u32 from) { return __shfl_sync(0xffffffffu, value, from); }

// The value of the lane that differs from this one in `bits`.
MQ_DEVICE int shfl_xor(int value, u32 bits) { return __shfl_xor_sync(0xffffffffu, value, bits); }

// The largest of the lanes' values. All 32 lanes must call it.
MQ_DEVICE int warp_reduce_max(int value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_max_sync(0xffffffffu, value);
#else
#pragma unroll
  for (u32 bit = 1; bit < 32; bit *= 2) value = max(value, shfl_xor(value, bit));
  return value;
#endif
}

// Hides how a value was computed, behind a shuffle from the lane itself. Otherwise ptxas saves the register by
// rematerializing the value in every iteration of the main loop.
MQ_DEVICE u32 keep_in_register(u32 value) { return shfl(value, thread_index()); }

// Keeps the compiler from moving a write or a read of this register across a load, a fence or a wait.
MQ_DEVICE void fence_operand(float& value) { asm volatile("" : "+f"(value)::"memory"); }
MQ_DEVICE void fence_operand(int& value) { asm volatile("" : "+r"(value)::"memory"); }
MQ_DEVICE void fence_operand(u32& value) { asm volatile("" : "+r"(value)::"memory"); }

// Bit i is lane i's vote. All 32 lanes must call it.
MQ_DEVICE u32 ballot(bool vote) { return __ballot_sync(0xffffffffu, vote); }

}  // namespace mq
