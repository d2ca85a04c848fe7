// Shared memory, asynchronous copies into it, and the checks on addresses.
#include <sanitizer/asan_interface.h>

#include <cstdint>
#include <cstring>
#include <vector>

#include "internal.h"

namespace mq::host {
namespace {

constexpr unsigned kMaxSharedBytes = 256 << 10;
constexpr unsigned kMarginBytes = 8 << 10;

// Both are NaN in FP16, BF16 and FP32. The margins differ so that a stray -1 shows too.
constexpr unsigned char kPoison = 0xff;
constexpr unsigned char kMargin[2] = {0xa5, 0xff};

alignas(1024) unsigned char arena[kMarginBytes + kMaxSharedBytes + kMarginBytes];

struct Copies {
  std::vector<Copy> started;
  size_t delivered;
  unsigned groups;
} copies[kMaxThreads];

const unsigned char* margin_pattern() {
  static const std::vector<unsigned char> pattern = [] {
    std::vector<unsigned char> bytes(kMarginBytes);
    for (unsigned i = 0; i < kMarginBytes; ++i) bytes[i] = kMargin[i % 2];
    return bytes;
  }();
  return pattern.data();
}

void require_aligned(const char* what, const void* address, unsigned alignment) {
  if (reinterpret_cast<uintptr_t>(address) % alignment) fail("%s: %p is not aligned to %u", what, address, alignment);
}

// On a GPU the copy may land at any time until the wait, so nothing else may be stored there meanwhile.
void require_untouched(const Copy& copy) {
  static_assert(kPoison == 0xff);
  uint64_t now[2] = {~0ull, ~0ull};
  memcpy(now, copy.to, copy.size);
  if (~(now[0] & now[1]) && memcmp(now, copy.bytes, copy.size)) {
    fail("shared memory at offset %td was written while a copy to it was under way", copy.to - position.shared);
  }
}

}  // namespace

void reset_shared_memory(unsigned threads) {
  position.shared = arena + kMarginBytes;
  unsigned char* end = position.shared + position.shared_bytes;
  ASAN_UNPOISON_MEMORY_REGION(arena, sizeof arena);
  memcpy(arena, margin_pattern(), kMarginBytes);
  memset(position.shared, kPoison, position.shared_bytes);
  memcpy(end, margin_pattern(), kMarginBytes);
  ASAN_POISON_MEMORY_REGION(arena, kMarginBytes);
  ASAN_POISON_MEMORY_REGION(end, arena + sizeof arena - end);
  for (unsigned thread = 0; thread < threads; ++thread) {
    copies[thread].started.clear();
    copies[thread].delivered = copies[thread].groups = 0;
  }
}

bool find_stray_shared_write(long* offset) {
  ASAN_UNPOISON_MEMORY_REGION(arena, sizeof arena);
  for (const unsigned char* margin : {+arena, position.shared + position.shared_bytes}) {
    if (!memcmp(margin, margin_pattern(), kMarginBytes)) continue;
    unsigned i = 0;
    while (margin[i] == kMargin[i % 2]) ++i;
    *offset = margin + i - position.shared;
    return true;
  }
  return false;
}

void require_shared(const char* what, const void* address, unsigned bytes, unsigned alignment) {
  const long offset = reinterpret_cast<intptr_t>(address) - reinterpret_cast<intptr_t>(position.shared);
  if (offset < 0 || offset + bytes > position.shared_bytes) {
    fail("%s: offset %ld is outside the %u bytes of shared memory", what, offset, position.shared_bytes);
  }
  require_aligned(what, address, alignment);
}

void require_global(const char* what, const void* address, unsigned alignment) {
  if (reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(arena) < sizeof arena) {
    fail("%s: the address is in shared memory, not in global memory", what);
  }
  require_aligned(what, address, alignment);
}

Copy begin_copy(void* to, const void* bytes, unsigned size) {
  require_shared("cp_async", to, size, size);
  Copy copy = {static_cast<unsigned char*>(to), {}, size, copies[position.thread].groups};
  memcpy(copy.bytes, bytes, size);
  memset(to, kPoison, size);
  return copy;
}

void deliver(const Copy& copy) {
  require_untouched(copy);
  memcpy(copy.to, copy.bytes, copy.size);
}

void start_copy(void* to, const void* bytes, unsigned size) {
  copies[position.thread].started.push_back(begin_copy(to, bytes, size));
}

std::vector<Copy> take_started_copies() {
  Copies& mine = copies[position.thread];
  std::vector<Copy> taken(mine.started.begin() + mine.delivered, mine.started.end());
  mine.started.resize(mine.delivered);
  return taken;
}

void cp_async_commit() { ++copies[position.thread].groups; }

void cp_async_wait(unsigned pending_groups) {
  Copies& mine = copies[position.thread];
  for (; mine.delivered < mine.started.size(); ++mine.delivered) {
    const Copy& copy = mine.started[mine.delivered];
    if (copy.group + pending_groups >= mine.groups) break;
    deliver(copy);
  }
}

void check_copies_at_exit() {
  const Copies& mine = copies[position.thread];
  for (size_t i = mine.delivered; i < mine.started.size(); ++i) require_untouched(mine.started[i]);
}

// Kernels are built with -fsanitize=alignment, since a CPU forgives a misaligned vector and a GPU does not.
// The compiler calls this with the start of its description of the access.
struct MisalignedAccess {
  const char* file;
  unsigned line;
};

extern "C" void __ubsan_handle_type_mismatch_v1_abort(const MisalignedAccess* access, const void* address) {
  fail("%s:%u: %p is not aligned for its type", access->file, access->line, address);
}

}  // namespace mq::host
