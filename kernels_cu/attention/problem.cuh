// What all main loops share: the start of their Params, a warp's rows of a work tile, and the mask on its scores.
//
// Compiled in:
//   WARP_ROWS   8, 16 or 32
//   ROW_WARPS   the warps of a worker that have different rows
#pragma once
#include "attention/results.cuh"
#include "attention/softmax.cuh"

struct Problem {
  Schedule<> schedule;
  Results results;
  Scoring scoring;
};

constexpr int ROW_THREADS = 32 * ROW_WARPS, LANE_ROWS = WARP_ROWS / 8;

using Scores = Accumulators<WARP_ROWS, TILE_KEYS>;
using Probabilities = LeftOperand<WARP_ROWS, TILE_KEYS>;
using Softmax = OnlineSoftmax<WARP_ROWS>;

// The work tile's row at which this warp starts, and the one that is this lane's row r.
__device__ inline int top_row() { return threadIdx.x % ROW_THREADS / 32 * WARP_ROWS; }
__device__ inline int own_row(int r) { return top_row() + row_of_lane(r); }

__device__ inline void apply_mask(const Mask& mask, const WorkTile& tile, int first_key, Scores& scores) {
  static_assert(Scores::LANE_COLUMNS <= 32);
#pragma unroll
  for (int r = 0; r < LANE_ROWS; ++r) {
    const int query = tile.query_of(own_row(r)), origin = first_key + Scores::column(0);
    const Range keys = mask.keys_of(tile.sequence, query, query);
    // One R2P instruction turns seven bits into predicates, while a range would take two comparisons for each score.
    const u32 seen = bits_of({column_from(keys.first - origin), column_from(keys.end - origin)}, 0);
#pragma unroll
    for (int i = 0; i < Scores::LANE_COLUMNS; ++i)
      if (!(seen >> i & 1) || !mask.tree_shows(tile.sequence, query, origin + offset_of(i)))
        scores.at(r, i) = -infinity();
  }
}

// Broadcasts the ticket that a block's first thread has drawn, through an unused word of shared memory.
__device__ inline u32 share_ticket(u32 ticket, u32& word) {
  __syncthreads();
  if (threadIdx.x == 0) word = ticket;
  __syncthreads();
  return word;
}
