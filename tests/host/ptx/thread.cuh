// The host twin of csrc/ptx/thread.cuh.
#pragma once
#include "machine.h"
#include "types.cuh"

#define MQ_DEVICE inline

#define MQ_OFFSETOF __builtin_offsetof

#define MQ_KERNEL(name, Body, min_blocks) \
  extern "C" void name(const void* bytes) { Body::run(*static_cast<const Body::Params*>(bytes)); }

namespace mq {

MQ_DEVICE u32 thread_index() { return host::position.thread; }
MQ_DEVICE u32 block_x() { return host::position.block[0]; }
MQ_DEVICE u32 block_y() { return host::position.block[1]; }
MQ_DEVICE u32 block_z() { return host::position.block[2]; }
MQ_DEVICE u32 grid_x() { return host::position.grid[0]; }
MQ_DEVICE u32 grid_y() { return host::position.grid[1]; }
MQ_DEVICE u32 grid_z() { return host::position.grid[2]; }

MQ_DEVICE u8* dynamic_smem() { return host::position.shared; }

MQ_DEVICE void sync_block() { host::sync_block(); }

MQ_DEVICE bool sync_block_any(bool vote) {
  static bool any;  // one block runs at a time
  sync_block();
  any = false;
  sync_block();
  any |= vote;
  sync_block();
  return any;
}

template <int kThreads, int kBarrierId = 1>
MQ_DEVICE void named_barrier_sync() {
  host::named_barrier_sync(kThreads, kBarrierId);
}

MQ_DEVICE void sync_warp() {
  host::across_warp([](void* const*) {}, nullptr);
}

MQ_DEVICE int shfl(int value, u32 from) {
  struct Exchange {
    int offered, received;
    u32 from;
  } mine = {value, 0, from};
  host::across_warp(
      [](void* const* lanes) {
        for (int lane = 0; lane < host::kLanes; ++lane) {
          Exchange& exchange = *static_cast<Exchange*>(lanes[lane]);
          exchange.received = static_cast<Exchange*>(lanes[exchange.from % host::kLanes])->offered;
        }
      },
      &mine);
  return mine.received;
}

MQ_DEVICE int shfl_xor(int value, u32 bits) { return shfl(value, thread_index() ^ bits); }

MQ_DEVICE int warp_reduce_max(int value) {
  host::across_warp(
      [](void* const* values) {
        const auto at = [&](int lane) -> int& { return *static_cast<int*>(values[lane]); };
        for (int lane = 1; lane < host::kLanes; ++lane) at(0) = at(lane) > at(0) ? at(lane) : at(0);
        for (int lane = 1; lane < host::kLanes; ++lane) at(lane) = at(0);
      },
      &value);
  return value;
}

MQ_DEVICE u32 keep_in_register(u32 value) { return value; }

MQ_DEVICE void fence_operand(float&) {}
MQ_DEVICE void fence_operand(int&) {}
MQ_DEVICE void fence_operand(u32&) {}

MQ_DEVICE u32 ballot(bool vote) {
  u32 word = vote;
  host::across_warp(
      [](void* const* words) {
        u32 votes = 0;
        for (int lane = 0; lane < host::kLanes; ++lane) votes |= *static_cast<u32*>(words[lane]) << lane;
        for (int lane = 0; lane < host::kLanes; ++lane) *static_cast<u32*>(words[lane]) = votes;
      },
      &word);
  return word;
}

}  // namespace mq
