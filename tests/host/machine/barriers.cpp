// Barriers in shared memory, and the copies that report to them. A copy lands only when no thread can run without it.
#include <cstring>
#include <deque>
#include <map>
#include <vector>

#include "internal.h"

namespace mq::host {
namespace {

struct BarrierState {
  unsigned arrivals, awaited, phase;
  long bytes;
  std::vector<unsigned> waiting;
};

struct Transfer {
  std::vector<Copy> copies;
  const void* barrier;
  unsigned arrivals, bytes;
};

std::map<const void*, BarrierState> barriers;
std::deque<Transfer> transfers;

BarrierState& state_of(const void* barrier) {
  const auto found = barriers.find(barrier);
  if (found == barriers.end()) fail("the barrier at %p is not initialized", barrier);
  return found->second;
}

void count(const void* barrier, unsigned arrivals, long bytes) {
  BarrierState& state = state_of(barrier);
  if (arrivals > state.awaited) fail("the barrier at %p has more arrivals than it expects", barrier);
  state.awaited -= arrivals;
  state.bytes += bytes;
  if (state.awaited || state.bytes) return;
  state.awaited = state.arrivals;
  state.phase ^= 1;
  for (unsigned thread : state.waiting) resume(thread);
  state.waiting.clear();
}

}  // namespace

void reset_barriers() {
  barriers.clear();
  transfers.clear();
}

bool finish_a_transfer() {
  if (transfers.empty()) return false;
  const Transfer& transfer = transfers.front();
  for (const Copy& copy : transfer.copies) deliver(copy);
  count(transfer.barrier, transfer.arrivals, -long{transfer.bytes});
  transfers.pop_front();
  return true;
}

void mbarrier_init(void* barrier, unsigned arrivals) {
  require_shared("mbarrier_init", barrier, 8, 8);
  barriers[barrier] = {arrivals, arrivals, 0, 0, {}};
}

void mbarrier_arrive(void* barrier, unsigned expected_bytes) { count(barrier, 1, expected_bytes); }

void cp_async_mbarrier_arrive(void* barrier) { transfers.push_back({take_started_copies(), barrier, 1, 0}); }

void mbarrier_wait(void* barrier, unsigned parity) {
  while (state_of(barrier).phase == parity) {
    state_of(barrier).waiting.push_back(position.thread);
    suspend();
  }
}

void tma_load_1d(void* to, const void* from, unsigned bytes, void* barrier) {
  if (bytes % 16) fail("tma_load_1d: %u bytes is not a multiple of 16", bytes);
  Transfer& transfer = transfers.emplace_back(Transfer{{}, barrier, 0, bytes});
  for (unsigned at = 0; at < bytes; at += 16) {
    transfer.copies.push_back(begin_copy(static_cast<char*>(to) + at, static_cast<const char*>(from) + at, 16));
  }
}

}  // namespace mq::host
