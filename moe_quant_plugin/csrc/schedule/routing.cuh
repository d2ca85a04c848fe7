// The router's choices. Slot s is choice s % top_k of token s / top_k.
#pragma once
#include "ptx/memory.cuh"

namespace mq {

struct Routing {
  const int* ids;
  const int* expert_map;  // may be null
  int slots;
  u32 top_k;
  u32 experts;
  u32 map_size;

  // The expert here that an id names, or -1.
  MQ_DEVICE int local(int id) const {
    if (expert_map) id = static_cast<u32>(id) < map_size ? load_fresh(expert_map + id) : -1;
    return static_cast<u32>(id) < experts ? id : -1;
  }

  MQ_DEVICE int expert_of(int slot) const { return local(load_fresh(ids + slot)); }
};

// Up to a tile of one expert's slots. Unused entries have no slots.
struct SlotRun {
  int expert;
  int count;
};

struct SlotCounters {
  u32 runs;   // in use
  u32 turns;  // zero, for schedule/turns.cuh
};

// What kernels/sort.cuh writes.
struct SlotLists {
  int* sorted;  // [run][tile], so that a block need not wait for its run to read them. Runs in use end in -1s.
  SlotRun* runs;
  SlotCounters* counters;
};

}  // namespace mq
