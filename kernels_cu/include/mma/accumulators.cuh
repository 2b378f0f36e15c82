// A warp's matrices in registers, in the layout that mma and wgmma share.
//
// Products work on slabs of 16 rows. A lane holds a part of every eighth row: its row r is in half r % 2 of slab r / 2.
// Four lanes share a row, and each holds two adjacent columns of every 8. With 8 rows, the slab's lower half is unused.
#pragma once
#include "include/numbers.cuh"

using Words = Vec<u32, 4>;  // 8 elements of 16 bits

// A number for each of a lane's rows.
template <int ROWS> using PerRow = Vec<float, ROWS / 8>;

// Which of the warp's rows is this lane's row r.
__device__ inline int row_of_lane(int r) { return 8 * r + threadIdx.x % 32 / 4; }

// How far a lane's column i is from its first.
__device__ constexpr int offset_of(int i) { return i / 2 * 8 + i % 2; }

// The inverse: a lane's first column that is at least this far from its column 0. At most 0 for a negative offset.
__device__ inline int column_from(int offset) { return (offset >> 3) * 2 + lesser(offset & 7, 2); }

template <int ROWS, int COLUMNS> struct Accumulators {
  static constexpr int SLABS = ceil_div(ROWS, 16), LANE_ROWS = ROWS / 8, LANE_COLUMNS = COLUMNS / 4;

  float slabs[SLABS][COLUMNS / 8][4] = {};

  __device__ static int column(int i) { return threadIdx.x % 4 * 2 + offset_of(i); }
  __device__ float& at(int r, int i) { return slabs[r / 2][i / 2][r % 2 * 2 + i % 2]; }

  // Calls visit(element, r, i) for this lane's elements.
  template <class Visit> __device__ __forceinline__ void for_each(Visit visit) {
#pragma unroll
    for (int i = 0; i < LANE_COLUMNS; ++i)
#pragma unroll
      for (int r = 0; r < LANE_ROWS; ++r) visit(at(r, i), r, i);
  }

  // Does nothing if all of the warp's factors are 1, as they mostly are.
  __device__ __forceinline__ void scale_rows(const PerRow<ROWS>& factors) {
    bool changes = false;
#pragma unroll
    for (int r = 0; r < LANE_ROWS; ++r) changes |= factors[r] != 1;
    if (__ballot_sync(FULL_WARP, changes)) for_each([&](float& element, int r, int) { element *= factors[r]; });
  }
};

// Accumulators that have been rounded to 16 bits. The next product takes them as its left operand, with no shuffle.
template <int ROWS, int COLUMNS> struct LeftOperand {
  Words blocks[ceil_div(ROWS, 16)][COLUMNS / 16] = {};  // of 16 x 16

  // The elements i and i + 1 of this lane's row r, for an even i.
  __device__ u32& pair(int r, int i) { return blocks[r / 2][i / 4][i % 4 + r % 2]; }
};

// Combines a value over the four lanes that share a row.
__device__ inline float row_maximum(float own) {
  return reduce_lanes<4>(own, [](float a, float b) { return fmaxf(a, b); });
}

__device__ inline float row_total(float own) {
  return reduce_lanes<4>(own, [](float a, float b) { return a + b; });
}
