// Joins the KV splits of a team through shared memory. scheduler.cuh explains the terms.
//
// Each member stores its partial in its block's shared memory, where it overwrites the buffers of the main loop. The
// team's warps then divide the rows among them, and read the partials through distributed shared memory. That saves the
// launch of combine.cu, and two passes through the L2 cache.
//
// Compiled in:
//   WORKERS   the number of workers in a block
#pragma once
#include "attention/results.cuh"
#include "include/team.cuh"

struct alignas(16) SharedPartial {
  static constexpr u32 STRIDE = SLICE + 8;  // so that the four rows that are stored at once lie in different banks
  float rows[TILE_ROWS][STRIDE], lses[TILE_ROWS];

  __device__ operator Partial() { return {rows[0], lses, STRIDE}; }
  __device__ static SharedPartial& of(u32 member) { return dynamic_shared<SharedPartial[WORKERS]>()[member % WORKERS]; }
};

// The partials take this many bytes at the start of shared memory. A loop has to be done with those before it stores.
constexpr int TEAM_BYTES = TEAM_BLOCKS ? WORKERS * sizeof(SharedPartial) : 0;

// Where a worker's own partial goes.
__device__ inline Partial partial_of(const Schedule<>& schedule, const Results& results, const WorkTile& tile) {
  return schedule.has_teams() ? SharedPartial::of(tile.partial) : results.partial(tile.partial);
}

using AnyTeam = Team<THREADS, TEAM_BLOCKS>;
constexpr int MOST_MEMBERS = TEAM_BLOCKS * WORKERS;
static_assert(MOST_MEMBERS <= 32);

// One warp joins one row. Lane i computes the weight of member i, and sums four of every 128 columns.
__device__ __forceinline__ void join_row(const Results& results, const WorkTile& tile, u32 row, u32 members) {
  constexpr u32 RUNS = ceil_div(SLICE, 128), IN_FLIGHT = RUNS > 2 ? 4 : 16 / RUNS;
  const u32 lane = fresh_thread() % 32;
  const auto column = [&](u32 run) { return 128 * run + 4 * lane; };
  const float lse = lane < members ? AnyTeam::in_block(SharedPartial::of(lane).lses[row], lane / WORKERS) : -infinity();
  // The address of shared memory comes from slow special registers. The shuffle keeps each load from reading them anew.
  const float* own = shuffle(SharedPartial::of(0).rows[row] + column(0), lane);
  const auto values_of = [&](u32 member) {
    return &AnyTeam::in_block(*own, member / WORKERS) + member % WORKERS * (sizeof(SharedPartial) / 4);
  };
  const float sink = results.sink(tile.head_of(row));

  float row_max, weight;
  Vec<float, 4> sums[RUNS] = {};
#pragma unroll
  for (int first = 0; first < greater(MOST_MEMBERS, 1); first += IN_FLIGHT) {
    if (first > 0 && first >= members) break;
    Vec<float, 4> values[IN_FLIGHT][RUNS] = {};
#pragma unroll
    for (u32 i = 0; i < IN_FLIGHT * RUNS; ++i)
      if (const u32 n = i / RUNS, run = i % RUNS; first + n < members && (SLICE % 128 == 0 || column(run) < SLICE))
        values[n][run] = load<4>(values_of(first + n) + 128 * run);
    if (first == 0) {  // this overlaps with the loads above
      row_max = reduce_lanes<32>(lse, [](float a, float b) { return fmaxf(a, b); });
      weight = lse == -infinity() ? 0 : fast_exp2(lse - row_max);
    }
#pragma unroll
    for (u32 n = 0; n < IN_FLIGHT; ++n) {
      const float its_weight = shuffle(weight, first + n);
#pragma unroll
      for (u32 i = 0; i < 4 * RUNS; ++i) sums[i / 4][i % 4] += its_weight * values[n][i / 4][i % 4];
    }
  }

  const Normalization last(row_max, reduce_lanes<32>(weight, [](float a, float b) { return a + b; }), sink);
#pragma unroll
  for (u32 run = 0; run < RUNS; ++run) {
    for (int i = 0; i < 4; ++i) sums[run][i] *= last.factor;
    if (column(run) < lesser<u32>(SLICE, VALUE_SIZE - tile.first_column()))
      store<4, true>(results.row_of(tile, row) + column(run), narrow<Data>(sums[run]));
  }
  if (lane == 0) results.store_lse(tile, row, last.lse);
}

// Every thread of the team has to call it, after its stores. `tile` is read only once all have arrived.
__device__ __forceinline__ void join_team(const Schedule<>& schedule, const Results& results, const WorkTile& tile) {
  const u32 blocks = schedule.members / WORKERS, own_row = uniform_warp() * blocks + AnyTeam::rank();
  AnyTeam::publish();
  const WorkTile same = tile;
#pragma unroll 1
  for (u32 row = own_row; row < shuffle(same.rows, 0); row += THREADS / 32 * blocks)
    join_row(results, same, row, schedule.members);
  AnyTeam::assemble();  // no block may exit while others still read its shared memory
}
