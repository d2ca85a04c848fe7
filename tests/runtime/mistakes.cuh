// Kernels with one mistake each, for the checks that must find it.
#pragma once
#include "ptx/arithmetic.cuh"
#include "ptx/mma.cuh"
#include "ptx/pdl.cuh"

namespace mq {

enum Mistake {
  kNone,
  kNoKernelWait,
  kDependentsBeforeWait,
  kNoCopy,
  kNoCommit,
  kNoCopyWait,
  kNoBarrier,
  kStoreDuringCopy,
  kMisalignedCopy,
  kMisalignedStore,
  kCopyPastShared,
  kWritePastShared,
  kReadPastShared,
  kWildRead,
  kHalfWarpBallot,
  kWritePastOutput,
  kWriteBeforeOutput,
  kReadPastInput,
  kUnusedReadPastInput,
};

// Reverses 64 vectors through shared memory. The mistake is a parameter, so that one library has them all.
struct Flawed {
  struct Params {
    Quad* input;
    Quad* out;
    i64 mistake;
  };
  static constexpr int kThreads = 64;
  static constexpr int kSmemBytes = 64 * 16;

  static MQ_DEVICE Quad* shifted(Quad* address, int bytes) {
    return reinterpret_cast<Quad*>(reinterpret_cast<u8*>(address) + bytes);
  }

  static MQ_DEVICE void run(const Params& p) {
    const auto has = [&](Mistake mistake) { return p.mistake == mistake; };
    const int i = thread_index();
    Quad* staged = reinterpret_cast<Quad*>(dynamic_smem());
    if (has(kDependentsBeforeWait)) pdl_launch_dependents();
    if (!has(kNoKernelWait)) pdl_wait();

    Quad* from = has(kWildRead) ? nullptr : shifted(p.input + i + has(kReadPastInput), 8 * has(kMisalignedCopy));
    if (!has(kNoCopy)) cp_async(staged + i + has(kCopyPastShared), from);
    if (has(kStoreDuringCopy)) staged[i] = {};
    if (!has(kNoCommit)) cp_async_commit();
    if (!has(kNoCopyWait)) cp_async_wait<0>();
    if (!has(kNoBarrier)) sync_block();

    if (has(kWritePastShared)) staged[64] = {};
    if (has(kHalfWarpBallot) && i % 2) ballot(true);
    if (has(kUnusedReadPastInput)) prefetch_l2(p.input, 65 * 16);
    Quad* to = shifted(p.out + i + has(kWritePastOutput) - has(kWriteBeforeOutput), 4 * has(kMisalignedStore));
    *to = staged[63 - i + has(kReadPastShared)];
  }
};

// Keeps 96 values alive at once, which spill if eight blocks must share an SM.
struct Hoard {
  struct Params {
    volatile float* input;
    volatile float* out;
  };
  static constexpr int kThreads = 256;
  static constexpr int kSmemBytes = 0;

  static MQ_DEVICE void run(const Params& p) {
    float kept[96];
#pragma unroll
    for (int i = 0; i < 96; ++i) kept[i] = p.input[i * kThreads + thread_index()];
#pragma unroll
    for (int i = 0; i < 96; ++i) p.out[i * kThreads + thread_index()] = kept[95 - i];
  }
};

}  // namespace mq
