// Loads the Marlin main loop's pipeline stages from global memory, 16 bytes a thread at a time. A stage holds:
//
//   activations   [slab][token][128 bytes], with the 128-byte swizzle, so that ldmatrix has no bank conflicts.
//                 A slab is one chunk of 16-bit values, or two of 8-bit ones.
//   codes         [chunk][tile][kTileBytes]
//   records       [chunk][tile][kRecordBytes]. A record that serves two chunks is there twice.
//   block scales  [slab][token], if the activations have them
#pragma once
#include "mainloop/operands.cuh"
#include "ptx/copies.cuh"

namespace mq {

// Maps threads to the 16-byte vectors of one of those arrays, which has kChunks chunks of kVectors vectors. A thread
// copies the same vectors of each chunk that it visits, so it needs one pointer for each.
template <u32 kVectors, u32 kChunks, u32 kThreads>
struct ThreadMap {
  static constexpr int kPasses = (kVectors + kThreads - 1) / kThreads;  // over a chunk larger than the block
  static constexpr int kChunksAtOnce = kMin<kChunks, kMax<kThreads / kVectors, 1>>;  // if chunks are smaller than it
  static constexpr int kCopies = (kChunks + kChunksAtOnce - 1) / kChunksAtOnce * kPasses;  // of a thread, at most

  static MQ_DEVICE int copy_index(int pass, int chunk) { return chunk / kChunksAtOnce * kPasses + pass; }
  static MQ_DEVICE u32 vector(int pass) {
    return kPasses > 1 ? thread_index() + pass * kThreads : thread_index() % kVectors;
  }
  static MQ_DEVICE int first_chunk() { return kPasses > 1 ? 0 : thread_index() / kVectors; }

  // Thread i's first copy goes to vector i of the array. This is how many bytes further on another of its copies goes.
  static MQ_DEVICE u32 smem_offset(int pass, int chunk) { return (pass * kThreads + chunk * kVectors) * 16; }

  // Calls copy(pass, chunk) for this thread's vectors of the first `chunks`. `chunk` counts from first_chunk().
  template <class Copy>
  static MQ_DEVICE void for_each(int chunks, Copy copy) {
    if (kChunksAtOnce * kVectors < kThreads && thread_index() >= kChunksAtOnce * kVectors) return;
#pragma unroll
    for (int chunk = 0; chunk < kChunks; chunk += kChunksAtOnce) {
      if (chunk + kChunksAtOnce <= chunks || first_chunk() + chunk < chunks) {
#pragma unroll
        for (int pass = 0; pass < kPasses; ++pass) {
          if (kVectors % kThreads == 0 || vector(pass) < kVectors) copy(pass, chunk);
        }
      }
    }
  }
};

template <class Format, class Tile>
class StageLoader {
 public:
  static constexpr int kSlabChunks = Format::kMmaK / 16, kSlabs = Tile::kStageChunks / kSlabChunks;
  static constexpr int kSlabBytes = Tile::kBlockM * 128;
  static constexpr int kCodeBytes = Tile::kTilesN * Format::kTileBytes;      // of one chunk
  static constexpr int kRecordBytes = Tile::kTilesN * Format::kRecordBytes;  // of one chunk
  static constexpr int kCodesOffset = kSlabs * kSlabBytes;
  static constexpr int kRecordsOffset = kCodesOffset + Tile::kStageChunks * kCodeBytes;
  static constexpr int kBlockScalesOffset = kRecordsOffset + Tile::kStageChunks * kRecordBytes;
  static constexpr int kStageBytes =
      (kBlockScalesOffset + Format::kHasBlockScales * kSlabs * 4 * Tile::kBlockM + 127) / 128 * 128;

  static_assert(Tile::kWarpChunks % kSlabChunks == 0, "a warp takes whole slabs");
  static_assert(Format::kRecordBytes % 16 == 0, "records are copied in whole vectors");
  static_assert(Tile::kThreads % 64 == 0, "a thread's tokens are a multiple of 8 apart, so they share one swizzle");
  static_assert(!Format::kHasBlockScales || Tile::kThreads >= Tile::kBlockM, "a thread copies one token's scales");
  static_assert(!Format::kHasBlockScales || kHasCpAsync, "block scales come by cp.async");
  static_assert(kHasCpAsync ? Tile::kStages >= 2 : Tile::kStages <= 2,
                "a stage is in flight while another is read; on Turing only one is, in registers");

  // `slot_of(token)` is called only for the first `valid_m` tokens. The other rows of a stage are never written, and
  // the epilogue drops their accumulators.
  template <class SlotOf>
  MQ_DEVICE StageLoader(const Weights& weights, const Input& input, int expert, int first_tile, int valid_m,
                        SlotOf slot_of)
      : weights_(weights), input_(input), valid_m_(valid_m) {
#pragma unroll
    for (int pass = 0; pass < CodeMap::kPasses; ++pass) {
      const u32 byte = CodeMap::vector(pass) * 16;
      codes_[pass] = weights.first_codes<Format>(expert, first_tile + byte / Format::kTileBytes) +
                     byte % Format::kTileBytes + CodeMap::first_chunk() * kChunkStride;
    }
    if constexpr (kRecordBytes > 0) {
#pragma unroll
      for (int pass = 0; pass < RecordMap::kPasses; ++pass) {
        const u32 byte = RecordMap::vector(pass) * 16;
        records_[pass] = weights.first_record<Format>(expert, first_tile + byte / Format::kRecordBytes) +
                         byte % Format::kRecordBytes;
      }
    }
    column_ = InputMap::first_chunk() * 64 + thread_index() % 8 * 8 - input.lead;
#pragma unroll
    for (int pass = 0; pass < InputMap::kPasses; ++pass) {
      const int token = InputMap::vector(pass) / 8;
      rows_[pass] = input.at(input.row_of(slot_of(token < valid_m ? token : 0)), column_);
    }
    if (Format::kHasBlockScales && thread_index() < valid_m) block_scales_ = input.first_scale(slot_of(thread_index()));
  }

  // Starts loading the next stage, as one cp.async group. Past the end of K the group is empty, which keeps the count
  // of pending groups the same for `wait`.
  MQ_DEVICE void load(u8* stage) {
    for_each_copy(stage, weights_.chunks - chunk_, [&](auto... copy) { copies_.start(copy...); });
    if constexpr (Format::kHasBlockScales) load_block_scales(reinterpret_cast<float*>(stage + kBlockScalesOffset));
    copies_.commit();

    chunk_ += Tile::kStageChunks;
    column_ += kSlabs * 64;
#pragma unroll
    for (int pass = 0; pass < CodeMap::kPasses; ++pass) codes_[pass] += Tile::kStageChunks * kChunkStride;
#pragma unroll
    for (int pass = 0; pass < InputMap::kPasses; ++pass) rows_[pass] += kSlabs * 64;
  }

  // Completes this thread's copies to the oldest stage, which were started with `left` chunks of K to go.
  MQ_DEVICE void wait(u8* stage, int left) {
    if constexpr (kHasCpAsync) {
      cp_async_wait<Tile::kStages - 2>();
    } else {
      for_each_copy(stage, left, [&](int index, void* to, auto...) { copies_.land(index, to); });
    }
  }

 private:
  static constexpr int kChunkStride = 4 * Format::kTileBytes;  // of a tile's codes in global memory
  using CodeMap = ThreadMap<kCodeBytes / 16, Tile::kStageChunks, Tile::kThreads>;
  using RecordMap = ThreadMap<kMax<kRecordBytes / 16, 1>, Tile::kStageChunks, Tile::kThreads>;
  using InputMap = ThreadMap<kSlabBytes / 16, kSlabs, Tile::kThreads>;

  static constexpr int kFirstRecordCopy = CodeMap::kCopies, kFirstInputCopy = kFirstRecordCopy + RecordMap::kCopies;

  MQ_DEVICE void load_block_scales(float* to) const {
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      if (thread_index() < valid_m_ && chunk_ + 2 * slab < weights_.chunks) {
        const float* from = block_scales_ + (chunk_ / 2 + slab) * u64{input_.scale_block_stride};
        cp_async_float(to + slab * Tile::kBlockM + thread_index(), from);
      }
    }
  }

  // Calls visit(index, to, from, policy) for weights, and visit(index, to, from, inside) for activations.
  template <class Visit>
  MQ_DEVICE void for_each_copy(u8* stage, int left, Visit visit) {
    if (left >= Tile::kStageChunks) {
      for_each_copy_of(stage, Tile::kStageChunks, visit);  // with a constant, no copy of a full stage needs a predicate
    } else if (Tile::kStageChunks > 1 && left > 0) {
      for_each_copy_of(stage, left, visit);
    }
  }

  template <class Visit>
  MQ_DEVICE void for_each_copy_of(u8* stage, int chunks, Visit visit) {
    const auto policy = weights_policy<Tile>();
    u8* const own = copy_destination(stage + plain_offset_, policy);
    CodeMap::for_each(chunks, [&](int pass, int chunk) {
      visit(CodeMap::copy_index(pass, chunk), own + kCodesOffset + CodeMap::smem_offset(pass, chunk),
            codes_[pass] + chunk * kChunkStride, policy);
    });
    if constexpr (kRecordBytes > 0) {
      RecordMap::for_each(chunks, [&](int pass, int chunk) {
        const u32 record = weights_.record_of<Format>(chunk_ + RecordMap::first_chunk() + chunk);
        visit(kFirstRecordCopy + RecordMap::copy_index(pass, chunk),
              own + kRecordsOffset + RecordMap::smem_offset(pass, chunk),
              records_[pass] + record * u64{4 * Format::kRecordBytes}, policy);
      });
    }
    InputMap::for_each((chunks + kSlabChunks - 1) / kSlabChunks, [&](int pass, int slab) {
      // Columns outside the activations are filled with zeros, which cancel the weights' padding.
      const bool inside = static_cast<u32>(column_ + slab * 64) < input_.columns;
      if (InputMap::vector(pass) / 8 < valid_m_) {
        visit(kFirstInputCopy + InputMap::copy_index(pass, slab),
              stage + swizzled_offset_ + InputMap::smem_offset(pass, slab), rows_[pass] + slab * 64, inside);
      }
    });
  }

  Copies<kFirstInputCopy + InputMap::kCopies> copies_;
  const u32 plain_offset_ = keep_in_register(16 * thread_index());
  const u32 swizzled_offset_ = keep_in_register(16 * (thread_index() ^ thread_index() / 8 % 8));
  const Weights& weights_;
  const Input& input_;
  const u32 valid_m_;
  const u8* codes_[CodeMap::kPasses];
  const u8* records_[RecordMap::kPasses];
  const u16* rows_[InputMap::kPasses];
  const float* block_scales_ = nullptr;  // of token thread_index()
  int column_;
  int chunk_ = 0;
};

}  // namespace mq
