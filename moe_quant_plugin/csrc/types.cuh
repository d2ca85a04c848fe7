// Integer names and small containers. The kernels include no toolkit header.
#pragma once

namespace mq {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using i64 = long long;
using u64 = unsigned long long;

// The two activation types. A pair of either travels in one u32, first element in the low half.
struct F16 {
  static constexpr bool kIsBf16 = false;
  static constexpr int kMantissaBits = 10, kBias = 15;
};
struct BF16 {
  static constexpr bool kIsBf16 = true;
  static constexpr int kMantissaBits = 7, kBias = 127;
};

// The operands of an 8-bit MMA: the weights' type, then the activations'.
struct E4m3ByE4m3 {};
struct E5m2ByE4m3 {};
struct Int8ByInt8 {};

template <class A, class B>
constexpr bool kSame = false;
template <class A>
constexpr bool kSame<A, A> = true;

// What an MMA of these operands adds up.
template <class Operands>
struct SumOf {
  using Type = float;
};
template <>
struct SumOf<Int8ByInt8> {
  using Type = int;
};

template <u32 kHalf>
constexpr u32 kTwice = kHalf * 0x10001u;

// A pair of 2^kExponent.
template <class T, int kExponent>
constexpr u32 kPowerPair = kTwice<(kExponent + T::kBias) << T::kMantissaBits>;

// Adding an integer below 2^22 in size to this float, or to its bits, gives the same result.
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

template <int N>
struct Constant {
  static constexpr int kValue = N;
};

}  // namespace mq
