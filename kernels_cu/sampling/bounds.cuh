// The first pass over a row: its largest logit, and a floor under its k largest.
//
// Each thread's largest logit is a different token's. So if j warps each have r threads that reach some value, and
// j * r >= k, then the k largest logits reach it too. For logits in no special order, fewer than about 3 k do.
#pragma once
#include "sampling/row.cuh"

struct Bounds {
  float largest;  // NaN if the row has one
  float floor;    // finite
};

// The r-th largest key of a warp's lanes.
__device__ inline int rth_of_warp(int key, int r) {
  int above = 0;
#pragma unroll
  for (int lane = 0; lane < 32; ++lane) above += __shfl_sync(FULL_WARP, key, lane) > key;
  return reduce_lanes<32>(above < r ? key : HIGHEST_KEY, lesser<int>);
}

struct WarpKeys { int largest, rth; };

// The j-th largest `rth` of the team's warps. Each block ranks all of them, with a few lanes for each.
__device__ inline int jth_of_team(const WarpKeys* warps, int j, BlockTeam& block) {
  constexpr int LANES = THREADS / RowTeam::WARPS;
  const int key = warps[threadIdx.x / LANES].rth;
  int above = 0;
#pragma unroll
  for (int first = 0; first < RowTeam::WARPS; first += LANES)
    if (const int warp = first + threadIdx.x % LANES; warp < RowTeam::WARPS) above += warps[warp].rth > key;
  above = reduce_lanes<LANES>(above, [](int a, int b) { return a + b; });
  return block.reduce(above < j ? key : HIGHEST_KEY, lesser<int>);
}

// Also tells the row each thread's largest logit. A k of 0 asks for no floor.
__device__ inline Bounds find_bounds(Row& row, int k, RowTeam& team, BlockTeam& block) {
  float largest = -infinity();
  bool met_nan = false;
  row.for_each_quad<8>([&](int, const Quad& quad) {
    largest = fmaxf(largest, largest_of(quad));
    met_nan |= has_nan(quad);
  });
  row.own_largest = largest;

  // The floor is closest if about half of the warps count.
  const bool has_floor = 0 < k && k <= RowTeam::SIZE;
  const int r = lesser(ceil_div(2 * k, RowTeam::WARPS), 32), key = met_nan ? HIGHEST_KEY : key_of(largest);
  WarpKeys own;
  own.largest = reduce_lanes<32>(key, greater<int>);
  own.rth = has_floor && r > 1 ? rth_of_warp(key, r) : own.largest;
  const WarpKeys* warps = team.gather(own);
  const WarpKeys top = team.fold(warps, [](WarpKeys a, WarpKeys b) { return a.largest < b.largest ? b : a; });
  const float floor = has_floor ? value_of(jth_of_team(warps, ceil_div(k, r), block)) : LOWEST_FINITE;
  return {value_of(top.largest), fmaxf(floor, LOWEST_FINITE)};
}
