// The terms of a token's sum, in global memory. They are FP32, or narrow (BF16) where the activations were rounded to
// FP8. Either kind is added in FP32 and in the router's order, so the result never depends on timing.
#pragma once
#include "epilogue/epilogue.cuh"

namespace mq {

struct Terms {
  void* values;  // [slot][stride]
  u16* out;      // [token][rows]
  int stride;    // a multiple of 4
  u32 top_k;

  // Unless the slot is -1.
  template <bool kNarrow, int N>
  MQ_DEVICE void store(int slot, int column, const Vector<float, N>& term) const {
    if constexpr (kNarrow) {
      store_values<BF16, true>(static_cast<u16*>(values), stride, slot, column, term);
    } else {
      Vector<u32, N> words;
#pragma unroll
      for (int i = 0; i < N; ++i) words.at[i] = bits_of(term.at[i]);
      store_if(slot >= 0, place_in(static_cast<float*>(values), stride, slot, column), words);
    }
  }

  template <bool kNarrow>
  MQ_DEVICE auto load(u32 slot, u32 column) const {
    if constexpr (kNarrow) {
      return *reinterpret_cast<const Vector<u32, 2>*>(place_in(static_cast<u16*>(values), stride, slot, column));
    } else {
      return load_fresh(place_in(static_cast<float*>(values), stride, slot, column));
    }
  }

  static MQ_DEVICE float element(const Quad& term, int i) { return term.at[i]; }
  static MQ_DEVICE float element(const Vector<u32, 2>& term, int i) {
    return widen<BF16>(term.at[i / 2] >> 16 * (i % 2));
  }

  template <class T, bool kNarrow, class IsServed>
  MQ_DEVICE void add_up(u32 token, int column, int rows, IsServed is_served) const {
    constexpr int kInFlight = 8;
    Quad total = {};
#pragma unroll 1
    for (u32 first = 0; first < top_k; first += kInFlight) {
      decltype(load<kNarrow>(0, 0)) terms[kInFlight] = {};
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) {
        const u32 slot = token * top_k + first + k;
        if (first + k < top_k && is_served(slot)) terms[k] = load<kNarrow>(slot, column);
      }
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) {
#pragma unroll
        for (int i = 0; i < 4; ++i) total.at[i] += element(terms[k], i);
      }
    }
    if (rows % 4 == 0) return store_values<T, true>(out, rows, token, column, total);
    store_values<T, false>(out, rows, token, column, total);
  }
};

}  // namespace mq
