// AttnMaskQ: for each key of a packed batch, the query rows [first, end) that see it.
//
// A key finds its sequence by a search of the offsets, and a causal mask then has a closed form. With a stop for each
// query, `first` is the first query whose stop lies past the key. Counted from the start of the batch, the stops'
// running maximum is sorted across all sequences, so that is a search too: mask_scan_stops writes the running maximum
// within each of at most THREADS tiles of queries, and mask_from_stops searches the tiles, then one tile.
//
// Compiled in:
//   COLUMNS, WIDTH   the integers in a row of the result, and in one access to it
//   THREADS          the block size
//   CAUSAL_KEYS      the keys per thread of mask_causal
#include "search.cuh"

constexpr i64 MAX_OFFSET = 0x7fffffff;

struct Offsets {
  Indices<1> values;
  i64 limit;
  Fault bad_offset;

  // Clamped, so that a bad offset gives wrong rows and nothing worse.
  __device__ int operator[](i64 i) const { return lesser(greater(values(i), 0ll), limit); }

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

  __device__ void check(i64 i) const {
    const i64 value = values(i);
    if (i == 0 ? value != 0 : value < values(i - 1) || value > limit) bad_offset.report(i, value);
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

struct Sequence { int query_start, query_end, key_end; };

// Padding keys act as a sequence with no queries that starts where the first sequence ends.
__device__ inline Sequence read_sequence(const Batch& batch, u32 i) {
  const bool padding = i == batch.sequences;
  const int query_end = batch.query_offsets[padding ? lesser(batch.sequences, 1ll) : i + 1];
  if (padding) return {query_end, query_end, MAX_OFFSET};
  return {batch.query_offsets[i], query_end, batch.key_offsets[i + 1]};
}

struct Mask {
  View<int, 1> rows;
  i64 keys, key_blocks;

  __device__ void write(i64 key, int first, int end, int queries) const {
    if constexpr (COLUMNS == 4) store<WIDTH>(rows.row(key), Vec<int, 4>{end, queries, 0, first});
    else store<WIDTH>(rows.row(key), Vec<int, 2>{end, first});
  }
};

struct CausalParams {
  Batch batch;
  Mask mask;
  i64 window;
};

extern "C" __global__ void __launch_bounds__(THREADS, NO_SPILLS) mask_causal(const __grid_constant__ CausalParams p) {
  // A warp takes a run of keys, so that one search serves them all.
  const i64 first_key = thread_index() / 32 * 32 * CAUSAL_KEYS + threadIdx.x % 32;
  begin_kernel();
  const Batch& batch = p.batch;
  if (batch.check_offsets_if_spare(p.mask.key_blocks)) return;
  const int queries = batch.query_offsets[batch.sequences];
  u32 index = batch.key_offsets.warp_sequence_of(first_key, batch.sequences);
  Sequence sequence = read_sequence(batch, index);
#pragma unroll
  for (int i = 0; i < CAUSAL_KEYS; ++i) {
    const i64 key = first_key + 32 * i;
    if (key >= p.mask.keys) break;
    if (key >= sequence.key_end) {
      index = batch.key_offsets.sequence_of(key, index, batch.sequences);
      sequence = read_sequence(batch, index);
    }
    const i64 diagonal = sequence.query_end - (sequence.key_end - key);  // the query that this key belongs to
    const i64 first = greater<i64>(sequence.query_start, diagonal);
    p.mask.write(key, first, lesser<i64>(sequence.query_end, greater(first, diagonal + p.window)), queries);
  }
}

struct StopParams {
  Batch batch;
  Mask mask;
  Indices<1> stops;
  int* running_max;  // [stop_count]
  int* tile_max;     // [tiles]
  i64 stop_count, tiles, tile_size;
};

extern "C" __global__ void __launch_bounds__(THREADS, NO_SPILLS) mask_scan_stops(const __grid_constant__ StopParams p) {
  begin_kernel();
  const Batch& batch = p.batch;
  int carried = 0;
  for (i64 done = 0; done < p.tile_size; done += THREADS) {
    const i64 query = blockIdx.x * p.tile_size + done + threadIdx.x;
    const i64 stop = query < p.stop_count ? p.stops(query) : 0;
    const u32 index = batch.query_offsets.warp_sequence_of(query, batch.sequences);
    int reach = 0;  // the first key of the batch that is too late for this query
    if (index < batch.sequences) {
      const i64 key_start = batch.key_offsets[index], key_end = batch.key_offsets[index + 1];
      reach = key_start + lesser(greater(stop, 0ll), key_end - key_start);
    }
    const RunningMax scan = block_running_max<THREADS>(greater(reach, carried));
    if (query < p.stop_count) p.running_max[query] = scan.own;
    carried = scan.total;
  }
  if (threadIdx.x == 0) p.tile_max[blockIdx.x] = carried;
}

extern "C" __global__ void __launch_bounds__(THREADS, NO_SPILLS) mask_from_stops(const __grid_constant__ StopParams p) {
  __shared__ int max_up_to_tile[THREADS];
  begin_kernel_alone();  // a block runs long, since each step of its searches waits for memory
  const Batch& batch = p.batch;
  if (batch.check_offsets_if_spare(p.mask.key_blocks)) return;
  const i64 key = thread_index();
  const int own_tile_max = threadIdx.x < p.tiles ? p.tile_max[threadIdx.x] : 0;
  const int queries = batch.query_offsets[batch.sequences];
  const Sequence sequence = read_sequence(batch, batch.key_offsets.warp_sequence_of(key, batch.sequences));
  max_up_to_tile[threadIdx.x] = block_running_max<THREADS>(own_tile_max).own;
  __syncthreads();

  if (key < p.mask.keys) {
    // No earlier tile reaches past the key, so the maximum within this one decides.
    const i64 tile = first_true(0, p.tiles, [&](u32 i) { return max_up_to_tile[i] > key; });
    const u32 end = lesser<i64>(sequence.query_end, (tile + 1) * p.tile_size);
    const u32 start = lesser<i64>(greater<i64>(sequence.query_start, tile * p.tile_size), end);
    const u32 first = first_true(start, end, [&](u32 query) { return p.running_max[query] > key; });
    p.mask.write(key, first, sequence.query_end, queries);
  }
}
