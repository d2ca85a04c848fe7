// FP8 GEMMs of exactly kTokens rows on the CUDA cores: one for a layer's packed weights, and one for plain operands.
// mainloop/cuda_cores.cuh says what a source of operands provides.
#pragma once
#include "decode/format.cuh"
#include "epilogue/store.cuh"
#include "mainloop/cuda_cores.cuh"
#include "schedule/dense.cuh"

namespace mq {

// A tile of the Marlin layout, and 16-bit activations.
template <class Format, int kTokens>
class PackedSource {
 public:
  using T = typename Format::Activation;
  using Params = GemmParams<Dense<kTokens, 0>, Store>;
  static constexpr bool kScalesSums = Format::kScalesSums, kMayHoldNan = false;  // packing refuses them
  static constexpr int kGroupSteps = Format::kGroupSteps;
  static_assert(Format::Scale::kScales != Scaled::kWeights && Format::kTileBytes == 1024);

  struct Chunk : Format::Stored {
    u32 pairs[kTokens];
  };

  MQ_DEVICE explicit PackedSource(const Params& params) : params_(params) {}

  MQ_DEVICE int chunks() const { return params_.weights.chunks; }

  template <int kThreads>
  MQ_DEVICE void prefetch_start() const {
    prefetch_weights<Format, 1, kThreads>(params_.weights, 0, block_x(), {0, params_.prefetch_chunks});
  }

  MQ_DEVICE void load(int chunk, Chunk& to) const {
    Format::fetch_codes(codes_ + chunk * u64{4 * Format::kTileBytes}, to);
    const u32 record = params_.weights.template record_of<Format>(chunk);
    Format::read_record(records_ + record * 4 * Format::kRecordBytes, nullptr, to);
    const u32 column = 64 * chunk + 2 * lane() - params_.input.lead;
#pragma unroll
    for (int token = 0; token < kTokens; ++token) {
      to.pairs[token] = 0;
      if (column < params_.input.columns)
        to.pairs[token] = *reinterpret_cast<const u32*>(params_.input.at(token, column));
    }
  }

  static MQ_DEVICE u32 place(u32 lane) {
    return (Format::kIsDirect ? lane % 4 * 16 + lane / 8 * 4 : lane / 8 * 16 + lane % 4 * 4) + lane / 4 % 2 * 2;
  }

  static MQ_DEVICE constexpr int meets(int byte) { return byte / 2 + byte % 2 * 2; }
  static MQ_DEVICE Vector<float, 2> convert(u32 pair) { return {{widen<T>(pair), widen<T>(pair >> 16)}}; }

  MQ_DEVICE int rows() const { return params_.weights.rows; }
  MQ_DEVICE int row(u32 g, u32 r) const { return row_in_block(block_x(), 4 * g) + r; }
  MQ_DEVICE float bias(int row) const { return params_.weights.template bias_of<T>(row); }
  MQ_DEVICE u16* out() const { return params_.epilogue.out; }

  MQ_DEVICE Vector<float, 2> scales(int, int row) const {
    return {{params_.weights.row_scales ? params_.weights.row_scales[row] : 1.0f, 1.0f}};
  }

 private:
  static MQ_DEVICE u32 lane() { return thread_index() % 32; }

  const Params& params_;
  const u8* const codes_ = params_.weights.template first_codes<Format>(0, block_x()) + Format::codes_of(lane());
  const u8* const records_ = params_.weights.template first_record<Format>(0, block_x()) + Format::scales_of(lane());
};

// Row-major E4M3 activations and weights. Rows that do not lie on 16-byte boundaries are read byte by byte.
template <class Output, int kTokens>
class PlainSource {
 public:
  using T = Output;
  struct Params {
    const u8 *x, *weights;
    const float *token_scales, *row_scales;
    const u16* bias;  // may be null
    u16* out;
    i64 x_stride, weight_stride;
    int rows, columns;
    int token_scale_stride, row_scale_stride;  // 0 for one scale a tensor
    int is_aligned, prefetch_bytes;
  };
  static constexpr bool kScalesSums = false, kMayHoldNan = true;
  static constexpr int kGroupSteps = 4;

  struct Chunk {
    u32 words[8], pairs[kTokens];
  };

  MQ_DEVICE explicit PlainSource(const Params& params) : params_(params) {}

  MQ_DEVICE int chunks() const { return (params_.columns + 63) / 64; }

  template <int kThreads>
  MQ_DEVICE void prefetch_start() const {
    if (thread_index() < 16 && params_.prefetch_bytes) prefetch(weights_of(thread_index()), params_.prefetch_bytes);
  }

  MQ_DEVICE void load(int chunk, Chunk& to) const {
    const int column = 64 * chunk + 16 * (lane() % 4), own = 64 * chunk + 2 * lane();
    if (params_.is_aligned && 64 * chunk + 64 <= params_.columns) {
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const auto loaded = load_once(weights_[r] + column);
#pragma unroll
        for (int step = 0; step < 4; ++step) to.words[2 * step + r] = loaded.at[step];
      }
#pragma unroll
      for (int token = 0; token < kTokens; ++token) {
        to.pairs[token] = *reinterpret_cast<const u16*>(params_.x + token * params_.x_stride + own);
      }
    } else {
#pragma unroll
      for (int i = 0; i < 8; ++i) to.words[i] = bytes(weights_[i % 2], column + i / 2 * 4, 4);
#pragma unroll
      for (int token = 0; token < kTokens; ++token) {
        to.pairs[token] = bytes(params_.x + token * params_.x_stride, own, 2);
      }
    }
  }

  static MQ_DEVICE u32 place(u32 lane) { return lane / 2 % 4 * 16 + lane / 8 * 4 + lane % 2 * 2; }
  static MQ_DEVICE constexpr int meets(int byte) { return byte; }

  static MQ_DEVICE Vector<float, 2> convert(u32 pair) {
    const Quad values = widen_e4m3<true>(pair);
    return {{values.at[0], values.at[1]}};
  }

  MQ_DEVICE int rows() const { return params_.rows; }
  MQ_DEVICE int row(u32 g, u32 r) const { return 16 * block_x() + 2 * g + r; }
  MQ_DEVICE float bias(int row) const { return params_.bias ? widen<T>(params_.bias[row]) : 0.0f; }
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
    return params_.weights + (wanted < params_.rows ? wanted : params_.rows - 1) * params_.weight_stride;
  }

  // Zeros from the row's end on.
  MQ_DEVICE u32 bytes(const u8* row, int column, int count) const {
    u32 word = 0;
#pragma unroll 1
    for (int i = 0; i < count && column + i < params_.columns; ++i) word |= u32{row[column + i]} << 8 * i;
    return word;
  }

  const Params& params_;
  const u8* const weights_[2] = {weights_of(lane() / 4 * 2), weights_of(lane() / 4 * 2 + 1)};
};

template <class Source, int kTokens, int kWarps>
struct CudaCoreGemm {
  using Params = typename Source::Params;
  using Loop = CudaCoreLoop<Source, kTokens, kWarps>;
  static constexpr int kThreads = 32 * kWarps, kSharedBytes = sizeof(typename Loop::Shared);

  static MQ_DEVICE void run(const Params& params) {
    const Source source(params);
    source.template prefetch_start<kThreads>();
    wait_for_previous_kernel();
    release_next_kernel();

    const int token = thread_index() / 16, row = source.row(thread_index() / 2 % 8, thread_index() % 2);
    const bool has_output = token < kTokens && row < source.rows();
    const auto scales = has_output ? source.scales(token, row) : Vector<float, 2>{};
    const float bias = has_output ? source.bias(row) : 0.0f;
    const float sum = Loop(source, *reinterpret_cast<typename Loop::Shared*>(shared_memory())).run(source.chunks());
    if (has_output) {
      const float value = sum * scales.at[0] * scales.at[1] + bias;
      source.out()[static_cast<i64>(token) * source.rows() + row] = round_to_pair<typename Source::T>(value, value);
    }
  }
};

}  // namespace mq
