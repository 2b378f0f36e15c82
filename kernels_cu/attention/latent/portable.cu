// Latent attention on mma.sync: for every GPU from sm_75 on, and on Hopper for few heads.
//
// The output of 16 rows and 512 columns would take 256 registers of each lane, and their queries 144 more. So four
// warps share those rows, and divide the two products in different ways:
//
//   scores = Q K^T      a warp has half of each query, and half of the tile's keys
//   (the warps exchange those quarters through shared memory, and each does the whole softmax)
//   output += P V       a warp has a quarter of the columns
//
// That way a tile is read from shared memory once for each product, and the queries stay in registers. Eight warps for
// 16 rows would be no faster.
//
// Compiled in, beside the constants of the headers:
//   ROW_WARPS              the slabs of 16 rows in a block, which share its tiles
//   STAGES, THREADS
//   SHARED_BYTES, BLOCKS   the shared memory of a block, and how many blocks a multiprocessor is to hold
#include "attention/latent/problem.cuh"
#include "include/mma/warp.cuh"

constexpr int COLUMNS = VALUE_SIZE / 4, OWN_KEYS = TILE_KEYS / 2;
static_assert(WARP_ROWS == 16 && THREADS == 4 * ROW_THREADS && LOADERS == THREADS);

struct Shared {
  KeyTile tiles[STAGES];
  uint4 half_scores[ROW_WARPS][2][TILE_KEYS / 8][32];  // [slab, half of the queries, 8 keys, lane]
  Presence presence[STAGES];
};
static_assert(sizeof(Shared) <= SHARED_BYTES && TEAM_BYTES <= SHARED_BYTES);

// A dot product does not care about the order of its terms. So of each panel, a lane takes one whole chunk, from a
// query and from a key alike, and makes two mma of it. Even chunks are one half of a query, and odd ones the other.
struct HalfQueries {
  const u32 chunk;
  Words operands[KeyTile::PANELS][2];

  __device__ HalfQueries(const Params& p, const WorkTile& tile, u32 half) : chunk(threadIdx.x % 4 * 2 + half) {
#pragma unroll
    for (int r = 0; r < LANE_ROWS; ++r) {
      const PairRow query = p.query_row(tile, own_row(r));
#pragma unroll
      for (int panel = 0; panel < KeyTile::PANELS; ++panel) {
        const u32 element = 64 * panel + 8 * chunk;
        const bool exists = DEPTH == HEAD_SIZE || element < HEAD_SIZE;
        const Words words = exists ? load<4>(reinterpret_cast<const u32*>(query.at(element))) : Words{};
        for (int i = 0; i < 4; ++i) operands[panel][i / 2][i % 2 * 2 + r] = words[i];
      }
    }
  }

  // Zeroes the rows from `end` on. It also moves the words from the registers that they were loaded into to those that
  // mma takes, which would otherwise happen for every tile.
  __device__ void clear_rows_from(int end) {
#pragma unroll
    for (int i = 0; i < 8 * KeyTile::PANELS; ++i) {
      u32& word = operands[i / 8][i / 4 % 2][i % 4];
      word = opaque(word & (own_row(i % 2) - end) >> 31);
    }
  }

  // Multiplies the queries with the keys from `top` on. The two mma of a chunk have separate sums, so that fewer of
  // them wait for each other.
  __device__ void multiply(KeyTile& tile, u32 top, uint4 (&halves)[TILE_KEYS / 8][32]) const {
    const u32 lane = threadIdx.x % 32;
    float sums[OWN_KEYS / 8][2][4] = {};
#pragma unroll
    for (int panel = 0; panel < KeyTile::PANELS; ++panel)
#pragma unroll
      for (int n = 0; n < OWN_KEYS / 8; ++n) {
        const Words key = load<4>(&tile.at(panel, 8 * n, top + lane / 4, chunk).x);
        for (int i = 0; i < 2; ++i) multiply_add<Data>(sums[n][i], operands[panel][i], key[2 * i], key[2 * i + 1]);
      }
#pragma unroll
    for (int n = 0; n < OWN_KEYS / 8; ++n) {
      for (int i = 0; i < 4; ++i) sums[n][0][i] += sums[n][1][i];
      halves[top / 8 + n][lane] = bit_cast<uint4>(sums[n][0]);
    }
  }
};

__device__ inline void gather_scores(const uint4 (&halves)[2][TILE_KEYS / 8][32], Scores& scores) {
#pragma unroll
  for (int n = 0; n < TILE_KEYS / 8; ++n) {
    const auto read = [&](int half) { return bit_cast<Vec<float, 4>>(load<4>(&halves[half][n][threadIdx.x % 32].x)); };
    const Vec<float, 4> even = read(0), odd = read(1);
    for (int i = 0; i < 4; ++i) scores.slabs[0][n][i] = even[i] + odd[i];
  }
}

// For `add_product`: the 16 values from `top` on, in the 16 columns from `left + first` on.
__device__ inline Words value_operands(KeyTile& tile, u32 left, int top, int first) {
  const u32 lane = threadIdx.x % 32, n = first / 8;
  const u32 chunk = COLUMNS % 64 ? left / 8 + n : n, panel = chunk / 8 + (COLUMNS % 64 ? 0 : left / 64);
  Words values;
  load_transposed(values.element, &tile.at(panel, top, lane % 16, chunk % 8 + lane / 16));
  return values;
}

// Returns the ticket for the block's next job, in its first thread.
__device__ __forceinline__ u32 attend_to(const Params& p, const WorkTile& tile, u32 slab, u32 quarter) {
  Shared& shared = dynamic_shared<Shared>();
  HalfQueries queries(p, tile, quarter % 2);
  Loader loader(p.key_rows(tile));
  const auto copy_tile = [&](int first_key, int stage) {
    if (first_key < tile.keys.end) {
#pragma unroll
      for (int i = 0; i < Loader::OWN_ROWS; ++i) loader.copy_row(shared.tiles[stage], shared.presence[stage], i);
      loader.advance();
    }
    commit_copies();
  };
  __syncthreads();  // the previous work tile is done with the ring
#pragma unroll 1
  for (int stage = 0; stage < STAGES - 1; ++stage) copy_tile(tile.keys.first + stage * TILE_KEYS, stage);
  queries.clear_rows_from(tile.rows);

  MaskedSoftmax masked{p, tile};
  Accumulators<16, COLUMNS> output;
#pragma unroll 1
  for (int key = tile.keys.first, stage = 0, free = STAGES - 1; key < tile.keys.end;
       key += TILE_KEYS, free = stage, stage = stage + 1 < STAGES ? stage + 1 : 0) {
    wait_for_copies<STAGES - 2>();
#pragma unroll
    for (int i = 0; !IS_PLAIN && i < Loader::OWN_ROWS; ++i) Loader::widen_row(shared.tiles[stage], i);
    // After this barrier, the current tile is ready for all threads, and all are done with the previous tile's scores.
    __syncthreads();
    copy_tile(key + (STAGES - 1) * TILE_KEYS, free);
    queries.multiply(shared.tiles[stage], quarter / 2 * OWN_KEYS, shared.half_scores[slab][quarter % 2]);
    __syncthreads();

    Scores scores;
    Probabilities probabilities;
    gather_scores(shared.half_scores[slab], scores);
    output.scale_rows(masked.step(scores, key, shared.presence[stage].own(), probabilities));
    add_product<Data>(output, probabilities, [&](int top, int first) {
      return value_operands(shared.tiles[stage], quarter * COLUMNS, top, first);
    });
  }
  const u32 ticket = p.schedule.draw(threadIdx.x == 0);
  if (p.schedule.has_teams()) __syncthreads();  // the partial overwrites the ring
  store_output(p, tile, masked.softmax, output, p.keys.gain(), quarter * COLUMNS);
  if (quarter == 0) masked.store_largest();
  if (p.schedule.has_teams()) join_team(p.schedule, p.results, tile);
  return ticket;
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) attend(const __grid_constant__ Params p) {
  const u32 warp = uniform_warp();
  prefetch_parameters(p);
  p.pdl.wait_and_release();  // combine.cu relies on the release coming after the wait

  Scheduler scheduler(p.schedule, blockIdx.x);
  for (u32 ticket = 0;;) {
    const WorkTile tile = scheduler.next(p.schedule, ticket);
    if (tile.rows == 0) break;
    ticket = attend_to(p, tile, warp % ROW_WARPS, warp / ROW_WARPS);
    if (p.schedule.list.memory) ticket = share_ticket(ticket, dynamic_shared<u32>());
  }
  p.schedule.batch.check();
}
