// A thread's sums in the mma.sync loop, and the ways in which products reach them.
//
// Most go straight into FP32 sums. Others are first added up over a run of steps, which is then promoted: where a
// scale belongs to the sums, where the operands have 8 bits, and where Turing adds in FP16 for speed.
#pragma once
#include "ptx/arithmetic.cuh"
#include "ptx/mma.cuh"

namespace mq {

template <class Format, int kRowTiles, int kTokenTiles>
class MarlinSums {
  static constexpr bool kStaysInteger = Format::kIsInt8 && !Format::kScalesSums;

 public:
  // Element i of a tile's sums, as ptx/mma.cuh numbers them.
  MQ_DEVICE float at(int r, int t, int i) const { return kStaysInteger ? integers_[r][t][i] : floats_[r][t][i]; }

  MQ_DEVICE void set(int r, int t, int i, float value) { floats_[r][t][i] = value; }

  // Adds the products of kSteps steps, from `first_step` of a chunk on. `token_scales` are this thread's two.
  template <bool kShort, int kSteps>
  MQ_DEVICE void add(int r, int t, const u32 (&a)[kSteps][4], const u32 (&b)[kSteps / 2][4],
                     const typename Format::Fragment& fragment, int first_step, const Vector<float, 2>& token_scales) {
    constexpr int kRun = Format::kScalesSums ? kMin<Format::kGroupSteps, kSteps> : kSteps;
#pragma unroll
    for (int first = 0; first < kSteps; first += kRun) {
      const auto each_step = [&](auto multiply) {
#pragma unroll
        for (int s = first; s < first + kRun; ++s) multiply(a[s], b[s / 2][s % 2 * 2], b[s / 2][s % 2 * 2 + 1]);
      };
      const auto promote = [&](auto value_of) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          if constexpr (Format::kScalesSums) {
            floats_[r][t][i] += value_of(i) * fragment.scales[(first_step + first) / Format::kGroupSteps].at[i / 2];
          } else {
            floats_[r][t][i] += value_of(i);
          }
          pin(floats_[r][t][i]);  // or many runs would wait in registers
        }
      };
      if constexpr (kStaysInteger) {
        each_step([&](auto&... operands) { mma_int8(integers_[r][t], operands...); });
      } else if constexpr (Format::kIsInt8) {
        const int start = bits_of(kIntegerFloat);  // spares a conversion, which is slow
        int run[4] = {start, start, start, start};
        each_step([&](auto&... operands) { mma_int8(run, operands...); });
        promote([&](int i) { return float_from_bits(run[i]) - kIntegerFloat; });
      } else if constexpr (Format::kIsFp8) {
        float run[4] = {};
        each_step([&](auto&... operands) { mma_fp8(run, operands...); });
        promote([&](int i) { return Format::kScalesTokens ? run[i] * token_scales.at[i % 2] : run[i]; });
      } else if constexpr (kShort) {
        u32 run[2] = {};
        each_step([&](auto&... operands) { mma_short(run, operands...); });
        promote([&](int i) { return widen<F16>(run[i / 2] >> 16 * (i % 2)); });
        run_bits_[t] |= run[0] | run[1];
      } else if constexpr (Format::kScalesSums) {
        float run[4] = {};
        each_step([&](auto&... operands) { mma<typename Format::Operands>(run, operands...); });
        promote([&](int i) { return run[i]; });
      } else {
        each_step([&](auto&... operands) { mma<typename Format::Operands>(floats_[r][t], operands...); });
      }
    }
  }

  // Whether FP16 held the runs of token i of tile t. An overflow leaves a sum that is not finite. Underflow loses up to
  // 2^-25 a step, which matters only if no run reached 2^-11.
  MQ_DEVICE bool short_runs_held(int t, int i) const {
    float zero_if_finite = 0;
#pragma unroll
    for (int r = 0; r < kRowTiles; ++r) zero_if_finite += 0 * floats_[r][t][i] + 0 * floats_[r][t][i + 2];
    return zero_if_finite == 0 && (run_bits_[t] >> 16 * i & 0x7000);
  }

 private:
  // A kernel uses one of these two.
  float floats_[kRowTiles][kTokenTiles][4] = {};
  int integers_[kRowTiles][kTokenTiles][4] = {};
  u32 run_bits_[kTokenTiles] = {};  // of all FP16 runs, ORed
};

}  // namespace mq
