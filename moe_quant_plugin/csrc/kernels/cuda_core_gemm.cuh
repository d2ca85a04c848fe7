// The GEMM on the CUDA cores, for FP8 weights and exactly kBlockM tokens. It has two sources of operands: a layer's
// packed weights, and the plain matrices of ops.fp8_gemm. mainloop/cuda_cores.cuh says what a source provides.
#pragma once
#include "dequant/format.cuh"
#include "epilogue/store.cuh"
#include "mainloop/cuda_cores.cuh"
#include "ptx/pdl.cuh"
#include "scheduler/dense.cuh"

namespace mq {

// Weights in the Marlin layout, of which a block takes one tile, and 16-bit activations.
template <class Format, int kBlockM>
class PackedSource {
 public:
  using T = typename Format::Activation;
  using Params = GemmParams<DenseScheduler<kBlockM, 0>, StoreEpilogue>;
  static constexpr bool kScalesAccum = Format::kScalesAccum, kMayHoldNan = false;  // packing refuses NaN
  static constexpr int kGroupSteps = Format::kGroupSteps;
  static_assert(Format::Codes::kBits == 8, "the main loop converts E4M3 codes");
  static_assert(Format::Scale::kTarget != ScaleTarget::kWeights, "it scales only accumulators");

  struct Chunk : Format::Stored {
    u32 pairs[kBlockM];
  };

  MQ_DEVICE explicit PackedSource(const Params& params) : params_(params) {}

  MQ_DEVICE int chunks() const { return params_.weights.chunks; }

  template <int kThreads>
  MQ_DEVICE void prefetch_first_chunks() const {
    prefetch_weights<Format, 1, kThreads>(params_.weights, 0, block_x(), {0, params_.prefetch_chunks}, evict_first());
  }

  MQ_DEVICE void load(int chunk, Chunk& to) const {
    Format::load_codes(codes_ + chunk * u64{4 * Format::kTileBytes}, to);
    const u32 record = params_.weights.template record_of<Format>(chunk);
    Format::read_record(records_ + record * 4 * Format::kRecordBytes, nullptr, to);
    const u32 column = 64 * chunk + 2 * lane() - params_.input.lead;
#pragma unroll
    for (int token = 0; token < kBlockM; ++token) {
      to.pairs[token] = 0;
      if (column < params_.input.columns) {
        to.pairs[token] = *reinterpret_cast<const u32*>(params_.input.at(token, column));
      }
    }
  }

  static MQ_DEVICE u32 smem_column(u32 lane) {
    return (Format::kIsDirect ? lane % 4 * 16 + lane / 8 * 4 : lane / 8 * 16 + lane % 4 * 4) + lane / 4 % 2 * 2;
  }

  static MQ_DEVICE constexpr int column_of_byte(int byte) { return byte / 2 + byte % 2 * 2; }
  static MQ_DEVICE Vector<float, 2> convert(u32 pair) { return {{to_float<T>(pair), to_float<T>(pair >> 16)}}; }

  MQ_DEVICE int n() const { return params_.weights.n; }
  MQ_DEVICE int row(u32 g, u32 r) const { return n_idx_of(block_x(), 4 * g) + r; }
  MQ_DEVICE float bias(int row) const { return params_.weights.template bias_of<T>(row); }
  MQ_DEVICE u16* out() const { return params_.epilogue.out; }

  MQ_DEVICE Vector<float, 2> scales(int, int row) const {
    return {{params_.weights.row_scales ? params_.weights.row_scales[row] : 1.0f, 1.0f}};
  }

 private:
  static MQ_DEVICE u32 lane() { return thread_index() % 32; }

  const Params& params_;
  const u8* const codes_ = params_.weights.template first_codes<Format>(0, block_x()) + Format::codes_offset(lane());
  const u8* const records_ =
      params_.weights.template first_record<Format>(0, block_x()) + Format::scales_offset(lane());
};

// Row-major E4M3 activations and weights. Unless `is_aligned`, and in the last partial chunk, it reads byte by byte.
template <class Output, int kBlockM>
class PlainSource {
 public:
  using T = Output;
  struct Params {
    const u8 *x, *weights;
    const float *token_scales, *row_scales;
    const u16* bias;  // may be null
    u16* out;
    i64 x_stride, weight_stride;
    int n, k;
    int token_scale_stride, row_scale_stride;  // 0 for a per-tensor scale, and else 1
    int is_aligned, prefetch_bytes;
  };
  static constexpr bool kScalesAccum = false, kMayHoldNan = true;
  static constexpr int kGroupSteps = 4;

  struct Chunk {
    u32 words[8], pairs[kBlockM];
  };

  MQ_DEVICE explicit PlainSource(const Params& params) : params_(params) {}

  MQ_DEVICE int chunks() const { return (params_.k + 63) / 64; }

  template <int kThreads>
  MQ_DEVICE void prefetch_first_chunks() const {
    if (thread_index() >= 16 || !params_.prefetch_bytes) return;
    prefetch_l2(weights_of(thread_index()), params_.prefetch_bytes, evict_first());
  }

  MQ_DEVICE void load(int chunk, Chunk& to) const {
    const int column = 64 * chunk + 16 * (lane() % 4), own = 64 * chunk + 2 * lane();
    if (params_.is_aligned && 64 * chunk + 64 <= params_.k) {
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const auto loaded = load_streaming(weights_[r] + column);
#pragma unroll
        for (int step = 0; step < 4; ++step) to.words[2 * step + r] = loaded.at[step];
      }
#pragma unroll
      for (int token = 0; token < kBlockM; ++token) {
        to.pairs[token] = *reinterpret_cast<const u16*>(params_.x + token * params_.x_stride + own);
      }
    } else {
#pragma unroll
      for (int i = 0; i < 8; ++i) to.words[i] = bytes(weights_[i % 2], column + i / 2 * 4, 4);
#pragma unroll
      for (int token = 0; token < kBlockM; ++token) {
        to.pairs[token] = bytes(params_.x + token * params_.x_stride, own, 2);
      }
    }
  }

  static MQ_DEVICE u32 smem_column(u32 lane) { return lane / 2 % 4 * 16 + lane / 8 * 4 + lane % 2 * 2; }
  static MQ_DEVICE constexpr int column_of_byte(int byte) { return byte; }

  static MQ_DEVICE Vector<float, 2> convert(u32 pair) {
    const Quad values = e4m3_to_float<true>(pair);
    return {{values.at[0], values.at[1]}};
  }

  MQ_DEVICE int n() const { return params_.n; }
  MQ_DEVICE int row(u32 g, u32 r) const { return 16 * block_x() + 2 * g + r; }
  MQ_DEVICE float bias(int row) const { return params_.bias ? to_float<T>(params_.bias[row]) : 0.0f; }
  MQ_DEVICE u16* out() const { return params_.out; }

  MQ_DEVICE Vector<float, 2> scales(int token, int row) const {
    return {{params_.row_scales[row * params_.row_scale_stride],
             params_.token_scales[token * params_.token_scale_stride]}};
  }

 private:
  static MQ_DEVICE u32 lane() { return thread_index() % 32; }

  // A block may reach past the last row. It reads that one again, and drops the results.
  MQ_DEVICE const u8* weights_of(u32 index) const {
    const int wanted = row(index / 2, index % 2);
    return params_.weights + (wanted < params_.n ? wanted : params_.n - 1) * params_.weight_stride;
  }

  // Loads `count` bytes one at a time, with zeros past the row's end.
  MQ_DEVICE u32 bytes(const u8* row, int column, int count) const {
    u32 word = 0;
#pragma unroll 1
    for (int i = 0; i < count && column + i < params_.k; ++i) word |= u32{row[column + i]} << 8 * i;
    return word;
  }

  const Params& params_;
  const u8* const weights_[2] = {weights_of(lane() / 4 * 2), weights_of(lane() / 4 * 2 + 1)};
};

template <class Source, int kBlockM, int kWarps>
struct CudaCoreGemm {
  using Params = typename Source::Params;
  using Mainloop = CudaCoreMainloop<Source, kBlockM, kWarps>;
  static constexpr int kThreads = 32 * kWarps, kSmemBytes = sizeof(typename Mainloop::Smem);

  static MQ_DEVICE void run(const Params& params) {
    const Source source(params);
    source.template prefetch_first_chunks<kThreads>();
    pdl_wait();
    pdl_launch_dependents();

    // Load this thread's scales and bias first, so that the main loop hides their latency.
    const int token = thread_index() / 16, row = source.row(thread_index() / 2 % 8, thread_index() % 2);
    const bool has_output = token < kBlockM && row < source.n();
    const auto scales = has_output ? source.scales(token, row) : Vector<float, 2>{};
    const float bias = has_output ? source.bias(row) : 0.0f;
    const float sum =
        Mainloop(source, *reinterpret_cast<typename Mainloop::Smem*>(dynamic_smem())).run(source.chunks());
    if (has_output) {
      const float value = sum * scales.at[0] * scales.at[1] + bias;
      source.out()[static_cast<i64>(token) * source.n() + row] = round_to_pair<typename Source::T>(value, value);
    }
  }
};

}  // namespace mq
