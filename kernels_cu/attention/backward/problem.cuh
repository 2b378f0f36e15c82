// Attention's backward pass: what it computes, and the arrays that its kernels share.
//
//   P = exp(S - lse)     dS = P * (dO V^T - delta)     delta = sum(dO * O) - d_lse, for each query
//   dV = P^T dO          dK = scale * dS^T Q           dQ = scale * dS K
//
// Dropout multiplies dO V^T, and the P in dV, by its mask and its gain.
//
// A *task* is one tile of keys of one key head. A block keeps their dK and dV in registers, and goes through the tiles
// of queries that see them, in a *step* for each tile and query head. Every step makes a part of that tile's dQ.
//
//   prepare.cu           computes delta, and writes the list of tasks (tasks.cuh)
//   portable.cu, hopper/ take tasks from the list (steps.cuh), and take turns to add up dQ (turns.cuh, sums.cuh)
//   finish.cu            adds up what splits have stored apart, and repairs rows that a hidden NaN reached (redo.cuh)
//   sinks.cu             adds up the gradient of the sinks
//
// Compiled in:
//   Data, KEY_HEADS, GROUP, HEAD_SIZE, VALUE_SIZE, TILE_QUERIES, TILE_KEYS
//   HEAD_MASKS   whether the heads of a group have FlashMasks of their own
//   LEAST_APART  the fewest splits of a group that store their sums apart
//   REPAIRS      whether hidden NaN has to be looked for. Without a mask, a row sees all that can reach it
//   ROUNDS       the number of parts of a tile's dQ, each of which has its own turn
#pragma once
#include "attention/flashmask.cuh"
#include "attention/mask.cuh"
#include "attention/softmax.cuh"

constexpr int HEADS = KEY_HEADS * GROUP;
// The lengths of the rows of float32 sums.
constexpr int KEY_SUMS = ceil_div(HEAD_SIZE, 16) * 16, VALUE_SUMS = ceil_div(VALUE_SIZE, 16) * 16;

struct Task {
  Sequence sequence;
  int first_key;
  int first_head, end_head;  // the query heads: a whole group, or a *split* of it
  int split, splits;         // the number of this split, and how many the group has
  u32 is_head_by_head;       // the order of its steps, which steps.cuh explains
  u32 turn;                  // which of `key_turns` the splits share
  u32 weight;                // an estimate of its steps, never below that of a later tile of keys

  __device__ Range keys() const { return {first_key, first_key + TILE_KEYS}; }
  __device__ int key_tile() const { return u32(first_key) / TILE_KEYS; }
  __device__ int key_rows() const { return lesser(sequence.keys - first_key, TILE_KEYS); }
  __device__ int key_head() const { return u32(first_head) / GROUP; }
  __device__ bool ends_group() const { return split + 1 == splits; }
};

struct TaskList {
  u32 count, drawn;
  u32 is_spoiled;  // whether the main kernel has computed a NaN or an infinity

  __device__ Task& operator[](u32 index) { return reinterpret_cast<Task*>(this + 1)[index]; }
};

__device__ inline Range query_tile(const Sequence& sequence, int first_query) {
  return {first_query, lesser(first_query + TILE_QUERIES, sequence.queries)};
}

__device__ inline int mask_head(int head) { return HEAD_MASKS ? head : u32(head) / GROUP; }

struct Backward {
  Batch<> batch;
  Mask mask;
  FlashMask flashmask;
  Scoring scoring;
  View<const Data, 3> query, key, value, d_out;  // [sequence, token, head]
  View<Data, 3> d_query, d_key, d_value;
  // Scratch, in which tokens are counted through the whole batch:
  View<float, 2> statistics;  // [LSE to base 2 or -delta, head], with a row of tokens
  View<float, 1> query_sums;  // [head], with KEY_SUMS for each token
  View<float, 2> key_sums;    // [split, key head], with KEY_SUMS + VALUE_SUMS for each token, if groups may be split
  u32 *query_turns, *key_turns;
  int* list;
  i64 has_room_apart;  // whether `key_sums` has a part for each split, and not just one that they share

  __device__ TaskList& tasks() const { return *reinterpret_cast<TaskList*>(list); }

  __device__ u32 token_of(const Sequence& sequence, int query) const {
    return (QUERY_OFFSETS ? sequence.first_query : sequence.index * batch.queries) + query;
  }

  // The tiles of queries are numbered through the batch. A packed sequence starts anywhere, so some numbers are unused.
  // The rows before the first offset come first.
  __device__ u32 first_tile_of(int index, int first_query) const {
    if (!QUERY_OFFSETS) return index * ceil_div<u32>(batch.queries, TILE_QUERIES);
    return ANY_START && index > batch.sequences ? 0 : u32(first_query) / TILE_QUERIES + index + ANY_START;
  }

  __device__ u32* turns_of(const Sequence& sequence, int head, int first_query) const {
    const u32 tile = first_tile_of(sequence.index, sequence.first_query) + u32(first_query) / TILE_QUERIES;
    return query_turns + (i64(tile) * HEADS + head) * ROUNDS;
  }

  __device__ float* sums_of(const Sequence& sequence, int head, int query) const {
    return query_sums.row(head) + i64(token_of(sequence, query)) * KEY_SUMS;
  }

  __device__ bool stores_apart(u32 splits) const { return lesser<u32>(splits, GROUP) >= LEAST_APART && has_room_apart; }

  // `row` counts from the task's first key.
  __device__ float* key_sums_of(const Task& task, int split, int row) const {
    const i64 origin = (KEY_OFFSETS ? 0 : i64(task.sequence.index) * batch.keys) + task.sequence.first_key;
    return key_sums.row(split, task.key_head()) + (origin + task.first_key + row) * (KEY_SUMS + VALUE_SUMS);
  }

  // The queries that see any key, and the keys that any query sees. Other rows may hold NaN, and are read as zeros.
  __device__ Range seeing_queries(const Sequence& sequence) const { return mask.queries_of(sequence, {0, NEVER}); }
  __device__ Range seen_keys(const Sequence& sequence) const { return mask.keys_of(sequence); }

  __device__ const Summary& summary_of(const Task& task, int head) const {
    return flashmask.summary(task.sequence.index, mask_head(head), 0, task.key_tile());
  }

  // The first tile of keys, from key `from` on, with a step for these queries, or -1. The whole warp has to call it.
  __device__ int next_key_tile(const Sequence& sequence, int head, Range queries, int from) const {
    const Range keys = mask.keys_of(sequence, queries.first, queries.end - 1).common({from, NEVER});
    KeyTiles tiles{{}, flashmask, sequence.index, mask_head(head), queries};
    return tiles.start(keys).more() ? tiles.first_key() / TILE_KEYS : -1;
  }

  // Zeroes dK and dV for these tokens, which count from the start of the arrays. COUNT threads share the work.
  template <int COUNT> __device__ void clear_keys(int sequence, Range tokens, int head) const {
    clear_rows<COUNT, HEAD_SIZE>(d_key, sequence, tokens, head);
    clear_rows<COUNT, VALUE_SIZE>(d_value, sequence, tokens, head);
  }

  template <int COUNT, int SIZE>
  __device__ static void clear_rows(const View<Data, 3>& array, int sequence, Range tokens, int head) {
#pragma unroll 1
    for (int i = fresh_thread() % COUNT; i < greater(tokens.end - tokens.first, 0) * (SIZE / 8); i += COUNT)
      store(array.row(sequence, tokens.first + i / (SIZE / 8), head) + i % (SIZE / 8) * 8, Vec<Data, 8>{});
  }
};
