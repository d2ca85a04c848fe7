// Partial results in global memory: one for each expert of a token, or for each part of K with split-K.
//
// They are added in FP32 and in the order of their slots, never by atomics, so a result does not depend on timing.
#pragma once
#include "epilogue/epilogue.cuh"

namespace mq {

// `Partial` is float or BF16. The GEMM that writes partials and the kernel that reads them must agree on it, so neither
// decides: both get it from GemmSpec.partials_dtype on the host, which also sizes the workspace.
template <class Partial>
struct Partials {
  static constexpr bool kIsBf16 = kSame<Partial, BF16>;
  static_assert(kIsBf16 || kSame<Partial, float>, "FP16 could overflow before the partials cancel");

  void* values;   // [slot][stride]
  u16* out;       // [token][n]
  int stride;     // a multiple of 4
  u32 per_token;  // top-k, or the parts of K

  // Does nothing if the slot is -1.
  template <int N>
  MQ_DEVICE void store(int slot, int n_idx, const Vector<float, N>& partial) const {
    if constexpr (kIsBf16) {
      store_values<BF16, true>(static_cast<u16*>(values), stride, slot, n_idx, partial);
    } else {
      Vector<u32, N> words;
#pragma unroll
      for (int i = 0; i < N; ++i) words.at[i] = bits_of(partial.at[i]);
      store_if(slot >= 0, element_at(static_cast<float*>(values), stride, slot, n_idx), words);
    }
  }

  // Loads four. FP32 ones may come from another block of the same kernel, so that load must bypass L1.
  MQ_DEVICE auto load(u32 slot, u32 n_idx) const {
    if constexpr (kIsBf16) {
      return *reinterpret_cast<const Vector<u32, 2>*>(element_at(static_cast<u16*>(values), stride, slot, n_idx));
    } else {
      return load_cg(element_at(static_cast<float*>(values), stride, slot, n_idx));
    }
  }

  static MQ_DEVICE float element(const Quad& loaded, int i) { return loaded.at[i]; }
  static MQ_DEVICE float element(const Vector<u32, 2>& loaded, int i) {
    return to_float<BF16>(loaded.at[i / 2] >> 16 * (i % 2));
  }

  // Adds up four columns of a token's partials, and stores them as T. A slot that is not served has no partial.
  template <class T, class IsServed>
  MQ_DEVICE void reduce(u32 token, int n_idx, int n, IsServed is_served) const {
    constexpr int kInFlight = 8;
    Quad total = {};
#pragma unroll 1
    for (u32 first = 0; first < per_token; first += kInFlight) {
      decltype(load(0, 0)) loaded[kInFlight] = {};
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) {
        const u32 slot = token * per_token + first + k;
        if (first + k < per_token && is_served(slot)) loaded[k] = load(slot, n_idx);
      }
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) {
#pragma unroll
        for (int i = 0; i < 4; ++i) total.at[i] += element(loaded[k], i);
      }
    }
    if (n % 4 == 0) return store_values<T, true>(out, n, token, n_idx, total);
    store_values<T, false>(out, n, token, n_idx, total);
  }
};

}  // namespace mq
