// The epilogue of a plain GEMM: round and store.
#pragma once
#include "epilogue/epilogue.cuh"

namespace mq {

struct Store : EpilogueDefaults {
  struct Params {
    u16* out;
  };

  template <class T, bool kWholePieces, int N>
  static MQ_DEVICE void put(const Params& params, const Piece<N>& piece, int rows) {
    Vector<float, N> values;
#pragma unroll
    for (int i = 0; i < N; ++i) values.at[i] = piece.product(i) + piece.biases.at[i];
    store_values<T, kWholePieces>(params.out, rows, piece.slot, piece.row, values);
  }
};

}  // namespace mq
