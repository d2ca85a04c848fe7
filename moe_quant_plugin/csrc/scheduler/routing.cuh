// The router's choices, and their sorted form. Slot s is choice s % top_k of token s / top_k.
#pragma once
#include "ptx/memory.cuh"

namespace mq {

struct Routing {
  const int* ids;         // [slot]
  const int* expert_map;  // from a global id to a local one, under expert parallelism; may be null
  int slots;
  u32 top_k;
  u32 experts;  // on this device
  u32 map_size;

  // The local expert that an id names, or -1. Any id is safe.
  MQ_DEVICE int local(int id) const {
    if (expert_map) id = static_cast<u32>(id) < map_size ? load_cg(expert_map + id) : -1;
    return static_cast<u32>(id) < experts ? id : -1;
  }

  MQ_DEVICE int expert_of(int slot) const { return local(load_cg(ids + slot)); }
};

// Up to kBlockM slots of one expert. An unused entry has a count of zero.
struct MBlock {
  int expert;
  int count;
  int first_row;  // how many slots the M blocks before it have
  int is_only;    // its expert has no other
};

struct SortCounters {
  int m_blocks;      // in use
  int slots;         // that an expert on this device serves
  u32 next_tile[2];  // of each GEMM, for scheduler/tile_scheduler.cuh; they start at zero
};

// What kernels/sort_slots.cuh writes. kernels/workspace.py places the three arrays.
struct SortedSlots {
  // [m_block][kBlockM], padded with -1. With a fixed stride, a block can load its slots and its MBlock at once.
  int* slots;
  MBlock* m_blocks;
  SortCounters* counters;
};

}  // namespace mq
