// Latent attention on Hopper's asynchronous tensor cores (wgmma), for many heads.
//
// A work tile has 64 rows, whose output of 512 columns fills half of all registers. So two warpgroups share it:
//
//   producer   finds the next work tile, and loads its queries, and its keys into a ring of two tiles
//   scorer     scores = Q K^T;  P = their online softmax;  left output += P V
//   follower   takes the scorer's P through shared memory;  right output += P V
//
//   tensor cores   | Q K^T            |         | left  | right | Q K^T
//   scorer                            | softmax |
//   producer       | the next tile, which it widens if it is FP8 | the next but one
//
// Shared memory holds only the queries and two tiles. Overlapping one tile's scores with another's softmax would occupy
// both tiles, and leave no buffer to load into.
//
// Compiled in, beside the constants of the headers:
//   STAGES, SHARED_BYTES, THREADS
#include "attention/latent/problem.cuh"
#include "include/mma/warpgroup.cuh"
#include "include/ring.cuh"

constexpr int COLUMNS = VALUE_SIZE / 2;
static_assert(WARP_ROWS == 16 && ROW_THREADS == 128 && THREADS == 3 * 128 && LOADERS == 128 && COLUMNS % 64 == 0);

using Output = Accumulators<16, COLUMNS>;

struct Shared {
  Panels<64, DEPTH> queries;
  KeyTile tiles[STAGES];
  // Both warpgroups lay out their rows alike, so thread i of the follower reads what thread i of the scorer wrote.
  uint4 probabilities[TILE_KEYS / 16][128], softmax[128];
  Presence presence[STAGES];
  WorkTile work_tiles[2];
  Ring<2> work_ring;
  Ring<1> query_ring, probability_ring;
  Ring<STAGES> tile_ring;
};
static_assert(sizeof(Shared) <= SHARED_BYTES && TEAM_BYTES <= OFFSET_OF(Shared, work_tiles));

// Visits the work tiles that the producer's first warp publishes. A work tile without rows ends the block's work.
template <class Visit> __device__ __forceinline__ void for_each_work_tile(Shared& shared, Visit visit) {
#pragma unroll 1
  for (u32 n = 0;; ++n) {
    shared.work_ring.wait_until_filled(n);
    const WorkTile work = shuffle(shared.work_tiles[n % 2], 0);  // tells the compiler that it is uniform
    shared.work_ring.release(n);
    if (work.rows == 0) return;
    visit(work);
  }
}

__device__ inline void load_queries(const Params& p, const WorkTile& work, Shared& shared, u32 use) {
  const u32 own = threadIdx.x % 8;
  Barrier& filled = shared.query_ring.wait_until_empty(use);
#pragma unroll 1
  for (u32 row = threadIdx.x % 128 / 8; row < 64; row += 16) {
    const PairRow query = p.query_row(work, row);
#pragma unroll
    for (int panel = 0; panel < KeyTile::PANELS; ++panel) {
      const u32 element = 64 * panel + 8 * own;
      const bool exists = row < work.rows && (DEPTH == HEAD_SIZE || element < HEAD_SIZE);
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
  u32 tiles = 0, work_tiles = 0, published = 0;  // so far
  Scheduler scheduler(p.schedule, blockIdx.x);
  const auto publish_next = [&] {
    if (uniform_warp() % 4 > 0) return;
    const WorkTile next = scheduler.next(p.schedule, p.schedule.draw(published > 0 && threadIdx.x % 32 == 0));
    Barrier& filled = shared.work_ring.wait_until_empty(published);
    if (threadIdx.x % 32 == 0) shared.work_tiles[published % 2] = next, filled.arrive();
    ++published;
  };
  publish_next();
  for_each_work_tile(shared, [&](const WorkTile& work) {
    if (work.keys.is_empty()) return publish_next();
    // The next work tile is found before the last step's loads, when the producer has to wait for a buffer anyway.
    const int early = greater(ceil_div(work.keys.end, TILE_KEYS) * TILE_KEYS - 2 * TILE_KEYS, work.keys.first);
    if (work_tiles == 0) load_queries(p, work, shared, work_tiles);
    Loader loader(p.key_rows(work));
#pragma unroll 1
    for (int key = work.keys.first; key < work.keys.end; key += TILE_KEYS, ++tiles) {
      Barrier& filled = shared.tile_ring.wait_until_empty(tiles);
      KeyTile& tile = shared.tiles[tiles % STAGES];
#pragma unroll
      for (int i = 0; i < Loader::OWN_ROWS; ++i)
        loader.copy_row(tile, shared.presence[tiles % STAGES], i), commit_copies();
      if (IS_PLAIN) filled.arrive_after_copies();
      loader.advance();
      if (!IS_PLAIN) widen_rows(tile);
      filled.arrive();  // for the ordinary stores
      // Later queries have to wait for the previous work tile's last scores, but its first keys need not.
      if (work_tiles > 0 && key == work.keys.first) load_queries(p, work, shared, work_tiles);
      if (key == early) publish_next();
    }
    ++work_tiles;
  });
}

__device__ inline KeyTile& wait_for_tile(Shared& shared, u32 n) {
  shared.tile_ring.wait_until_filled(n);
  fence_for_wgmma();
  return shared.tiles[n % STAGES];
}

__device__ __forceinline__ void add_values(Shared& shared, u32 n, const Probabilities& probabilities, int left,
                                           Output& output) {
  start_product<Data>(output, probabilities, shared.tiles[n % STAGES], left, true);
  wait_for<0>(output);
  shared.tile_ring.release(n);
}

// A team's partial overwrites the tiles, which the other warpgroup may still be reading.
__device__ inline void wait_before_store(const Params& p) {
  if (p.schedule.has_teams()) meet_at(1, 256);
}

__device__ __forceinline__ void score(const Params& p, Shared& shared) {
  u32 tiles = 0, work_tiles = 0;
  for_each_work_tile(shared, [&](const WorkTile& work) {
    MaskedSoftmax masked{p, work};
    Output output;
    if (!work.keys.is_empty()) shared.query_ring.wait_until_filled(work_tiles++);
#pragma unroll 1
    for (int key = work.keys.first; key < work.keys.end; key += TILE_KEYS, ++tiles) {
      Scores scores;
      start_product_of_rows<Data>(scores, shared.queries, 0, wait_for_tile(shared, tiles));
      const Presence::Own presence = shared.presence[tiles % STAGES].own();
      Barrier& handed_over = shared.probability_ring.wait_until_empty(tiles);
      wait_for<0>(scores);
      if (key + TILE_KEYS >= work.keys.end) shared.query_ring.release(0);

      Probabilities probabilities;
      const PerRow<16> kept = masked.step(scores, key, presence, probabilities);
#pragma unroll
      for (int step = 0; step < TILE_KEYS / 16; ++step)
        shared.probabilities[step][threadIdx.x] = bit_cast<uint4>(probabilities.blocks[0][step]);
      shared.softmax[threadIdx.x] = bit_cast<uint4>(Vec<PerRow<16>, 2>{masked.softmax.row_max, masked.softmax.row_sum});
      handed_over.arrive();
      output.scale_rows(kept);
      add_values(shared, tiles, probabilities, 0, output);
    }
    wait_before_store(p);
    store_output(p, work, masked.softmax, output, p.keys.gain());
    masked.store_largest();
  });
}

__device__ __forceinline__ void follow(const Params& p, Shared& shared) {
  u32 tiles = 0;
  for_each_work_tile(shared, [&](const WorkTile& work) {
    Softmax softmax;
    Output output;
#pragma unroll 1
    for (int key = work.keys.first; key < work.keys.end; key += TILE_KEYS, ++tiles) {
      wait_for_tile(shared, tiles);
      shared.probability_ring.wait_until_filled(tiles);
      Probabilities probabilities;
#pragma unroll
      for (int step = 0; step < TILE_KEYS / 16; ++step)
        probabilities.blocks[0][step] = load<4>(&shared.probabilities[step][threadIdx.x % 128].x);
      const auto now = bit_cast<Vec<float, 4>>(load<4>(&shared.softmax[threadIdx.x % 128].x));
      shared.probability_ring.release(tiles);

      PerRow<16> kept;
#pragma unroll
      for (int r = 0; r < LANE_ROWS; ++r) {
        kept[r] = now[r] == softmax.row_max[r] ? 1 : fast_exp2(softmax.row_max[r] - now[r]);
        softmax.row_max[r] = now[r], softmax.row_sum[r] = now[2 + r];
      }
      output.scale_rows(kept);
      add_values(shared, tiles, probabilities, COLUMNS, output);
    }
    wait_before_store(p);
    store_output(p, work, softmax, output, p.keys.gain(), COLUMNS);
  });
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) attend(const __grid_constant__ Params p) {
  Shared& shared = dynamic_shared<Shared>();
  if (threadIdx.x == 0) {
    shared.work_ring.initialize(1, THREADS);
    shared.query_ring.initialize(128, 128);
    shared.probability_ring.initialize(128, 128);
    shared.tile_ring.initialize(IS_PLAIN ? 256 : 128, 256);  // a plain tile's loaders arrive twice
    publish_barriers();
  }
  prefetch_parameters(p);
  __syncthreads();
  p.pdl.wait_and_release();  // combine.cu relies on the release coming after the wait

  // Each thread starts with 168 registers. The scorer needs more, for its scores beside its output.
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
  p.schedule.batch.check();
  if (p.schedule.has_teams()) join_team(p.schedule, p.results, shared.work_tiles[0]);
}
