// Kernels for the functions of csrc/ptx/. test_primitives.py says what they must compute.
#pragma once
#include "ptx/arithmetic.cuh"
#include "ptx/mma.cuh"
#include "ptx/pdl.cuh"

namespace mq {

template <class In, class Out, int kBlockThreads = 32, int kBytes = 0>
struct Probe {
  struct Params {
    In* input;
    Out* out;
  };
  static constexpr int kThreads = kBlockThreads;
  static constexpr int kSmemBytes = kBytes;
};

template <class T>
MQ_DEVICE T* shared_as() {
  return reinterpret_cast<T*>(dynamic_smem());
}

using Words = Vector<u32, 4>;

// One result for each element of the input, 256 to a block.
template <class In, class Out, class Function>
struct Map : Probe<In, Out, 256> {
  static MQ_DEVICE void run(const typename Map::Params& p) {
    pdl_wait();
    const u32 i = block_x() * 256 + thread_index();
    p.out[i] = Function::of(p.input[i]);
  }
};

struct Bits : Map<Words, Vector<u32, 8>, Bits> {
  static MQ_DEVICE Vector<u32, 8> of(Words words) {
    const u32 a = words.at[0], b = words.at[1], c = words.at[2];
    return {{u32(count_bits(a)), permute_bytes(a, b, c & 0x7777), permute_bytes(a, b, 0x7250), and_xor(a, b, c),
             and_xor(a, 0x000f000f, 0x64006400), broadcast<0>(a), broadcast<1>(a), 0}};
  }
};

struct TopBits : Map<Words, Vector<u32, 2>, TopBits> {
  static MQ_DEVICE Vector<u32, 2> of(Words x) {
    return {{u32(count_leading_zeros(x.at[3])), permute_bytes_or_signs(x.at[0], x.at[1], x.at[2])}};
  }
};

struct Extremes : Map<Vector<float, 2>, Vector<u32, 2>, Extremes> {
  static MQ_DEVICE Vector<u32, 2> of(Vector<float, 2> x) {
    return {{bits_of(min_nan(x.at[0], x.at[1])), bits_of(max_nan(x.at[0], x.at[1]))}};
  }
};

struct RoundToE4m3 : Map<Vector<float, 2>, u16, RoundToE4m3> {
  static MQ_DEVICE u16 of(Vector<float, 2> x) { return round_to_e4m3(x.at[0], x.at[1]); }
};

template <class T>
struct PairArithmetic : Map<Vector<u32, 2>, Vector<u32, 2>, PairArithmetic<T>> {
  static MQ_DEVICE Vector<u32, 2> of(Vector<u32, 2> x) {
    return {{multiply_pairs<T>(x.at[0], x.at[1]), subtract_pairs<T>(x.at[0], x.at[1])}};
  }
};

template <class T>
struct Round : Map<Vector<u32, 2>, u32, Round<T>> {
  static MQ_DEVICE u32 of(Vector<u32, 2> x) {
    return round_to_pair<T>(float_from_bits(x.at[0]), float_from_bits(x.at[1]));
  }
};

template <class T>
struct Widen : Map<u16, float, Widen<T>> {
  static MQ_DEVICE float of(u16 bits) { return to_float<T>(bits); }
};

struct Functions : Map<float, Vector<float, 4>, Functions> {
  static MQ_DEVICE Quad of(float x) { return {{sigmoid(x), hyperbolic_tangent(x), error_function(x), reciprocal(x)}}; }
};

struct Ballot : Map<u32, u32, Ballot> {
  static MQ_DEVICE u32 of(u32 word) { return ballot(word & 1); }
};

struct FromLane : Map<int, int, FromLane> {
  static MQ_DEVICE int of(int word) { return shfl(word, word & 31); }
};

struct Positions : Probe<u32, Vector<u32, 4>, 40> {
  static MQ_DEVICE void run(const Params& p) {
    pdl_wait();
    const u32 block = (block_z() * grid_y() + block_y()) * grid_x() + block_x();
    p.out[block * kThreads + thread_index()] = {{block_z() + 100 * grid_z(), block_y(), block_x(), thread_index()}};
  }
};

// Reverses 128 vectors through the far end of kBytes of shared memory.
template <int kBytes>
struct Reverse : Probe<Words, Words, 128, kBytes> {
  static MQ_DEVICE void run(const typename Reverse::Params& p) {
    pdl_wait();
    Words* staged = shared_as<Words>() + kBytes / 16 - 128;
    staged[thread_index()] = p.input[thread_index()];
    sync_block();
    p.out[thread_index()] = staged[127 - thread_index()];
  }
};

// Eight rows of 64 vectors pass through three stages, and come out reversed. Every third vector becomes zeros.
struct Pipeline : Probe<Words, Words, 64, 3 * 64 * 16> {
  static MQ_DEVICE void start(const Params& p, int row) {
    const u32 i = thread_index();
    Words* to = shared_as<Words>() + row % 3 * 64 + i;
    if (row < 8 && i % 3 == 0) cp_async(to, p.input + row * 64 + i);
    if (row < 8 && i % 3 != 0) cp_async_zfill(to, i % 3 == 1 ? p.input + row * 64 + i : nullptr, i % 3 == 1);
    cp_async_commit();
  }

  static MQ_DEVICE void run(const Params& p) {
    pdl_wait();
    if (thread_index() == 0) prefetch_l2(p.input, 8 * 64 * 16);
    start(p, 0);
    start(p, 1);
    for (int row = 0; row < 8; ++row) {
      cp_async_wait<1>();
      sync_block();
      start(p, row + 2);
      p.out[row * 64 + thread_index()] = shared_as<Words>()[row % 3 * 64 + 63 - thread_index()];
    }
  }
};

// Two of three warps copy a float each, and then report their mirror's and the largest of all.
struct SomeWarps : Probe<float, Vector<float, 2>, 96, 65 * 4> {
  static MQ_DEVICE void run(const Params& p) {
    pdl_wait();
    const u32 i = thread_index();
    int* largest = shared_as<int>() + 64;
    if (i == 64) *largest = 0;
    sync_block();
    if (i < 64) {
      cp_async_float(shared_as<float>() + i, p.input + i);
      cp_async_commit();
      cp_async_wait<0>();
      sync_warp();
      atomic_max_smem(largest, bits_of(shared_as<float>()[i ^ 31]));
      named_barrier_sync<64>();
      p.out[i] = {{shared_as<float>()[63 - i], float_from_bits(*largest)}};
    }
    sync_block();
  }
};

// Lane l offers row 5 l % 32.
struct LoadMatrices : Probe<Words, Words, 32, 512> {
  static MQ_DEVICE void run(const Params& p) {
    pdl_wait();
    shared_as<Words>()[thread_index()] = p.input[thread_index()];
    sync_block();
    Words loaded;
    ldmatrix_x4(loaded.at, shared_as<Words>() + 5 * thread_index() % 32);
    p.out[thread_index()] = loaded;
  }
};

// Each block multiplies a[16][kDepth] by the transpose of b[8][kDepth]. The input holds the 24 rows in that order.
template <class T, int kDepth>
struct Product : Probe<u32, float> {
  static MQ_DEVICE void run(const Params& p) {
    pdl_wait();
    const u32 g = thread_index() / 4, t = thread_index() % 4;
    float sums[4] = {};
    for (int k = 0; k < kDepth; k += 16) {
      const auto pair = [&](u32 row, u32 column) {
        return p.input[((block_x() * 24 + row) * kDepth + k + column) / 2];
      };
      const u32 a[4] = {pair(g, 2 * t), pair(g + 8, 2 * t), pair(g, 2 * t + 8), pair(g + 8, 2 * t + 8)};
      mma<T>(sums, a, pair(16 + g, 2 * t), pair(16 + g, 2 * t + 8));
    }
    for (int i = 0; i < 4; ++i) p.out[(block_x() * 16 + g + 8 * (i / 2)) * 8 + 2 * t + i % 2] = sums[i];
  }
};

// Thread i claims i + 1 places, and reports where they start.
struct Claim : Probe<u32, int, 96, 16> {
  static MQ_DEVICE void run(const Params& p) {
    pdl_wait();
    if (thread_index() == 0) *shared_as<int>() = 0;
    sync_block();
    p.out[thread_index()] = atomic_add_smem(shared_as<int>(), thread_index() + 1);
  }
};

// Each thread draws from one counter, and stores the byte that it got if that is even.
struct Draw : Probe<u32, u8, 32> {
  static MQ_DEVICE void run(const Params& p) {
    pdl_wait();
    const u32 drawn = atomic_increment(p.input);
    store_byte_if(drawn % 2 == 0, p.out + block_x() * 32 + thread_index(), 0x500 + drawn);
  }
};

// Each block writes a row of 64 vectors, and the last to arrive sums the rows into the one after them.
struct LastBlockSums : Probe<int, Quad, 64, 16> {
  static MQ_DEVICE void run(const Params& p) {
    pdl_wait();
    const u32 i = thread_index();
    p.out[block_x() * 64 + i] = {{float(block_x()), float(i), 1, -2}};
    sync_block();
    if (i == 0) *shared_as<int>() = atomic_arrive(p.input);
    sync_block();
    if (*shared_as<u32>() != grid_x() - 1) return;
    Quad total = {};
    for (int row = 0; row < load_cg(p.input); ++row) {
      const Quad term = load_cg(p.out[row * 64 + i].at);
      for (int j = 0; j < 4; ++j) total.at[j] += term.at[j];
    }
    p.out[grid_x() * 64 + i] = total;
  }
};

// Lets the next kernel start at once, so that in a chain of these only the wait keeps the order.
struct Step : Probe<u32, u32, 256> {
  static MQ_DEVICE void run(const Params& p) {
#ifdef __CUDACC_RTC__  // this breaks rule 2 of ptx/pdl.cuh on purpose, which the host build would refuse
    pdl_launch_dependents();
#endif
    pdl_wait();
    const u32 i = block_x() * 256 + thread_index();
    p.out[i] = p.input[grid_x() * 256 - 1 - i] + 1;
  }
};

}  // namespace mq
