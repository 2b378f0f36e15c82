// Undoes the rotation of the end of a head of COLUMNS elements, in the shares of quant.cuh.
#pragma once
#include "fp8/quant.cuh"
#include "rotary/rope.cuh"

constexpr int FIRST_ROTATED = COLUMNS - ROTARY_DIM;
// The elements that are all rotated or all not: a whole run, unless the rotated part starts inside one.
constexpr int STEP = ROTARY_DIM % LANE_RUN == 0 ? LANE_RUN : 2;

// Calls visit(element) for the first element of each step that rotates, in this lane's share of a block. The rotated
// part is mostly shorter than a block, and then the compiler drops the first runs.
template <class Visit> __device__ void for_each_rotated(int block, Visit visit) {
#pragma unroll
  for (int element = 0; element < SHARE; element += STEP) {
    const int end_of_runs = (element / LANE_RUN + 1) * BLOCK_LANES * LANE_RUN;
    if (end_of_runs > BLOCK - ROTARY_DIM && column_of(block, element) >= FIRST_ROTATED) visit(element);
  }
}

__device__ inline Angles<STEP / 2> angles_at(const Rope& rope, const Position& position, int block, int element) {
  return rope.angles<STEP / 2>(position, (column_of(block, element) - FIRST_ROTATED) / 2);
}
