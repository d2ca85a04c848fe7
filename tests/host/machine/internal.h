// What the parts of the simulated GPU ask of each other.
#pragma once
#include "machine.h"

namespace mq::host {

constexpr unsigned kMaxThreads = 1024;

// --- fibers.cpp. Fiber i runs thread i; kLauncher is the stack that called the launch.

constexpr unsigned kLauncher = kMaxThreads;

// Makes the fiber begin at `entry`, which must not return, when it is next switched to.
void restart_fiber(unsigned fiber, void (*entry)());
void switch_fiber(unsigned from, unsigned to);

// --- memory.cpp

void reset_shared_memory(unsigned threads);
void check_copies_at_exit();
// Whether a byte just outside the block's shared memory was written, and its offset if so.
bool find_stray_shared_write(long* offset);

}  // namespace mq::host
