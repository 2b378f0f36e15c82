// What passes between the warps of a block through shared memory. differentiate.cu explains the pipeline.
//
// Compiled in:
//   STAGES   the tiles of queries, and as many of d_out, that are held at once
//   SHARED_BYTES
#pragma once
#include "attention/backward/scores.cuh"
#include "include/mma/warpgroup.cuh"
#include "include/ring.cuh"
#include "include/sm90/tma.cuh"

struct Params : Backward {
  TensorMap<4> query_map, key_map, value_map, d_out_map;
  Pdl pdl;
};

constexpr int CONSUMER_THREADS = 256, WRITERS = 2;
constexpr int CONSUMERS_MEET = 1;  // a named barrier

// With heads of more than 128, a warpgroup's registers hold only half of the columns of 64 keys' dK and dV. Then both
// have the same keys, and half of the queries each.
constexpr bool WIDE = TILE_KEYS == 64;

// In a round, each warpgroup computes 64 x 64 of dQ: side by side, or for 128 queries, one above the other.
constexpr int ROUND_COLUMNS = 2 * 64 * 64 / TILE_QUERIES;
static_assert(ROUNDS == ceil_div(KEY_WIDTH, ROUND_COLUMNS) && ROUNDS <= WRITERS);

// Those of a round that a head has. In global memory, a tile's sums lie round after round.
__device__ constexpr int columns_of(int round) { return lesser(KEY_SUMS - round * ROUND_COLUMNS, ROUND_COLUMNS); }

struct Shared {
  Panels<TILE_KEYS, KEY_WIDTH> keys;
  Panels<TILE_KEYS, VALUE_WIDTH> values;
  Panels<TILE_QUERIES, KEY_WIDTH> queries[STAGES];
  Panels<TILE_QUERIES, VALUE_WIDTH> d_outs[STAGES];
  // A warpgroup may be a step ahead of the other, so there are two of dS^T, and if WIDE, two of P^T after them.
  Panels<TILE_KEYS, TILE_QUERIES> weights[WIDE ? 4 : 2];
  float rounds[WRITERS][TILE_QUERIES * ROUND_COLUMNS];
  Statistics statistics[STAGES];  // they arrive with the queries
  // The scheduler works at most 5 steps ahead of the loader, which is at most 2 ahead of a consumer.
  Steps<8> steps;
  Ring<4> step_ring;  // from the scheduler to the loader and the writers
  Ring<1> key_ring;
  Ring<STAGES> query_ring, d_out_ring;
  Ring<WRITERS> round_ring;  // from the consumers to the writers
  // For a round that completes its sums: that the writer has put those into its buffer, or that there are none.
  Barrier fetched[WRITERS];
  bool has_sums[WRITERS];

  __device__ auto& d_scores(u32 n) { return weights[n % 2]; }
  __device__ auto& probabilities(u32 n) { return weights[2 + n % 2]; }
};
static_assert(sizeof(Shared) <= SHARED_BYTES);
