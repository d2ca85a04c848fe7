// Integer names and small containers. The kernels include no toolkit header, so NVRTC alone compiles them.
#pragma once

namespace mq {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using i64 = long long;
using u64 = unsigned long long;

// Tags for the two 16-bit activation types. A pair of either is held in one u32, with the first in the low half.
struct F16 {
  static constexpr bool kIsBf16 = false;
  static constexpr int kMantissaBits = 10, kBias = 15;
};
struct BF16 {
  static constexpr bool kIsBf16 = true;
  static constexpr int kMantissaBits = 7, kBias = 127;
};

// Tags for the operands of an 8-bit MMA: the weights' type, then the activations'.
struct E4m3ByE4m3 {};
struct E5m2ByE4m3 {};
struct Int8ByInt8 {};

template <class A, class B>
constexpr bool kSame = false;
template <class A>
constexpr bool kSame<A, A> = true;

// The accumulator type of an MMA with these operands.
template <class Operands>
struct AccumOf {
  using Type = float;
};
template <>
struct AccumOf<Int8ByInt8> {
  using Type = int;
};

// A 16-bit constant in both halves of a word.
template <u32 kHalf>
constexpr u32 kTwice = kHalf * 0x10001u;

template <int kExponent>
constexpr float kPowerOfTwo = kExponent < 0 ? 1.0f / (1 << (-kExponent & 31)) : 1 << (kExponent & 31);

// 2^kExponent as a pair of T.
template <class T, int kExponent>
constexpr u32 kPowerPair = kTwice<(kExponent + T::kBias) << T::kMantissaBits>;

// Converts between floats and integers of magnitude below 2^22 without a cvt instruction, which is slow: adding such an
// integer to this float and adding it to this float's bits give the same bits.
constexpr float kIntegerFloat = 0x1.8p23f;

// N values that are loaded and stored together, in accesses of up to 16 bytes.
template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Vector {
  T at[N];
};
using Quad = Vector<float, 4>;

template <int A, int B>
constexpr int kMin = A < B ? A : B;
template <int A, int B>
constexpr int kMax = A < B ? B : A;

// An integer as a type, so that a lambda can take it as a compile-time argument.
template <int N>
struct Constant {
  static constexpr int kValue = N;
};

}  // namespace mq
