// Runs a grid: one block after another, and a block's threads as fibers.
//
// The order is as unhelpful as a GPU's may be. Blocks, warps and lanes are shuffled, and a warp runs as far as it
// can before another starts, so code that lacks a barrier reads what has not been written yet.
#include <signal.h>

#include <algorithm>
#include <cstdarg>
#include <cstdio>
#include <cstring>
#include <numeric>
#include <random>
#include <vector>

#include "internal.h"

namespace mq::host {

Position position;

namespace {

enum class State { kReady, kAtBarrier, kAtWarpOperation, kSuspended, kFinished };

struct Warp {
  unsigned lane_order[kLanes];
  WarpOperation operation;
  void* operands[kLanes];
  unsigned arrived;
};

void (*kernel)(const void*);
const void* kernel_params;
unsigned threads, unfinished, at_barrier;
State states[kMaxThreads];
Warp warps[kMaxThreads / kLanes];
unsigned ready[kMaxThreads], ready_count;  // a stack, so that the warp woken last goes on running
std::vector<unsigned> at_partial_barriers[16];
std::minstd_rand randomness;
char message[512];

void wake(unsigned warp, State waiting) {
  for (unsigned lane : warps[warp].lane_order) {
    const unsigned thread = warp * kLanes + lane;
    if (thread < threads && states[thread] == waiting) {
      states[thread] = State::kReady;
      ready[ready_count++] = thread;
    }
  }
}

// As on a GPU, a barrier does not wait for threads that have finished.
void open_barrier_if_full() {
  if (at_barrier < unfinished) return;
  at_barrier = 0;
  unsigned order[kMaxThreads / kLanes];
  const unsigned count = (threads + kLanes - 1) / kLanes;
  std::iota(order, order + count, 0);
  std::shuffle(order, order + count, randomness);
  for (unsigned i = 0; i < count; ++i) wake(order[i], State::kAtBarrier);
}

[[noreturn]] void report_deadlock() {
  const unsigned stuck = std::find(states, states + threads, State::kAtWarpOperation) - states, warp = stuck / kLanes;
  if (stuck == threads) fail("deadlock: every thread that is left waits at a barrier that nothing will open");
  fail("deadlock: only %u lanes of warp %u reached a warp operation; the others left or wait at a barrier",
       warps[warp].arrived, warp);
}

void run_another_thread() {
  const unsigned self = position.thread;
  if (!unfinished) return switch_fiber(self, kLauncher);
  while (!ready_count) {
    if (!finish_a_transfer()) report_deadlock();
  }
  position.thread = ready[--ready_count];
  switch_fiber(self, position.thread);
}

void run_thread() {
  kernel(kernel_params);
  check_copies_at_exit();
  states[position.thread] = State::kFinished;
  --unfinished;
  open_barrier_if_full();
  run_another_thread();
}

void run_block() {
  reset_shared_memory(threads);
  reset_barriers();
  reset_wgmma(threads);
  for (auto& waiting : at_partial_barriers) waiting.clear();
  for (unsigned thread = 0; thread < threads; ++thread) {
    restart_fiber(thread, run_thread);
    states[thread] = State::kAtBarrier;
  }
  for (unsigned warp = 0; warp * kLanes < threads; ++warp) {
    unsigned* order = warps[warp].lane_order;
    std::iota(order, order + kLanes, 0);
    std::shuffle(order, order + kLanes, randomness);
    warps[warp].arrived = 0;
  }
  ready_count = 0;
  unfinished = at_barrier = threads;
  open_barrier_if_full();
  position.thread = ready[--ready_count];
  switch_fiber(kLauncher, position.thread);
  if (*message) return;

  const unsigned* block = position.block;
  if (long offset; find_stray_shared_write(&offset)) {
    snprintf(message, sizeof message, "block (%u, %u, %u) wrote at offset %ld, outside its %u bytes of shared memory",
             block[0], block[1], block[2], offset, position.shared_bytes);
  }
}

// While it exists, a wild access fails the launch and not the process. AddressSanitizer has a better report.
class CrashHandler {
#ifndef __SANITIZE_ADDRESS__
 public:
  CrashHandler() {
    struct sigaction action = {};
    action.sa_flags = SA_SIGINFO | SA_NODEFER;
    action.sa_sigaction = [](int signal, siginfo_t* info, void*) {
      fail("%s at address %p", strsignal(signal), info->si_addr);
    };
    for (int i = 0; i < 3; ++i) sigaction(kSignals[i], &action, &before_[i]);
  }
  ~CrashHandler() {
    for (int i = 0; i < 3; ++i) sigaction(kSignals[i], &before_[i], nullptr);
  }

 private:
  static constexpr int kSignals[3] = {SIGSEGV, SIGBUS, SIGFPE};
  struct sigaction before_[3];
#endif
};

}  // namespace

void fail(const char* format, ...) {
  const int used = snprintf(message, sizeof message, "block (%u, %u, %u), thread %u: ", position.block[0],
                            position.block[1], position.block[2], position.thread);
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(message + used, sizeof message - used, format, arguments);
  va_end(arguments);
  switch_fiber(position.thread, kLauncher);
  __builtin_unreachable();
}

void sync_block() {
  states[position.thread] = State::kAtBarrier;
  ++at_barrier;
  open_barrier_if_full();
  run_another_thread();
}

void suspend() {
  states[position.thread] = State::kSuspended;
  run_another_thread();
}

void resume(unsigned thread) {
  states[thread] = State::kReady;
  ready[ready_count++] = thread;
}

void named_barrier_sync(unsigned count, unsigned name) {
  auto& waiting = at_partial_barriers[name];
  waiting.push_back(position.thread);
  if (waiting.size() < count) return suspend();
  waiting.pop_back();
  for (unsigned thread : waiting) resume(thread);
  waiting.clear();
}

void across_warp(WarpOperation operation, void* operands) {
  const unsigned self = position.thread;
  Warp& warp = warps[self / kLanes];
  if (warp.arrived && warp.operation != operation) fail("lanes of one warp are in different warp operations");
  warp.operation = operation;
  warp.operands[self % kLanes] = operands;
  states[self] = State::kAtWarpOperation;
  if (++warp.arrived == kLanes) {
    operation(warp.operands);
    warp.arrived = 0;
    wake(self / kLanes, State::kAtWarpOperation);
  }
  run_another_thread();
}

// Returns null, or what went wrong.
extern "C" const char* mq_launch(void (*entry)(const void*), const void* params, unsigned x, unsigned y, unsigned z,
                                 unsigned block_threads, unsigned shared_bytes, unsigned seed) {
  kernel = entry;
  kernel_params = params;
  threads = block_threads;
  position = {0, {}, {x, y, z}, nullptr, shared_bytes};
  std::seed_seq seeds{seed};
  randomness.seed(seeds);
  *message = 0;

  std::vector<size_t> order(size_t{x} * y * z);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), randomness);
  [[maybe_unused]] CrashHandler handler;
  begin_pdl_launch();
  for (size_t block : order) {
    position.block[0] = block % x;
    position.block[1] = block / x % y;
    position.block[2] = block / x / y;
    begin_pdl_block();
    run_block();
    end_pdl_block();
    if (*message) return message;
  }
  return pdl_fault();
}

}  // namespace mq::host
