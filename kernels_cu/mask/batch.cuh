// What the kernels of AttnMaskQ share. Each key finds its sequence by a search in the offsets of the packed batch. Its
// row of the result then holds the query rows [first, end) that see it.
//
// Compiled in:
//   QueryOffset, KeyOffset   the types of the offsets
//   COLUMNS, WIDTH           the integers in a row of the result, and in one access to it
//   THREADS                  the block size
#pragma once
#include "include/offsets.cuh"
#include "include/search.cuh"

constexpr int MAX_OFFSET = 0x7fffffff;

template <class T> struct Offsets : PackedOffsets<TypedIndices<T, 1>> {
  __device__ u32 end_of(u32 sequence) const { return (*this)[sequence + 1]; }

  // Calls visit(i) for the tokens first + STRIDE * i, and before that enter(sequence) whenever the sequence changes.
  // Padding is sequence number `sequences`. `first` increases with the lane, so that one search serves the whole warp.
  template <int COUNT, int STRIDE, class Enter, class Visit>
  __device__ void for_each_token(u32 first, u32 sequences, Enter enter, Visit visit) const {
    const auto ends_after = [&](u32 token) { return [=](u32 sequence) { return end_of(sequence) > token; }; };
    u32 sequence = warp_first_true(0, sequences, ends_after(__shfl_sync(FULL_WARP, first, 0)));
    u32 end = 0;
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      if (i == 0 || first + STRIDE * i >= end) {
        sequence = first_true_from(sequence, sequences, ends_after(first + STRIDE * i));
        end = sequence < sequences ? end_of(sequence) : MAX_OFFSET;
        enter(sequence);
      }
      visit(i);
    }
  }
};

struct Batch {
  Offsets<QueryOffset> query_offsets;
  Offsets<KeyOffset> key_offsets;
  int sequences;

  // A search reads only a few offsets, so extra blocks at the end of the grid check them all. True in such a block.
  __device__ bool check_offsets_if_spare(int key_blocks) const {
    const i64 i = thread_index() - i64(key_blocks) * THREADS;
    if (in_range(i, sequences + 1ll)) query_offsets.check(i), key_offsets.check(i);
    return block_index() >= key_blocks;
  }
};

struct Sequence {
  int query_start, query_end, key_end;

  // The query that a key belongs to.
  __device__ int diagonal(u32 key) const { return query_end - (key_end - key); }
  __device__ int causal_first(u32 key) const { return greater(query_start, diagonal(key)); }

  // The `end` of a key under a window, given its `first`.
  __device__ int window_end(u32 key, int first, i64 window) const {
    return lesser<i64>(query_end, greater<i64>(first, diagonal(key) + window));
  }
};

// Padding keys act as a sequence with no queries that starts where the first sequence ends.
__device__ inline Sequence read_sequence(const Batch& batch, u32 i) {
  const bool padding = i == batch.sequences;
  const int query_end = batch.query_offsets[padding ? lesser(batch.sequences, 1) : i + 1];
  if (padding) return {query_end, query_end, MAX_OFFSET};
  return {batch.query_offsets[i], query_end, batch.key_offsets[i + 1]};
}

// Calls visit(i, sequence) for the keys first_key + 32 i. A warp takes a run of keys, so that one search serves all.
template <int COUNT, class Visit> __device__ void for_each_key(const Batch& batch, u32 first_key, Visit visit) {
  Sequence sequence;
  batch.key_offsets.for_each_token<COUNT, 32>(
      first_key, batch.sequences, [&](u32 index) { sequence = read_sequence(batch, index); },
      [&](int i) { visit(i, sequence); });
}

struct Mask {
  View<int, 1> rows;
  int keys, key_blocks;

  __device__ void write(u32 key, int first, int end, int queries) const {
    if constexpr (COLUMNS == 4) store<WIDTH>(rows.row(key), Vec<int, 4>{end, queries, 0, first});
    else store<WIDTH>(rows.row(key), Vec<int, 2>{end, first});
  }
};
