// The threads that share a row of a norm. They hold it in registers, or if it is too wide, a round of it at a time.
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

// N sums, in an order that follows from the constants alone. `of_warp` is shared memory.
template <int N> __device__ Vec<float, N> sum_over_team(Vec<float, N> values, float (&of_warp)[N][THREADS / 32]) {
  const auto add = [](float a, float b) { return a + b; };
  for (int i = 0; i < N; ++i) values[i] = reduce_lanes<lesser(TEAM, 32)>(values[i], add);
  if constexpr (TEAM > 32) {
    const int lane = threadIdx.x % 32;
    for (int i = 0; i < N && lane == 0; ++i) of_warp[i][threadIdx.x / 32] = values[i];
    __syncthreads();
    for (int i = 0; i < N; ++i) values[i] = reduce_lanes<32>(lane < TEAM / 32 ? of_warp[i][lane] : 0.0f, add);
  }
  return values;
}
