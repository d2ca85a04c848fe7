// The epilogue of a plain GEMM: scale, add the bias, round and store.
#pragma once
#include "epilogue/epilogue.cuh"

namespace mq {

struct StoreEpilogue : EpilogueBase {
  struct Params {
    u16* out;  // [slot][n]
  };

  template <class Self, class Results>
  static MQ_DEVICE void finish(const Params& params, Results& results, int n) {
    if constexpr (Results::kIsSs) {
      if (results.template try_wide_stores<typename Results::T>({params.out, n}, values_of<4>)) return;
    }
    EpilogueBase::finish<Self>(params, results, n);
  }

  template <class T, bool kIsAligned, int N>
  static MQ_DEVICE void store(const Params& params, const AccumFragment<N>& fragment, int n) {
    store_values<T, kIsAligned>(params.out, n, fragment.slot, fragment.n_idx, values_of(fragment));
  }

 private:
  template <int N>
  static MQ_DEVICE Vector<float, N> values_of(const AccumFragment<N>& fragment) {
    Vector<float, N> values;
#pragma unroll
    for (int i = 0; i < N; ++i) values.at[i] = fragment.scaled(i) + fragment.biases.at[i];
    return values;
  }
};

}  // namespace mq
