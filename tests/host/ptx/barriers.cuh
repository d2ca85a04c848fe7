// The host twin of csrc/ptx/barriers.cuh.
#pragma once
#include "ptx/memory.cuh"

namespace mq {

struct Barrier {
  u64 state;
};

MQ_DEVICE void init_barrier(Barrier* barrier, u32 arrivals) { host::init_barrier(barrier, arrivals); }
MQ_DEVICE void fence_for_async_units() {}
MQ_DEVICE void arrive_at(Barrier* barrier) { host::arrive_at(barrier, 0); }
MQ_DEVICE void arrive_expecting(Barrier* barrier, u32 bytes) { host::arrive_at(barrier, bytes); }
MQ_DEVICE void arrive_after_copies(Barrier* barrier) { host::arrive_after_copies(barrier); }
MQ_DEVICE void wait_at(Barrier* barrier, u32 parity) { host::wait_at(barrier, parity); }

MQ_DEVICE bool is_elected() { return thread_index() % 32 == 0; }

MQ_DEVICE void copy_bulk(void* to, const void* from, u32 bytes, Barrier* barrier) {
  host::require_global("copy_bulk", from, 16);
  host::copy_bulk(to, from, bytes, barrier);
}

// As HostDevice.map_rows packs it.
struct RowMap {
  const u8* first;
  i64 rows, columns, row_bytes, tile_rows, unused[11];
};

MQ_DEVICE void prefetch_map(const RowMap&) {}

MQ_DEVICE void copy_tile(void* to, const RowMap& map, int row, int column, Barrier* barrier) {
  host::require_shared("copy_tile", to, 128 * map.tile_rows, 1024);
  if (column % 8) host::fail("copy_tile: column %d is not on a 16-byte boundary", column);
  if (row < 0 || row + map.tile_rows > map.rows) host::fail("copy_tile: row %d on, a GPU would pad, and slowly", row);
  static u16 tile[256][64];
  for (int r = 0; r < map.tile_rows; ++r) {
    for (int c = 0; c < 64; ++c) {
      const bool inside = column + c >= 0 && column + c < map.columns;
      tile[r][c ^ r % 8 * 8] =
          inside ? reinterpret_cast<const u16*>(map.first + (row + r) * map.row_bytes)[column + c] : 0;
    }
  }
  host::copy_bulk(to, tile, 128 * map.tile_rows, barrier);
}

}  // namespace mq
