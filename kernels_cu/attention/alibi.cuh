// ALiBi (Press et al., 2021): each head subtracts its slope times the distance of query and key from their logit.
//
// Compiled in:
//   ALIBI
#pragma once
#include "attention/batch.cuh"
#include "include/numbers.cuh"

// The bias of one query and key. The distance is an integer, so the bias is exact near the query at any position.
struct Bias {
  float slope;   // to base 2
  int distance;  // from the key to the query

  __device__ Bias moved(int queries, int keys) const { return {slope, distance + queries - keys}; }

  // Adds the bias to the logit that lies `queries` and `keys` further on. Both should be compile-time constants.
  __device__ float add_to(float logit, int queries, int keys) const {
    return ALIBI ? fmaf(-slope, fabsf(float(distance) + float(queries - keys)), logit) : logit;
  }
};

struct Alibi {
  View<const float, 2> slopes;  // [sequence, head]

  // Returns the bias of a sequence's first query and key. Padding rows have no slopes.
  __device__ Bias of(const Sequence& sequence, int head) const {
    const float slope = ALIBI && sequence.keys > 0 ? *slopes.row(sequence.index, head) : 0;
    return {slope * LOG2_E, sequence.keys - sequence.queries};
  }
};
