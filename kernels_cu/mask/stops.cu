// AttnMaskQ with a stop for each query: a key's `first` is the first query whose stop lies past the key.
//
// Counted from the start of the batch, the stops' running maximum is sorted across all sequences, so `first` is found
// by a search. mask_scan_stops writes the running maximum within each of at most THREADS tiles of queries, and
// mask_from_stops searches the tiles, then one tile. Outside of images and the like, stops follow the causal rule, so
// it first tries what that rule gives, which takes one trip to memory.
//
// Compiled in, beside the constants of batch.cuh:
//   KEYS       the keys per thread
//   WINDOWED   whether there is a window
#include "mask/batch.cuh"

struct Params {
  Batch batch;
  Mask mask;
  Indices<1> stops;
  int* running_max;  // [stop_count]
  int* tile_max;     // [tiles]
  i64 stop_count, tiles, tile_shift, window;  // a tile has 2^tile_shift queries
  Pdl pdl;
};

extern "C" __global__ void __launch_bounds__(THREADS, ONE_BLOCK_ON_BLACKWELL)
    mask_scan_stops(const __grid_constant__ Params p) {
  i64 query = (i64(blockIdx.x) << p.tile_shift) + threadIdx.x;
  prefetch_parameters(p);
  if (query < p.stop_count) prefetch(p.stops.bytes.row(query));
  p.pdl.wait_and_release();  // only now, so that it can read the offsets before its own wait
  const Batch& batch = p.batch;
  const auto stop_of = [&](i64 query) { return query < p.stop_count ? p.stops(query) : 0; };
  i64 next_stop = stop_of(query);
  int carried = 0;
  for (const i64 end = query + (1 << p.tile_shift); query < end; query += THREADS) {
    const i64 stop = next_stop;
    if (query + THREADS < end) next_stop = stop_of(query + THREADS);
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

extern "C" __global__ void __launch_bounds__(THREADS, ONE_BLOCK_ON_BLACKWELL)
    mask_from_stops(const __grid_constant__ Params p) {
  __shared__ int max_up_to_tile[THREADS];
  p.pdl.release_before_wait();
  const Batch& batch = p.batch;
  const i64 first_key = thread_index() / 32 * 32 * KEYS + threadIdx.x % 32;
  const int queries = batch.query_offsets[batch.sequences];
  Sequence sequences[KEYS];
  for_each_key<KEYS>(batch, first_key, [&](int i, const Sequence& sequence) { sequences[i] = sequence; });
  p.pdl.wait_and_release();
  if (batch.check_offsets_if_spare(p.mask.key_blocks)) return;

  const int own_tile_max = threadIdx.x < p.tiles ? p.tile_max[threadIdx.x] : 0;
  int guesses[KEYS], at_guess[KEYS], before_guess[KEYS];
#pragma unroll
  for (int i = 0; i < KEYS; ++i) {
    const Sequence& sequence = sequences[i];
    const int guess = guesses[i] = lesser<i64>(sequence.causal_first(first_key + 32 * i), sequence.query_end);
    at_guess[i] = guess < sequence.query_end ? p.running_max[guess] : MAX_OFFSET;
    before_guess[i] = guess > sequence.query_start ? p.running_max[guess - 1] : 0;
  }
  max_up_to_tile[threadIdx.x] = block_running_max<THREADS>(own_tile_max).own;
  __syncthreads();
  const auto is_reached_before_tile_of = [&](int query, i64 key) {
    return query >> p.tile_shift > 0 && max_up_to_tile[(query >> p.tile_shift) - 1] > key;
  };

#pragma unroll
  for (int i = 0; i < KEYS; ++i) {
    const Sequence& sequence = sequences[i];
    const i64 key = first_key + 32 * i;
    if (key >= p.mask.keys) break;
    u32 first = guesses[i];
    if (at_guess[i] <= key || before_guess[i] > key || is_reached_before_tile_of(first, key)) {
      // No earlier tile reaches past the key, so the maximum within this one decides.
      const i64 tile = first_true(0, p.tiles, [&](u32 n) { return max_up_to_tile[n] > key; });
      const u32 end = lesser<i64>(sequence.query_end, (tile + 1) << p.tile_shift);
      const u32 start = lesser<i64>(greater<i64>(sequence.query_start, tile << p.tile_shift), end);
      first = first_true(start, end, [&](u32 query) { return p.running_max[query] > key; });
    }
    p.mask.write(key, first, WINDOWED ? sequence.window_end(key, first, p.window) : sequence.query_end, queries);
  }
}
