// What a schedule hands to the wgmma kernel's producer.
#pragma once
#include "ptx/thread.cuh"

namespace mq {

// Chunks of a matrix, as far as it has them. `first` is even.
struct Span {
  int first = 0;
  int end = 0x7fffffff;

  MQ_DEVICE Span cut_at(int chunk) const { return {first, end < chunk ? end : chunk}; }
  MQ_DEVICE int stages() const { return (end - first + 1) / 2; }
};

// Up to a tile of tokens for one matrix.
struct Run {
  int expert;
  int tokens;
  int first_token = 0;  // their first row of activations, if the schedule's kRowsAreConsecutive
  Span span = {};
};

}  // namespace mq
