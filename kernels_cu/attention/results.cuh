// Where results go: straight to `out`, or as partials to scratch memory. A team's partials are in team.cuh.
//
// Compiled in:
//   Data, Sink
//   SINK_IN_LSE   false for FlashMLA's LSE, which is that of the keys alone
#pragma once
#include "attention/scheduler.cuh"

// The final normalisation of a row whose probabilities, relative to `row_max`, add up to `row_sum`.
struct Normalization {
  float factor, lse;  // the factor for the row's output, and its LSE to base 2

  __device__ Normalization(float row_max, float row_sum, float sink) {
    const float top = fmaxf(row_max, sink);
    const float kept = row_max == top ? 1 : fast_exp2(row_max - top), sunk = sink == top ? 1 : fast_exp2(sink - top);
    const float total = row_sum * kept + sunk;  // with no key and no sink, 1 relative to a top of -inf
    factor = row_sum == 0 ? 0 : __fdividef(kept, total);
    lse = SINK_IN_LSE ? top + __log2f(total) : row_max + __log2f(row_sum);
  }
};

// The result of one KV split: its normalised rows, and their LSEs to base 2.
struct Partial {
  float *rows, *lses;
  u32 stride;

  __device__ float* row(u32 i) const { return rows + i * stride; }
};

struct Results {
  View<Data, 3> out;          // [sequence, token, head]
  View<float, 3> lse;         // the same, or null
  View<const Sink, 1> sinks;  // [head], or null
  float empty_lse;            // what is stored in place of an LSE of -inf
  float* partials;            // [partial, row, SLICE]
  float* partial_lses;        // [partial, row]

  __device__ Data* row_of(const WorkTile& tile, int row) const { return tile.row_in(out, row) + tile.first_column(); }
  __device__ Partial partial(u32 i) const {
    return {partials + i * (TILE_ROWS * SLICE), partial_lses + i * TILE_ROWS, SLICE};
  }

  __device__ float sink(int head) const { return sinks.data ? float(widen(*sinks.row(head))) * LOG2_E : -infinity(); }

  __device__ void store_lse(const WorkTile& tile, int row, float base_2) const {
    if (lse.data && tile.first_column() == 0)
      *tile.row_in(lse, row) = base_2 == -infinity() ? empty_lse : base_2 * LN_2;
  }
};
