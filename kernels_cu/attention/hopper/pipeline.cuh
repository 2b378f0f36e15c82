// What passes from the producer to the consumers through shared memory. attend.cu explains the pipeline.
//
// Compiled in:
//   Data                   the type of the queries, of the result, and of every operand in shared memory
//   STAGES, QUERY_STAGES   the depth of the key ring and of the value ring, and the depth of the query ring
//   BOX_KEYS               the keys that one copy of the TMA fetches, or 0 if threads have to copy them
//   PRODUCER_WARPS         the warps that load: 1, or 3 if a tile takes many boxes, or 4 without the TMA
//   SHARED_BYTES, THREADS
#pragma once
#include "attention/key_value.cuh"
#include "include/mma/warpgroup.cuh"
#include "include/ring.cuh"
#include "include/sm90/tma.cuh"

struct Params : KeyValueProblem {
  TensorMap<5> query_map;           // [sequence, token, key head, head of its group, element]
  TensorMap<4> key_map, value_map;  // as the rows of a KeyArray
  Pdl pdl;
};

constexpr int CONSUMERS = ROW_WARPS / 4;  // warpgroups
constexpr int PRODUCER_THREADS = 32 * PRODUCER_WARPS;
constexpr int DEPTH = ceil_div(HEAD_SIZE, 16) * 16;  // the head size as the products see it, padded with zeros
static_assert(WARP_ROWS == 16 && THREADS == ROW_THREADS + 128 && SLICE >= VALUE_SIZE);

enum NamedBarrier { TURN_OF = 1, WARPGROUP_MEETS = TURN_OF + CONSUMERS };

using QueryTile = Panels<64 * CONSUMERS, DEPTH>;
using KeyTile = Panels<TILE_KEYS, DEPTH>;
using ValueTile = Panels<TILE_KEYS, SLICE>;

enum StepFlag : u32 {
  OPENS = 1,          // the step is the first of its work tile
  CLOSES = 2,         // the step is the last of its work tile
  MASKED = 4,         // some query does not see some key, by its position or by the tree mask
  PARTLY_HIDDEN = 8,  // the FlashMask hides some key from some query
  RAGGED = 16,        // the TMA has fetched values that no query of the sequence sees, and that may be NaN
  FINISHED = 32,      // not a real step: the block has nothing left to do
  TASK = 64,          // the bits from here on hold the number of the step's task
};

// Describes one key tile of a task. It is published together with the tile's keys.
struct Step {
  u32 flags;
  int first_key;
};

struct alignas(16) Task {
  WorkTile tile;
  KeyCursor first_step;
  Range seen;  // the keys that any query of the sequence may see
  float score_factor, value_scale;
};

struct Shared {
  QueryTile queries[QUERY_STAGES];
  KeyTile keys[STAGES];
  ValueTile values[STAGES];
  Ring<1> task_ring;  // from the scheduler to the producer
  Ring<QUERY_STAGES> query_ring;
  Ring<STAGES> key_ring, value_ring;
  // The scheduler is at most STAGES + 2 steps ahead of a consumer, which looks at most one back: STAGES + 4 are in use.
  Step steps[8];
  Task tasks[8];
  ShortRanges hidden[STAGES][MASK_COLUMNS ? TILE_KEYS : 1];  // published with keys that are PARTLY_HIDDEN

  __device__ Step& step(u32 n) { return steps[n % 8]; }
  __device__ ShortRanges& hidden_from(u32 n, int key) { return hidden[n % STAGES][key]; }
  __device__ Task& task_of(u32 flags) { return tasks[flags / TASK % 8]; }
};
static_assert(STAGES + 4 <= 8 && sizeof(Shared) <= SHARED_BYTES);
static_assert(TEAM_BYTES <= OFFSET_OF(Shared, task_ring) && (TEAM_BLOCKS == 0 || CONSUMERS == 1));
