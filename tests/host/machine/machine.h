// What the twins in ptx/ ask of the simulated GPU. Every kernel includes this, so it includes nothing itself.
#pragma once

namespace mq::host {

constexpr int kLanes = 32;

struct Position {
  unsigned thread;
  unsigned block[3];
  unsigned grid[3];
  unsigned char* shared;
  unsigned shared_bytes;
};

// Of the thread that is running.
extern Position position;

// Ends the launch with a message that Python raises.
[[noreturn]] void fail(const char* format, ...) __attribute__((format(printf, 1, 2)));

// --- threads.cpp

void sync_block();
void named_barrier_sync(unsigned threads, unsigned name);

// Waits for the warp's 32 lanes, then calls `operation` once with each lane's `operands`.
using WarpOperation = void (*)(void* const* operands_by_lane);
void across_warp(WarpOperation operation, void* operands);

// --- pdl.cpp

void pdl_wait();
void pdl_launch_dependents();
void pdl_publish();

// --- memory.cpp

void require_shared(const char* what, const void* address, unsigned bytes, unsigned alignment);
void require_global(const char* what, const void* address, unsigned alignment);

// Takes the 4 or 16 bytes now, and leaves poison at `to` until the wait that covers them.
void start_copy(void* to, const void* bytes, unsigned size);
void cp_async_commit();
void cp_async_wait(unsigned pending_groups);

// --- barriers.cpp

void mbarrier_init(void* barrier, unsigned arrivals);
void mbarrier_arrive(void* barrier, unsigned expected_bytes);
void cp_async_mbarrier_arrive(void* barrier);
void mbarrier_wait(void* barrier, unsigned parity);
void tma_load_1d(void* to, const void* from, unsigned bytes, void* barrier);

// --- wgmma.cpp

struct Wgmma {
  enum class Type { kF16, kBf16, kE5m2, kE4m3, kInt8 };
  Type a_type, b_type;
  unsigned width;
  bool adds;
  void* accum;  // ints for kInt8, else floats
  const unsigned* a;
  unsigned b;         // an offset in shared memory
  unsigned shared_a;  // the same, if `a` is null; b's rows then have 64 bytes
};
void wgmma_fence();
void start_wgmma(const Wgmma& wgmma);
void wgmma_commit();
void wgmma_wait(unsigned pending_groups);

// --- numbers.cpp

float to_float(bool is_bf16, unsigned short bits);
float e4m3_to_float(unsigned char byte);
unsigned round_to_pair(bool is_bf16, float first, float second);
unsigned round_to_e4m3(float value);
unsigned multiply_pairs(bool is_bf16, unsigned a, unsigned b);
unsigned subtract_pairs(bool is_bf16, unsigned a, unsigned b);

struct MmaOperands {
  float* accum;
  const unsigned* a;
  unsigned b[2];
};
void mma_f16(void* const* operands_by_lane);
void mma_bf16(void* const* operands_by_lane);

struct IntegerMmaOperands {
  int* accum;
  const unsigned* a;
  unsigned b[2];
};
void mma_int8(void* const* operands_by_lane);

struct MatrixOperands {
  unsigned* to;
  const void* row;
};
void ldmatrix_x4(void* const* operands_by_lane);

}  // namespace mq::host
