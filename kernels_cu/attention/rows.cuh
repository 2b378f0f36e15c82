// What all main loops do to a warp's rows of scores and sums, which mma and wgmma leave in the same layout.
//
// Compiled in:
//   TEAM_WARPS  those that have different rows
//   WARP_ROWS   8, 16 or 32. With 8, the lower half of each product is left idle
#pragma once
#include "attention/combine.cuh"

// The fields with which the Params of every loop start.
struct Problem {
  Work<> work;
  Scoring scoring;
  Results results;
  u32* taken;  // counts the items that teams have drawn, or is null

  __device__ void prepare() const {}  // what all threads of the kernel before the loop have to do
};

using Words = Vec<u32, 4>;  // 8 elements of 16 bits

template <class Operand> __device__ void multiply_add(float (&sums)[4], const Words& a, u32 b0, u32 b1) {
  mma_16x8x16<is_same<Operand, BFloat16>>(sums, a.element, {b0, b1});
}

// Products work on slabs of 16 rows. A lane has a part of every eighth row: its row r is half r % 2 of slab r / 2.
constexpr int TEAM_THREADS = 32 * TEAM_WARPS, SLABS = ceil_div(WARP_ROWS, 16), LANE_ROWS = WARP_ROWS / 8;

// The row of the item that is this warp's first, and that which is this lane's row r.
__device__ inline int top_row() { return threadIdx.x % TEAM_THREADS / 32 * WARP_ROWS; }
__device__ inline int own_row(int r) { return top_row() + 8 * r + threadIdx.x % 32 / 4; }

// Of each 8 columns, the four lanes of a row have two neighbours each.
template <int COLUMNS> struct Accumulators {
  float slabs[SLABS][COLUMNS / 8][4] = {};

  static constexpr int LANE_COLUMNS = COLUMNS / 4;
  __device__ static int column(int i) { return i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2; }
  __device__ float& at(int r, int i) { return slabs[r / 2][i / 2][r % 2 * 2 + i % 2]; }

  // The 16 columns of this step as the left operand of the next product, which takes them just where they are.
  template <class T> __device__ Words as_operand(int slab, int step) {
    Words operand = {};
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      const int r = 2 * slab + word % 2, i = 4 * step + word / 2 * 2;
      if (r < LANE_ROWS) operand[word] = bit_cast<u32>(narrow<T>(at(r, i), at(r, i + 1)));
    }
    return operand;
  }
};
using Scores = Accumulators<TILE>;
using PerRow = Vec<float, LANE_ROWS>;

__device__ inline void apply_mask(const Mask& mask, const Item& item, int first_key, Scores& scores) {
#pragma unroll
  for (int r = 0; r < LANE_ROWS; ++r) {
    // Relative to this lane's first key, so that each comparison is with a constant.
    const int query = item.query_of(own_row(r)), origin = first_key + Scores::column(0);
    const Range keys = mask.keys_of(item.sequence, query, query), own{keys.first - origin, keys.end - origin};
#pragma unroll
    for (int i = 0; i < Scores::LANE_COLUMNS; ++i) {
      const int key = i / 2 * 8 + i % 2;
      if (!own.holds(key) || !mask.tree_shows(item.sequence, query, origin + key)) scores.at(r, i) = -infinity();
    }
  }
}

// Lets each row's softmax meet its new logits, which are `factor` > 0 times the scores. Returns the sums' factors.
__device__ inline PerRow raise_peaks(RunningSoftmax (&softmax)[LANE_ROWS], Scores& scores, float factor = 1) {
  PerRow kept;
#pragma unroll
  for (int r = 0; r < LANE_ROWS; ++r) {
    float largest = scores.at(r, 0);
#pragma unroll
    for (int i = 1; i < Scores::LANE_COLUMNS; ++i) largest = fmaxf(largest, scores.at(r, i));
    kept[r] = softmax[r].meet(largest * factor);
  }
  return kept;
}

template <int COLUMNS> __device__ void rescale(Accumulators<COLUMNS>& sums, const PerRow& kept) {
  bool moved = false;
#pragma unroll
  for (int r = 0; r < LANE_ROWS; ++r) moved |= kept[r] != 1;
  if (__ballot_sync(FULL_WARP, moved))
#pragma unroll
    for (int r = 0; r < LANE_ROWS; ++r)
#pragma unroll
      for (int i = 0; i < COLUMNS / 4; ++i) sums.at(r, i) *= kept[r];
}
