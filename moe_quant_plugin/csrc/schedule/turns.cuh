// The order in which the wgmma kernel's blocks take their jobs. A turn is an item of the schedule by a block of rows.
//
// Blocks that run together cover a band of items by some rows, so that they share both operands in L2. That works only
// while they keep in step. Routed experts' jobs differ in length, so there a block draws its turns from a counter.
#pragma once
#include "mainloop/operands.cuh"

namespace mq {

template <class Schedule, class Params, class Tile>
class Turns {
  // With a prime, a block that does not draw seldom meets the same place in each band, so it gets long and short items.
  static constexpr u32 kBand = 13;
  // Short jobs cannot hide the wait for a draw. Long ones keep in step better if it comes as late as it can.
  static constexpr bool kDrawsEarly = Tile::kTokens <= 64;

 public:
  MQ_DEVICE explicit Turns(const Params& params) : params_(params), items_(Schedule::count_items(params.schedule)) {}

  MQ_DEVICE u32 count() const { return items_ * params_.row_blocks; }

  // Calls visit(row block, run, slot_of) for each run of a turn.
  template <class Visit>
  MQ_DEVICE void each_job(u32 turn, Visit visit) const {
    const u32 band_size = kBand * params_.row_blocks, first = turn / band_size * kBand, place = turn % band_size;
    const u32 height = items_ - first < kBand ? items_ - first : kBand;
    Schedule::each_run(params_.schedule, first + place % height, [&](Run run, auto slot_of) {
      run.span = run.span.cut_at(params_.weights.chunks);
      visit(place / height, run, slot_of);
    });
  }

  // The same for all of this block's turns. All producers call this together, and share `drawn`.
  template <class Visit>
  MQ_DEVICE void each_own_job(u32 (&drawn)[2], Visit visit) const {
#pragma unroll 1
    for (u32 turn = block_x(), lap = 0; turn < count(); lap ^= 1) {
      if constexpr (Schedule::kDrawsTurns) {
        // There is one draw for each turn, which leaves the counter at zero for the next GEMM.
        const auto draw_next = [&] {
          return thread_index() == 0 ? draw(Schedule::turn_counter(params_.schedule), count()) : 0;
        };
        const u32 early = kDrawsEarly ? draw_next() : 0;
        each_job(turn, visit);
        const u32 next = kDrawsEarly ? early : draw_next();
        if (thread_index() == 0) drawn[lap] = next;
        sync_some<Tile::kProducers, 2>();
        turn = grid_x() + from_lane(drawn[lap], 0);
      } else {
        each_job(turn, visit);
        turn += grid_x();
      }
    }
  }

 private:
  const Params& params_;
  u32 items_;
};

}  // namespace mq
