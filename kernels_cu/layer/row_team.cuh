// The threads that share a row. They hold it in registers, or if it is too wide, a round of it at a time.
//
// Compiled in:
//   WIDTH, VEC   the length of a row, and the elements per access
//   TEAM         threads to a row: a power of two up to 32, or else all THREADS
//   HELD         the vectors that a thread holds at once
#pragma once
#include "include/core.cuh"

constexpr int TEAMS = THREADS / TEAM;     // of a block
constexpr int ROUND = TEAM * HELD * VEC;  // the elements that a team holds at once
constexpr bool FITS = WIDTH <= ROUND;

// Calls visit(i, column) for each vector that this thread holds of the round from `start` on.
template <class Visit> __device__ void for_each_held(int start, Visit visit) {
#pragma unroll
  for (int i = 0; i < HELD; ++i) {
    const int column = start + (i * TEAM + threadIdx.x % TEAM) * VEC;
    if (WIDTH % ROUND == 0 || column < WIDTH) visit(i, column);
  }
}
