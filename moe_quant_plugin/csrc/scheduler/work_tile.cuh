// What the schedulers have in common.
//
// A scheduler cuts a GEMM's M into M blocks: up to kBlockM slots that use the same matrix. An M block and a block of N
// make a work tile. A scheduler is a template over <kBlockM, kThreads> with a Params struct, and serves these kernels:
//
//   MarlinGemm   constructs it in every block, as Scheduler(params, m_block, smem), and reads `expert`, `count` and
//                `slot(index)`. SkinnyGemm does so with DenseScheduler.
//   WgmmaGemm    calls the static `count_m_blocks(params)` and `for_each_tile(params, m_block, visit)`, which calls
//                visit(WorkTile, slot_of). slot_of(token) is -1 where the tile has no token.
#pragma once
#include "ptx/thread.cuh"

namespace mq {

// A range of K, in chunks. `first` is even, since a wgmma stage has two. The default is all of K.
struct ChunkRange {
  int first = 0;
  int end = 0x7fffffff;

  MQ_DEVICE ChunkRange cut_at(int chunk) const { return {first, end < chunk ? end : chunk}; }
  MQ_DEVICE int stages() const { return (end - first + 1) / 2; }
};

struct WorkTile {
  int expert;
  int valid_m;        // how many of the tile's tokens exist
  int first_row = 0;  // of the activations with kRowsAreConsecutive, and of the results with kStoresSorted
  ChunkRange chunks = {};
  bool is_early = false;         // see below
  bool is_only_m_block = false;  // it is known that no other tile reads these weights
};

// What a scheduler tells the kernels about itself. Each derives from this, and hides the members that differ.
struct SchedulerTraits {
  static constexpr int kSmemBytes = 0;               // that the kernel must provide
  static constexpr bool kMayExceedBlockM = false;    // `count` can be above kBlockM, so MarlinGemm loops over it
  static constexpr bool kReadsRouting = true;        // it loads ids or counts from global memory
  static constexpr bool kRowsAreConsecutive = true;  // so WgmmaGemm can load activations by TMA
  static constexpr bool kStoresSorted = false;       // results go to consecutive rows, and not to their slots' rows
  static constexpr bool kIsDynamic = false;          // it has a `tile_counter`; see scheduler/tile_scheduler.cuh
  static constexpr bool kMayHalveTiles = false;      // an index has one tile, of known length, so waves are regular
  static constexpr bool kHasCheapFirstTile = true;   // cheap enough for WgmmaGemm to find it twice, for a prefetch
  static constexpr bool kOverlapsGemms = false;      // it has `count_early`, and an `is_early` of its own
  static constexpr bool is_early = false;
};

// Whether the kernel just before a GEMM may still be writing the ids or counts that its scheduler reads.
//
// They are settled for the second GEMM of a call: the first has waited for them before it let any later kernel start,
// by rule 2 of ptx/pdl.cuh. The host says which it is, in GemmSpec.routing_is_settled.
enum class RoutingState { kInFlight, kSettled };

// Whether a GEMM may run its scheduler before the PDL wait, to prefetch the right expert's weights.
template <class Scheduler, RoutingState kRouting>
constexpr bool kMayScheduleBeforePdlWait = !Scheduler::kReadsRouting || kRouting == RoutingState::kSettled;

// The two GEMMs of a sorted MoE call overlap, so that the second fills the SMs which the first's last wave leaves idle.
// The M blocks before that wave are *early*:
//
//   The first GEMM    lets the second start only when it has finished all early M blocks, by pdl_publish.
//   The second GEMM   begins with those, and makes its PDL wait only before its first late one.
//
// No block ever polls for another, so nothing can hang, however few blocks the card runs at once. The host says how
// many M blocks are late, and makes them all so if a launch comes between the GEMMs.

}  // namespace mq
