// What both kernels of AttnMaskQ share: the offsets of a packed batch, in which a key searches for its sequence, and
// the result, which has for each key the query rows [first, end) that see it.
//
// Compiled in:
//   COLUMNS, WIDTH   the integers in a row of the result, and in one access to it
//   THREADS          the block size
#pragma once
#include "include/offsets.cuh"
#include "include/search.cuh"

constexpr i64 MAX_OFFSET = 0x7fffffff;

struct Offsets : PackedOffsets<Indices<1>> {
  // The sequence that a token belongs to, or `sequences` for padding. Tokens have to increase with the lane.
  __device__ u32 warp_sequence_of(i64 token, u32 sequences) const {
    const i64 first_token = __shfl_sync(FULL_WARP, token, 0);
    const u32 first = warp_first_true(0, sequences, [&](u32 i) { return values(i + 1) > first_token; });
    return sequence_of(token, first, sequences);
  }

  // The same for a token that is in `first` or later, and most likely in `first`.
  __device__ u32 sequence_of(i64 token, u32 first, u32 sequences) const {
    if (first == sequences || values(first + 1) > token) return first;
    return first_true(first + 1, sequences, [&](u32 i) { return values(i + 1) > token; });
  }
};

struct Batch {
  Offsets query_offsets, key_offsets;
  i64 sequences;

  // A search looks at few offsets, so spare blocks after those with keys check them all. Returns whether this is one.
  __device__ bool check_offsets_if_spare(i64 key_blocks) const {
    const i64 i = thread_index() - key_blocks * THREADS;
    if (in_range(i, sequences + 1)) query_offsets.check(i), key_offsets.check(i);
    return block_index() >= key_blocks;
  }
};

struct Sequence {
  int query_start, query_end, key_end;

  // The query that a key belongs to.
  __device__ i64 diagonal(i64 key) const { return query_end - (key_end - key); }
  __device__ i64 causal_first(i64 key) const { return greater<i64>(query_start, diagonal(key)); }

  // The `end` of a key that `first` is the first to see.
  __device__ int window_end(i64 key, i64 first, i64 window) const {
    return lesser<i64>(query_end, greater(first, diagonal(key) + window));
  }
};

// Padding keys act as a sequence with no queries that starts where the first sequence ends.
__device__ inline Sequence read_sequence(const Batch& batch, u32 i) {
  const bool padding = i == batch.sequences;
  const int query_end = batch.query_offsets[padding ? lesser(batch.sequences, 1ll) : i + 1];
  if (padding) return {query_end, query_end, MAX_OFFSET};
  return {batch.query_offsets[i], query_end, batch.key_offsets[i + 1]};
}

// Calls visit(i, sequence) for the keys first_key + 32 i. A warp takes a run of keys, so that one search serves all.
template <int COUNT, class Visit> __device__ void for_each_key(const Batch& batch, i64 first_key, Visit visit) {
  u32 index = batch.key_offsets.warp_sequence_of(first_key, batch.sequences);
  Sequence sequence = read_sequence(batch, index);
#pragma unroll
  for (int i = 0; i < COUNT; ++i) {
    if (first_key + 32 * i >= sequence.key_end) {
      index = batch.key_offsets.sequence_of(first_key + 32 * i, index, batch.sequences);
      sequence = read_sequence(batch, index);
    }
    visit(i, sequence);
  }
}

struct Mask {
  View<int, 1> rows;
  i64 keys, key_blocks;

  __device__ void write(i64 key, int first, int end, int queries) const {
    if constexpr (COLUMNS == 4) store<WIDTH>(rows.row(key), Vec<int, 4>{end, queries, 0, first});
    else store<WIDTH>(rows.row(key), Vec<int, 2>{end, first});
  }
};
