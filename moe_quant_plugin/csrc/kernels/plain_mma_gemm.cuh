// A linear layer of 16-bit weights for a few tokens, on mma.sync. Block (x, y) takes N block x and M block y.
//
// As in the skinny main loop, the warps share K, and each has a cp.async pipeline of its own. A stage has 128 columns
// of the block's rows of weights, and then of its tokens, with the 128-byte swizzle.
#pragma once
#include "mainloop/plain_operands.cuh"
#include "ptx/arithmetic.cuh"
#include "ptx/mma.cuh"
#include "ptx/pdl.cuh"

namespace mq {

template <class T, int kBlockM, int kBlockN, int kWarps, int kStages>
struct PlainMmaGemm {
  using Params = PlainGemmParams;
  static constexpr int kTilesM = kBlockM / 8, kTilesN = kBlockN / 16, kRows = kBlockN + kBlockM;
  static constexpr int kVectors = 16, kStageBytes = kRows * kVectors * 16, kWarpBytes = kStages * kStageBytes;
  static constexpr int kThreads = 32 * kWarps, kSmemBytes = kWarps * kWarpBytes;
  static_assert(kBlockM % 8 == 0 && kBlockN % 16 == 0, "whole MMA tiles");
  static_assert(kThreads % kBlockN == 0, "a thread stores the same row for all its tokens");

  static MQ_DEVICE void run(const Params& params) {
    const u32 warp = shfl(thread_index() / 32, 0), first_row = block_x() * kBlockN, first_token = block_y() * kBlockM;
    u8* const stages = dynamic_smem() + warp * kWarpBytes;
    const Loader loader(params, first_row, first_token);
    pdl_wait();
    pdl_launch_dependents();

#pragma unroll
    for (int index = 0; index < kStages; ++index) {
      loader.load(stages + index * kStageBytes, (warp + index * kWarps) * kVectors);
    }
    // The bias is loaded first and converted last, so that the main loop hides its latency.
    const u32 own = thread_index() % kBlockN, row = first_row + own;
    u32 bias = params.bias && row < params.n ? static_cast<const u16*>(params.bias)[row] : 0;

    Accumulators accum = {};
    int index = 0;
#pragma unroll 1
    for (u32 vector = warp * kVectors; vector < params.vectors; vector += kWarps * kVectors) {
      cp_async_wait<kStages - 1>();
      sync_warp();  // all lanes' copies to this stage are complete
      multiply(stages + index * kStageBytes, accum);
      sync_warp();  // and all lanes have read it
      loader.load(stages + index * kStageBytes, vector + kStages * kWarps * kVectors);
      index = index + 1 == kStages ? 0 : index + 1;
    }

    // Add up the warps' results, in a fixed order.
#pragma unroll
    for (int i = 0; i < 4 * kTilesM * kTilesN; ++i) {
      const int n = i / 4 % kTilesN, m = i / 4 / kTilesN;
      results_of(warp)[8 * m + lane() % 4 * 2 + i % 2][16 * n + i % 4 / 2 * 8 + lane() / 4] = accum[n][m][i % 4];
    }
    sync_block();
    fence_operand(bias);
    if (row >= params.n) return;
#pragma unroll 1
    for (u32 i = thread_index() / kBlockN; i < kBlockM && first_token + i < params.m; i += kThreads / kBlockN) {
      float total = 0;
#pragma unroll
      for (int part = 0; part < kWarps; ++part) total += results_of(part)[i][own];
      total += to_float<T>(bias);
      static_cast<u16*>(params.out)[u64{first_token + i} * params.n + row] = round_to_pair<T>(total, total);
    }
  }

 private:
  using Accumulators = float[kTilesN][kTilesM][4];
  using Results = float[kBlockM][kBlockN + 4];  // padded against bank conflicts
  static_assert(sizeof(Results) <= kWarpBytes, "a warp's results overwrite its own stages");

  static MQ_DEVICE u32 lane() { return thread_index() % 32; }
  static MQ_DEVICE u32 offset_of(u32 row, u32 vector) { return (row * kVectors + (vector ^ row % 8)) * 16; }
  static MQ_DEVICE Results& results_of(u32 warp) {
    return *reinterpret_cast<Results*>(dynamic_smem() + warp * kWarpBytes);
  }

  // Half a warp copies a row of a stage.
  class Loader {
   public:
    // A block may reach past the last row of weights. It reads that one again, and drops the results.
    MQ_DEVICE Loader(const Params& params, u32 first_row, u32 first_token) : vectors_(params.vectors) {
#pragma unroll
      for (int pass = 0; pass < kRows / 2; ++pass) {
        if (2 * pass < kBlockN) {
          const u32 row = first_row + row_of(pass);
          rows_[pass] = params.weights + u64{row < params.n ? row : params.n - 1} * params.vectors * 16;
        } else {
          const u32 token = first_token + row_of(pass) - kBlockN;
          rows_[pass] = token < params.m ? params.x + token * params.x_row_bytes : nullptr;
        }
      }
    }

    // Starts loading a stage, as one cp.async group. Both operands are filled with zeros past the end of K.
    MQ_DEVICE void load(u8* stage, u32 first_vector) const {
      const u32 own = lane() % kVectors, vector = first_vector + own;
      if (first_vector < vectors_) {
#pragma unroll
        for (int pass = 0; pass < kRows / 2; ++pass) {
          u8* to = stage + offset_of(row_of(pass), own);
          const bool inside = vector < vectors_;
          if (2 * pass < kBlockN) {
            cp_async_zfill(copy_destination(to, evict_first()), rows_[pass] + 16 * vector, inside, evict_first());
          } else if (rows_[pass]) {
            cp_async_zfill(to, rows_[pass] + 16 * vector, inside);
          }
        }
      }
      cp_async_commit();
    }

   private:
    static MQ_DEVICE u32 row_of(int pass) { return 2 * pass + lane() / kVectors; }

    const u32 vectors_;
    const u8* rows_[kRows / 2];  // null for a token that does not exist
  };

  static MQ_DEVICE void multiply(const u8* stage, Accumulators& accum) {
#pragma unroll
    for (int vector = 0; vector < kVectors; vector += 4) {  // two steps
      u32 b[kTilesM][4];
#pragma unroll
      for (int m = 0; m < kTilesM; ++m) {
        ldmatrix_x4(b[m], stage + offset_of(kBlockN + 8 * m + lane() % 8, vector + lane() / 8));
      }
#pragma unroll
      for (int i = 0; i < 2 * kTilesN; ++i) {
        const int n = i / 2, step = i % 2;
        u32 a[4];
        ldmatrix_x4(a, stage + offset_of(16 * n + lane() % 16, vector + 2 * step + lane() / 16));
#pragma unroll
        for (int m = 0; m < kTilesM; ++m) mma<T>(accum[n][m], a, b[m][2 * step], b[m][2 * step + 1]);
      }
    }
  }
};

}  // namespace mq
