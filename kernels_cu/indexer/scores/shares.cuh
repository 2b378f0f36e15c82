// Who computes what. A *step* is a work tile's rows times STEP_KEYS keys. The steps of all tiles lie in one line, of
// which each block takes an equal *share*, and the part of a tile within a share is a *task*.
//
// Unlike attention's, a tile's steps do not depend on each other, so a share may end anywhere at no cost. And since a
// few thousand tiles are quickly added up, each block finds its own share, which saves the launch of a scheduler.
//
// Compiled in, beside the constants of rows.cuh:
//   STEP_KEYS
//   GROUP_ROWS   a step costs 2 for each group of this many rows
//   START_COST   the cost of starting a tile, whose queries have to be loaded
//   THREADS
#pragma once
#include "indexer/scores/rows.cuh"

struct Task {
  Tile tile;
  Range steps;

  // The keys that have to be read.
  __device__ Range keys() const { return tile.keys.common({steps.first * STEP_KEYS, steps.end * STEP_KEYS}); }
};

// A tile's stretch of the line.
struct Stretch {
  static constexpr u32 LEAST_STEP_COST = 3;  // with one group of rows, a step waits for memory
  Range steps;
  u32 step_cost;

  __device__ Stretch(const Tile& tile)
      : steps{tile.keys.first / STEP_KEYS, tile.keys.is_empty() ? 0 : ceil_div(tile.keys.end, STEP_KEYS)},
        step_cost(greater<u32>(TILE_ROWS > GROUP_ROWS ? 2 * ceil_div(tile.rows, GROUP_ROWS) : 0, LEAST_STEP_COST)) {}

  __device__ u32 cost() const { return steps.is_empty() ? 0 : START_COST + (steps.end - steps.first) * step_cost; }

  // The first step from a point of the line on, if the stretch starts at `origin`.
  __device__ int step_at(u32 point, u32 origin) const {
    const u32 into = lesser(greater(point, origin) - origin, cost());
    return steps.first + (greater<u32>(into, START_COST) - START_COST) / step_cost;
  }
};

// In shared memory. Each warp adds up the costs of a *segment* of the tiles.
struct Shares {
  static constexpr int WARPS = THREADS / 32;
  u32 segment_costs[WARPS];

  __device__ static int segment_tiles(const Rows& rows) { return ceil_div(rows.tiles, THREADS) * 32; }

  // The whole block calls it, and then has to synchronise.
  __device__ void add_up(const Rows& rows) {
    const int warp = threadIdx.x / 32, first = warp * segment_tiles(rows);
    u32 cost = 0;
#pragma unroll 1
    for (int i = threadIdx.x % 32; i < segment_tiles(rows); i += 32) cost += Stretch(rows.tile(first + i)).cost();
    cost = sum_of_warp(cost);
    if (threadIdx.x % 32 == 0) segment_costs[warp] = cost;
  }

  // Calls visit(task) for each of this block's tasks. A whole warp calls it, and looks at 32 tiles at a time.
  template <class Visit> __device__ __forceinline__ void for_each_task(const Rows& rows, Visit visit) const {
    const u32 lane = threadIdx.x % 32, own = lane < WARPS ? segment_costs[lane] : 0, ends = warp_running_sum(own);
    const u32 total = sum_of_warp(own), share = ceil_div(total, gridDim.x);
    const u32 from = blockIdx.x * share, to = lesser(from + share, total);
    if (from >= to) return;
    const u32 segment = __ffs(__ballot_sync(FULL_WARP, ends > from)) - 1;
    u32 passed = __shfl_sync(FULL_WARP, ends - own, segment);
    for (int first = segment * segment_tiles(rows); first < rows.tiles && passed < to; first += 32) {
      const Tile tile = rows.tile(first + lane);
      const Stretch stretch(tile);
      const u32 end = passed + warp_running_sum(stretch.cost()), origin = end - stretch.cost();
      const Task task{tile, {stretch.step_at(from, origin), stretch.step_at(to, origin)}};
      passed = __shfl_sync(FULL_WARP, end, 31);
      for (u32 left = __ballot_sync(FULL_WARP, !task.steps.is_empty()); left; left &= left - 1)
        visit(shuffle(task, __ffs(left) - 1));
    }
  }
};
