// The epilogue of a plain GEMM: scale, add the bias, round and store.
#pragma once
#include "epilogue/epilogue.cuh"

namespace mq {

struct StoreEpilogue : EpilogueBase {
  struct Params {
    u16* out;  // [slot][n]
  };

  template <class T, bool kIsAligned, int N>
  static MQ_DEVICE void store(const Params& params, const AccumFragment<N>& fragment, int n) {
    Vector<float, N> values;
#pragma unroll
    for (int i = 0; i < N; ++i) values.at[i] = fragment.scaled(i) + fragment.biases.at[i];
    store_values<T, kIsAligned>(params.out, n, fragment.slot, fragment.n_idx, values);
  }
};

}  // namespace mq
