// The host twin of csrc/ptx/tma.cuh.
#pragma once
#include "ptx/l2_policy.cuh"
#include "ptx/mbarrier.cuh"

namespace mq {

template <class Policy>
MQ_DEVICE void tma_load_1d(void* to, const void* from, u32 bytes, Mbarrier* barrier, Policy) {
  host::require_global("tma_load_1d", from, 16);
  host::tma_load_1d(to, from, bytes, barrier);
}

// As HostDevice.tensor_map packs it.
struct TensorMap {
  const u8* first;
  i64 rows, columns, row_bytes, box_rows, unused[11];
};

MQ_DEVICE void prefetch_tensor_map(const TensorMap&) {}

MQ_DEVICE void tma_load_2d(void* to, const TensorMap& map, int row, int column, Mbarrier* barrier) {
  host::require_shared("tma_load_2d", to, 128 * map.box_rows, 1024);
  if (column % 8) host::fail("tma_load_2d: column %d is not on a 16-byte boundary", column);
  if (row < 0 || row + map.box_rows > map.rows) host::fail("tma_load_2d: row %d on, a GPU would pad, and slowly", row);
  static u16 tile[256][64];
  for (int r = 0; r < map.box_rows; ++r) {
    for (int c = 0; c < 64; ++c) {
      const bool inside = column + c >= 0 && column + c < map.columns;
      tile[r][c ^ r % 8 * 8] =
          inside ? reinterpret_cast<const u16*>(map.first + (row + r) * map.row_bytes)[column + c] : 0;
    }
  }
  host::tma_load_1d(to, tile, 128 * map.box_rows, barrier);
}

}  // namespace mq
