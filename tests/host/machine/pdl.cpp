// The worst case of programmatic dependent launch: until a block's pdl_wait, none of the previous kernel's writes have
// happened, but for those that it published. A kernel that loads one too early then computes with the old bytes.
#include <algorithm>
#include <vector>

#include "internal.h"

namespace mq::host {

// An allocation, and the bytes that the next kernel will find there before its wait.
struct Watched {
  const unsigned char* now;
  unsigned char* published;
  size_t size;
};

namespace {

unsigned char* const* stale_addresses;
unsigned char* stale_bytes;
size_t stale_count;

std::vector<Watched> watched;
std::vector<std::vector<unsigned char>> at_wait;  // each allocation, when this block waited

bool has_waited, has_launched_dependents;  // some thread of this block
bool any_waited, any_held_dependents_back;  // some block of this launch

void swap_stale_bytes() {
  for (size_t i = 0; i < stale_count; ++i) std::swap(*stale_addresses[i], stale_bytes[i]);
}

}  // namespace

// For the next launches: the address and the old value of each byte that the previous kernel changed.
extern "C" void mq_set_stale_bytes(unsigned char* const* addresses, unsigned char* old_values, size_t count) {
  stale_addresses = addresses;
  stale_bytes = old_values;
  stale_count = count;
}

extern "C" void mq_watch(const Watched* allocations, size_t count) { watched.assign(allocations, allocations + count); }

void begin_pdl_launch() { any_waited = any_held_dependents_back = false; }

void begin_pdl_block() {
  has_waited = has_launched_dependents = false;
  swap_stale_bytes();
}

void end_pdl_block() {
  if (!has_waited) swap_stale_bytes();
}

// In either case, the next kernel could start while the previous one still ran.
const char* pdl_fault() {
  if (!any_waited) return "every block finished without calling pdl_wait";
  return any_held_dependents_back ? nullptr : "in every block, pdl_launch_dependents came before pdl_wait";
}

void pdl_wait() {
  if (has_waited) return;
  swap_stale_bytes();
  any_waited = has_waited = true;
  any_held_dependents_back |= !has_launched_dependents;
  at_wait.clear();
  for (const Watched& one : watched) at_wait.emplace_back(one.now, one.now + one.size);
}

void pdl_launch_dependents() { has_launched_dependents = true; }

void pdl_publish() {
  if (!has_waited) fail("pdl_publish came before pdl_wait");
  if (has_launched_dependents) return;  // too late, or done by another thread
  has_launched_dependents = true;
  for (size_t i = 0; i < watched.size(); ++i) {
    for (size_t byte = 0; byte < watched[i].size; ++byte) {
      if (watched[i].now[byte] != at_wait[i][byte]) watched[i].published[byte] = watched[i].now[byte];
    }
  }
}

}  // namespace mq::host
