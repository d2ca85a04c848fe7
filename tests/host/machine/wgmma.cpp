// wgmma, a warp at a time. It runs as late as it may, at the wait that covers it, so whatever overwrites its operands
// or reads its accumulators before that gets a wrong result.
#include <cstring>
#include <deque>

#include "internal.h"

namespace mq::host {
namespace {

using Type = Wgmma::Type;

struct Pending {
  std::deque<Wgmma> started;
  std::deque<unsigned> group_sizes;
  unsigned uncommitted;
  bool is_open;
} pending[kMaxThreads];

float value_at(Type type, const void* values, int index) {
  if (type == Type::kF16 || type == Type::kBf16) {
    return to_float(type == Type::kBf16, static_cast<const unsigned short*>(values)[index]);
  }
  const unsigned byte = static_cast<const unsigned char*>(values)[index];
  if (type == Type::kInt8) return static_cast<signed char>(byte);
  if (type == Type::kE5m2) return to_float(false, byte << 8);
  return e4m3_to_float(byte);
}

void multiply(Pending* lanes) {
  using Rows = float __attribute__((vector_size(16 * sizeof(float))));
  const Wgmma first = lanes[0].started.front();
  const int per_word = first.a_type == Type::kF16 || first.a_type == Type::kBf16 ? 2 : 4;
  const unsigned b_bytes = first.a ? 128 : 64, warp = position.thread / kLanes % 4;
  // Half of a row's 32 bytes. The pieces of a row are permuted by the address bits from 128 up.
  const auto piece_of = [](unsigned start, unsigned row_bytes, unsigned row, unsigned half) {
    if (start % (8 * row_bytes) >= row_bytes || start % 32) fail("wgmma: offset %u is no step of a first row", start);
    const unsigned at = start + row * row_bytes + 16 * half;
    const unsigned char* piece = position.shared + (at ^ at / 128 % (row_bytes / 16) * 16);
    require_shared("wgmma", piece, 16, 16);
    return piece;
  };

  Rows a[32];
  for (int lane = 0; lane < kLanes; ++lane) {
    const Wgmma& own = lanes[lane].started.front();
    if (own.b != first.b || own.width != first.width) fail("wgmma: the lanes of a warp disagree");
    for (int i = 0; i < 4 * per_word; ++i) {
      const int word = i / per_word;
      const int row = lane / 4 + word % 2 * 8;
      a[(lane % 4 + word / 2 * 4) * per_word + i % per_word][row] =
          own.a ? value_at(own.a_type, own.a, i)
                : value_at(own.a_type, piece_of(own.shared_a, 128, 16 * warp + row, word / 2), lane % 4 * 4 + i % 4);
    }
  }
  for (unsigned token = 0; token < first.width; ++token) {
    Rows total = {};
    for (int half = 0; half < 2; ++half) {
      const unsigned char* piece = piece_of(first.b, b_bytes, token, half);
      for (int k = 0; k < 4 * per_word; ++k) total += a[4 * per_word * half + k] * value_at(first.b_type, piece, k);
    }
    for (int row = 0; row < 16; ++row) {
      void* accum = lanes[row % 8 * 4 + token % 8 / 2].started.front().accum;
      const int at = token / 8 * 4 + row / 8 * 2 + token % 2;
      const auto add = [&](auto* typed, auto value) { typed[at] = first.adds ? typed[at] + value : value; };
      // A float holds a step's 32 integer products exactly.
      first.a_type == Type::kInt8 ? add(static_cast<int*>(accum), int(total[row]))
                                  : add(static_cast<float*>(accum), float(total[row]));
    }
  }
  for (int lane = 0; lane < kLanes; ++lane) lanes[lane].started.pop_front();
}

void finish_groups(void* const* pending_groups) {
  Pending* lanes = pending + position.thread / kLanes * kLanes;
  while (lanes[0].group_sizes.size() > *static_cast<unsigned*>(pending_groups[0])) {
    for (unsigned i = 0; i < lanes[0].group_sizes.front(); ++i) multiply(lanes);
    for (int lane = 0; lane < kLanes; ++lane) lanes[lane].group_sizes.pop_front();
  }
}

}  // namespace

void reset_wgmma(unsigned threads) {
  for (unsigned thread = 0; thread < threads; ++thread) {
    pending[thread].started.clear();
    pending[thread].group_sizes.clear();
    pending[thread].uncommitted = pending[thread].is_open = 0;
  }
}

void wgmma_fence() { pending[position.thread].is_open = true; }

void start_wgmma(const Wgmma& wgmma) {
  Pending& mine = pending[position.thread];
  if (!mine.is_open) fail("wgmma without wgmma_fence before it");
  mine.started.push_back(wgmma);
  ++mine.uncommitted;
}

void wgmma_commit() {
  Pending& mine = pending[position.thread];
  mine.group_sizes.push_back(mine.uncommitted);
  mine.uncommitted = mine.is_open = 0;
}

void wgmma_wait(unsigned pending_groups) { across_warp(finish_groups, &pending_groups); }

}  // namespace mq::host
