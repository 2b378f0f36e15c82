// What passes between the warps of a block through shared memory. differentiate.cu explains the pipeline.
//
// Compiled in:
//   STAGES    the tiles of queries, and as many of d_out, that are held at once
//   CLUSTER   2 if a pair of blocks shares each task, or else 1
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
constexpr int BLOCK_KEYS = TILE_KEYS / CLUSTER;
constexpr bool WIDE = BLOCK_KEYS == 64;

// Each block of a pair has half of a task's keys, and one of the two rounds of dQ.
constexpr bool PAIRED = CLUSTER == 2;
constexpr int BLOCK_ROUNDS = ROUNDS / CLUSTER;
static_assert(!PAIRED || (WIDE && ROUNDS == 2));

__device__ inline u32 place_in_pair() { return PAIRED ? blockIdx.x % 2 : 0; }
__device__ inline u32 partner() { return cluster_rank() ^ 1; }

// In a round, each warpgroup computes 64 x 64 of dQ: side by side, or for 128 queries, one above the other.
constexpr int ROUND_COLUMNS = 2 * 64 * 64 / TILE_QUERIES;
static_assert(ROUNDS == ceil_div(KEY_WIDTH, ROUND_COLUMNS) && ROUNDS <= WRITERS);

// How many of a round's columns lie within the head. In global memory, a tile's sums lie round after round.
__device__ constexpr int columns_of(int round) { return lesser(KEY_SUMS - round * ROUND_COLUMNS, ROUND_COLUMNS); }

struct Shared {
  static constexpr int BUFFERS = PAIRED ? 1 : WRITERS;  // for rounds of dQ. A pair has no room for two

  Panels<BLOCK_KEYS, KEY_WIDTH> keys;
  Panels<BLOCK_KEYS, VALUE_WIDTH> values;
  Panels<TILE_QUERIES, KEY_WIDTH> queries[STAGES];
  Panels<TILE_QUERIES, VALUE_WIDTH> d_outs[STAGES];
  // A warpgroup may be a step ahead of the other, so there are two of dS^T. If WIDE, two of P^T follow. If PAIRED, so
  // do two of the partner's dS^T, and the columns of its keys that this block's round needs.
  Panels<BLOCK_KEYS, TILE_QUERIES> weights[PAIRED ? 8 : WIDE ? 4 : 2];
  float rounds[BUFFERS][TILE_QUERIES * ROUND_COLUMNS];
  Statistics statistics[STAGES];  // they arrive with the queries
  // The scheduler works at most 5 steps ahead of the loader, which is at most 2 ahead of a consumer.
  Steps<8> steps;
  Ring<4> step_ring;  // from the scheduler to the loader and the writers
  Ring<1> key_ring;
  Ring<STAGES> query_ring, d_out_ring;
  Ring<WRITERS> round_ring;  // from the consumers to the writers
  // For a round that completes its sums: says that the writer has fetched them into its buffer, or that there are none.
  Barrier fetched[WRITERS];
  bool has_sums[WRITERS];
  Barrier received[2];  // the partner's dS^T

  __device__ auto& d_scores(u32 n) { return weights[n % 2]; }
  __device__ auto& probabilities(u32 n) { return weights[2 + n % 2]; }
  __device__ auto& partners_d_scores(u32 n) { return weights[4 + n % 2]; }
  __device__ auto& partners_keys() { return reinterpret_cast<Panels<BLOCK_KEYS, ROUND_COLUMNS>&>(weights[PAIRED * 6]); }

  // Waits until the buffer of a block's round of that number is free.
  __device__ void wait_for_buffer(u32 number) { round_ring.wait_until_empty(number + WRITERS - BUFFERS); }

  // The first block of a pair finds the steps for both.
  __device__ void release_step(u32 n) {
    if (place_in_pair() == 0) step_ring.release(n);
    else step_ring.emptied[n % 4].arrive_in_block(partner());
  }
};
static_assert(sizeof(Shared) <= SHARED_BYTES);
