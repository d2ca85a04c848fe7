// A thread's accumulators in the Marlin main loop, and the MMAs that add to them.
//
// Most MMAs accumulate straight into FP32. In three cases a few steps accumulate into temporaries first, which are then
// promoted (scaled, and added in FP32): where group scales multiply the accumulators, where FP8 MMAs would lose
// precision over a long K, and where Turing accumulates in FP16 for speed.
#pragma once
#include "ptx/arithmetic.cuh"
#include "ptx/mma.cuh"

namespace mq {

template <class Format, int kTilesN, int kTilesM>
class MarlinAccumulators {
  static constexpr bool kStaysInteger = Format::kIsInt8 && !Format::kScalesAccum;

 public:
  // Accumulator i of MMA tile (n, m), as ptx/mma.cuh numbers them.
  MQ_DEVICE float at(int n, int m, int i) const { return kStaysInteger ? integers_[n][m][i] : floats_[n][m][i]; }

  MQ_DEVICE void set(int n, int m, int i, float value) { floats_[n][m][i] = value; }

  // Multiplies kSteps steps of a chunk, from `first_step` on. `block_scales` are those of this thread's two tokens.
  template <bool kFp16Accum, int kSteps>
  MQ_DEVICE void multiply(int n, int m, const u32 (&a)[kSteps][4], const u32 (&b)[kSteps / 2][4],
                          const typename Format::Fragment& fragment, int first_step,
                          const Vector<float, 2>& block_scales) {
    constexpr int kPromotionSteps = Format::kScalesAccum ? kMin<Format::kGroupSteps, kSteps> : kSteps;
    static_assert(kSteps % 2 == 0, "one ldmatrix loads the activations of two steps");
    static_assert(!kFp16Accum || kSame<typename Format::Operands, F16>, "only FP16 operands have FP16 accumulators");
#pragma unroll
    for (int first = 0; first < kSteps; first += kPromotionSteps) {
      const auto for_each_step = [&](auto issue) {
#pragma unroll
        for (int s = first; s < first + kPromotionSteps; ++s) issue(a[s], b[s / 2][s % 2 * 2], b[s / 2][s % 2 * 2 + 1]);
      };
      const auto promote = [&](auto value_of) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          if constexpr (Format::kScalesAccum) {
            floats_[n][m][i] += value_of(i) * fragment.scales[(first_step + first) / Format::kGroupSteps].at[i / 2];
          } else {
            floats_[n][m][i] += value_of(i);
          }
          fence_operand(floats_[n][m][i]);  // or the compiler defers promotions, and runs out of registers
        }
      };
      if constexpr (kStaysInteger) {
        for_each_step([&](auto&... operands) { mma_int8(integers_[n][m], operands...); });
      } else if constexpr (Format::kIsInt8) {
        const int start = bits_of(kIntegerFloat);  // so that a subtraction converts the result to a float
        int temp[4] = {start, start, start, start};
        for_each_step([&](auto&... operands) { mma_int8(temp, operands...); });
        promote([&](int i) { return float_from_bits(temp[i]) - kIntegerFloat; });
      } else if constexpr (Format::kIsFp8) {
        float temp[4] = {};
        for_each_step([&](auto&... operands) { mma_fp8(temp, operands...); });
        promote([&](int i) { return Format::kHasBlockScales ? temp[i] * block_scales.at[i % 2] : temp[i]; });
      } else if constexpr (kFp16Accum) {
        u32 temp[2] = {};
        for_each_step([&](auto&... operands) { mma_fp16_accum(temp, operands...); });
        promote([&](int i) { return to_float<F16>(temp[i / 2] >> 16 * (i % 2)); });
        fp16_bits_[m] |= temp[0] | temp[1];
      } else if constexpr (Format::kScalesAccum) {
        float temp[4] = {};
        for_each_step([&](auto&... operands) { mma<typename Format::Operands>(temp, operands...); });
        promote([&](int i) { return temp[i]; });
      } else {
        for_each_step([&](auto&... operands) { mma<typename Format::Operands>(floats_[n][m], operands...); });
      }
    }
  }

  // Dequantizes and multiplies a whole chunk, with 16-bit activations. address_of(m, half) is what this lane gives to
  // ldmatrix for MMA tile m and the chunk's steps 2 half and the next.
  template <class AddressOf>
  MQ_DEVICE void multiply_chunk(const typename Format::Fragment (&fragments)[kTilesN], AddressOf address_of) {
    static_assert(Format::kMmaK == 16, "a chunk has four steps");
    u32 a[kTilesN][4][4];
#pragma unroll
    for (int i = 0; i < 4 * kTilesN; ++i) fragments[i / 4].dequant(i % 4, a[i / 4][i % 4]);
#pragma unroll
    for (int m = 0; m < kTilesM; ++m) {
      u32 b[2][4];
#pragma unroll
      for (int half = 0; half < 2; ++half) ldmatrix_x4(b[half], address_of(m, half));
#pragma unroll
      for (int n = 0; n < kTilesN; ++n) multiply</*kFp16Accum=*/false>(n, m, a[n], b, fragments[n], 0, {});
    }
  }

  // Whether FP16 had the range for token i of MMA tile m. An overflow leaves an accumulator that is not finite.
  // Underflow loses up to 2^-25 a step, which matters only if no temporary reached 2^-11: exponent bits 0x7000 tell.
  MQ_DEVICE bool fp16_sufficed(int m, int i) const {
    float zero_if_finite = 0;
#pragma unroll
    for (int n = 0; n < kTilesN; ++n) zero_if_finite += 0 * floats_[n][m][i] + 0 * floats_[n][m][i + 2];
    return zero_if_finite == 0 && (fp16_bits_[m] >> 16 * i & 0x7000);
  }

 private:
  // A kernel uses only one of these two, so the other takes no registers.
  float floats_[kTilesN][kTilesM][4] = {};
  int integers_[kTilesN][kTilesM][4] = {};
  u32 fp16_bits_[kTilesM] = {};  // the OR of all FP16 temporaries
};

}  // namespace mq
