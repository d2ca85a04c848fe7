// The worst case of programmatic dependent launch: until a block's pdl_wait, none of the previous kernel's writes have
// happened. A kernel that loads one of them too early then computes with the old bytes.
#include <algorithm>

#include "internal.h"

namespace mq::host {
namespace {

unsigned char* const* stale_addresses;
unsigned char* stale_bytes;
size_t stale_count;

}  // namespace

// For the next launches: the address and the old value of each byte that the previous kernel changed.
extern "C" void mq_set_stale_bytes(unsigned char* const* addresses, unsigned char* old_values, size_t count) {
  stale_addresses = addresses;
  stale_bytes = old_values;
  stale_count = count;
}

void swap_stale_bytes() {
  for (size_t i = 0; i < stale_count; ++i) std::swap(*stale_addresses[i], stale_bytes[i]);
}

void pdl_wait() {
  if (!position.has_waited) swap_stale_bytes();
  position.has_waited = true;
}

}  // namespace mq::host
