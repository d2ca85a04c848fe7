// What the parts of the simulated GPU ask of each other.
#pragma once
#include <vector>

#include "machine.h"

namespace mq::host {

constexpr unsigned kMaxThreads = 1024;

// --- fibers.cpp. Fiber i runs thread i; kLauncher is the stack that called the launch.

constexpr unsigned kLauncher = kMaxThreads;

// Makes the fiber begin at `entry`, which must not return, when it is next switched to.
void restart_fiber(unsigned fiber, void (*entry)());
void switch_fiber(unsigned from, unsigned to);

// --- threads.cpp

// Stops this thread until another resumes it.
void suspend();
void resume(unsigned thread);

// --- barriers.cpp

void reset_barriers();
// Lands the oldest copy that reports to a barrier, if there is one.
bool finish_a_transfer();

// --- pdl.cpp

void begin_pdl_launch();
void begin_pdl_block();  // hides the previous kernel's writes
void end_pdl_block();
const char* pdl_fault();  // after a launch's last block: null, or the rule that it broke

// --- wgmma.cpp

void reset_wgmma(unsigned threads);

// --- memory.cpp

struct Copy {
  unsigned char* to;
  unsigned char bytes[16];
  unsigned size;
  unsigned group;
};
Copy begin_copy(void* to, const void* bytes, unsigned size);
void deliver(const Copy& copy);
// This thread's copies that have not landed. The caller must deliver them.
std::vector<Copy> take_started_copies();

void reset_shared_memory(unsigned threads);
void check_copies_at_exit();
// Whether a byte just outside the block's shared memory was written, and its offset if so.
bool find_stray_shared_write(long* offset);

}  // namespace mq::host
