// Latent attention on Hopper's asynchronous tensor cores (wgmma), for many heads.
//
// An item has 64 rows, whose sums of 512 columns fill half of all registers. So two warpgroups share them:
//
//   producer   loads each task's queries, and its keys into a ring of two tiles
//   scorer     scores = Q K^T;  weights = their running softmax;  left sums += weights V
//   follower   takes the scorer's weights through shared memory;  right sums += weights V
//
//   tensor cores   | Q K^T            |         | left  | right | Q K^T
//   scorer                            | softmax |
//   producer       | the next tile, which it widens if it is FP8 | the next but one
//
// The queries and two tiles are all that shared memory holds. Scoring one tile under the softmax of another would keep
// both busy, and leave none to load into.
//
// Compiled in, beside the constants of the headers:
//   STAGES, SHARED_BYTES, THREADS
#include "attention/hopper/rings.cuh"
#include "attention/latent/problem.cuh"

#include "attention/companions.cuh"

constexpr int COLUMNS = VALUE_SIZE / 2;
static_assert(WARP_ROWS == 16 && TEAM_THREADS == 128 && THREADS == 3 * 128 && LOADERS == 128 && COLUMNS % 64 == 0);

using Sums = Accumulators<COLUMNS>;

struct Shared {
  Panels<64, DEPTH> queries;
  KeyTile tiles[STAGES];
  // The two warpgroups have the same layout of rows, so a thread of the follower reads what its twin has written.
  uint4 weights[TILE / 16][128], softmax[128];
  Presence presence[STAGES];
  Ring<1> query_ring, weight_ring;
  Ring<STAGES> tile_ring;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

__device__ inline void load_queries(const Params& p, const Task& task, Shared& shared, u32 use) {
  const u32 own = threadIdx.x % 8;
  Barrier& filled = shared.query_ring.wait_until_empty(use);
#pragma unroll 1
  for (u32 row = threadIdx.x % 128 / 8; row < 64; row += 16) {
    const PairRow query = p.query_row(task.item, row, task.head);
#pragma unroll
    for (int panel = 0; panel < KeyTile::PANELS; ++panel) {
      const u32 element = 64 * panel + 8 * own;
      const bool exists = row < task.item.rows && (DEPTH == HEAD_SIZE || element < HEAD_SIZE);
      copy_async<16, false>(&shared.queries.at(panel, 0, row, own), query.at(element), exists);
    }
  }
  filled.arrive_after_copies();
}

// Waits for the copies of one row after another, so that the later ones land while the first are widened.
template <int I = 0> __device__ void widen_rows(KeyTile& tile) {
  wait_for_copies<Loader::OWN_ROWS - 1 - I>();
  Loader::widen_row(tile, I);
  if constexpr (I + 1 < Loader::OWN_ROWS) widen_rows<I + 1>(tile);
}

__device__ __forceinline__ void produce(const Params& p, Shared& shared) {
  u32 tiles = 0, tasks = 0;  // so far
  for_each_task(p, [&](const Task& task) {
    if (task.keys.is_empty()) return;
    if (tasks == 0) load_queries(p, task, shared, tasks);
    Loader loader(task.key_rows(p));
#pragma unroll 1
    for (int key = task.keys.first; key < task.keys.end; key += TILE, ++tiles) {
      Barrier& filled = shared.tile_ring.wait_until_empty(tiles);
      KeyTile& tile = shared.tiles[tiles % STAGES];
#pragma unroll
      for (int i = 0; i < Loader::OWN_ROWS; ++i)
        loader.copy_row(tile, shared.presence[tiles % STAGES], i), commit_copies();
      if (IS_PLAIN) filled.arrive_after_copies();
      loader.advance();
      if (!IS_PLAIN) widen_rows(tile);
      filled.arrive();  // for the ordinary stores
      // Later queries have to wait for the previous task's last scores, and the first tile should not wait as well.
      if (tasks > 0 && key == task.keys.first) load_queries(p, task, shared, tasks);
    }
    ++tasks;
  });
}

__device__ inline KeyTile& wait_for_tile(Shared& shared, u32 n) {
  shared.tile_ring.wait_until_filled(n);
  fence_for_wgmma();
  return shared.tiles[n % STAGES];
}

__device__ __forceinline__ void add_values(Shared& shared, u32 n, const Weights& weights, int left, Sums& sums) {
  start_sums<Data>(sums, weights, shared.tiles[n % STAGES], left, true);
  wait_for<0>(sums);
  shared.tile_ring.release(n);
}

__device__ __forceinline__ void score(const Params& p, Shared& shared) {
  u32 tiles = 0, tasks = 0;
  for_each_task(p, [&](const Task& task) {
    Weigher weigher{p, task};
    Sums sums;
    if (!task.keys.is_empty()) shared.query_ring.wait_until_filled(tasks++);
#pragma unroll 1
    for (int key = task.keys.first; key < task.keys.end; key += TILE, ++tiles) {
      Scores scores;
      start_scores(scores, shared.queries, 0, wait_for_tile(shared, tiles));
      const Presence::Own presence = shared.presence[tiles % STAGES].own();
      Barrier& handed_over = shared.weight_ring.wait_until_empty(tiles);
      wait_for<0>(scores);
      if (key + TILE >= task.keys.end) shared.query_ring.release(0);

      Weights weights;
      const PerRow kept = weigher.weigh(scores, key, presence, weights);
#pragma unroll
      for (int step = 0; step < TILE / 16; ++step) shared.weights[step][threadIdx.x] = bit_cast<uint4>(weights[step]);
      shared.softmax[threadIdx.x] = bit_cast<uint4>(weigher.softmax);
      handed_over.arrive();
      rescale(sums, kept);
      add_values(shared, tiles, weights, 0, sums);
    }
    store_rows(p.results, task, task.whole, weigher.softmax, sums);
    weigher.store_largest();
  });
}

__device__ __forceinline__ void follow(const Params& p, Shared& shared) {
  u32 tiles = 0;
  for_each_task(p, [&](const Task& task) {
    Softmax softmax;
    Sums sums;
#pragma unroll 1
    for (int key = task.keys.first; key < task.keys.end; key += TILE, ++tiles) {
      wait_for_tile(shared, tiles);
      shared.weight_ring.wait_until_filled(tiles);
      Weights weights;
#pragma unroll
      for (int step = 0; step < TILE / 16; ++step) weights[step] = load<4>(&shared.weights[step][threadIdx.x % 128].x);
      const auto now = bit_cast<Vec<float, 4>>(load<4>(&shared.softmax[threadIdx.x % 128].x));
      shared.weight_ring.release(tiles);

      PerRow kept;
#pragma unroll
      for (int r = 0; r < LANE_ROWS; ++r) {
        kept[r] = now[2 * r] == softmax[r].peak ? 1 : fast_exp2(softmax[r].peak - now[2 * r]);
        softmax[r] = {now[2 * r], now[2 * r + 1]};
      }
      rescale(sums, kept);
      add_values(shared, tiles, weights, COLUMNS, sums);
    }
    store_rows(p.results, task, task.whole, softmax, sums, COLUMNS);
  });
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) attend(const __grid_constant__ Params p) {
  Shared& shared = dynamic_shared<Shared>();
  if (threadIdx.x == 0) {
    shared.query_ring.initialize(128, 128);
    shared.weight_ring.initialize(128, 128);
    shared.tile_ring.initialize(IS_PLAIN ? 256 : 128, 256);  // a plain tile's loaders arrive twice
    publish_barriers();
  }
  prefetch_parameters(p);
  __syncthreads();
  prefetch_first_task(p);
  p.pdl.wait_and_release();  // only now, which join_pieces counts on

  // Each thread starts with 168 registers. The scorer needs more, for its scores beside its sums.
  const u32 warpgroup = uniform_warp() / 4;
  if (warpgroup == 0) {
    grow_registers<216>();
    score(p, shared);
  } else if (warpgroup == 1) {
    grow_registers<176>();
    follow(p, shared);
  } else {
    shrink_registers<112>();
    produce(p, shared);
  }
  p.work.batch.check();
}
