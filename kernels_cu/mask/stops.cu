// AttnMaskQ with a stop for each query: a key's `first` is the first query whose stop lies past the key.
//
// Counted from the start of the batch, the running maximum of the stops is sorted across all sequences, so a search
// finds `first`. There are two ways to get that maximum:
//
//   Few queries    One launch of mask_from_few_stops. Each block scans the stops of its own sequences in one step.
//   Many queries   That would repeat too much work. mask_scan_stops writes the running maximum within each of at most
//                  THREADS tiles of queries, and each block of mask_from_scan then scans only the maxima of the tiles.
//
// Compiled in, beside the constants of batch.cuh:
//   KEYS, STOPS   the keys of a thread, and its stops in each step of a scan
//   Stop          the type of the stops
//   WINDOWED      whether there is a window
#include "mask/batch.cuh"

constexpr int STEP = THREADS * STOPS;

struct Params {
  Batch batch;
  Mask mask;
  TypedIndices<Stop, 1> stops;
  int* running_max;  // [stop_count]
  int* tile_max;     // [tiles]
  int stop_count, tiles, tile_shift;  // a tile has 2^tile_shift queries
  i64 window;
  Pdl pdl;
};

// The whole block writes the running maximum of the stops of the first STEP queries of [begin, end). That maximum
// starts at `carried`, and its last value is returned.
__device__ inline int scan_step(const Params& p, u32 begin, u32 end, int carried, int* running_max) {
  const Batch& batch = p.batch;
  const u32 first = begin + threadIdx.x * STOPS;
  int maxima[STOPS] = {};
  if (begin + uniform_warp() * 32 * STOPS < end) {
    Stop stops[STOPS];
#pragma unroll
    for (int i = 0; i < STOPS; ++i) stops[i] = p.stops(lesser(first + i, end - 1));
    int key_start = 0, key_count = 0;
    const auto enter = [&](u32 sequence) {
      key_start = batch.key_offsets[sequence];
      key_count = batch.key_offsets[lesser<u32>(sequence + 1, batch.sequences)] - key_start;
    };
    batch.query_offsets.for_each_token<STOPS, 1>(first, batch.sequences, enter, [&](int i) {
      const int stop = key_start + lesser<Stop>(greater<Stop>(stops[i], 0), key_count);
      maxima[i] = greater(stop, i > 0 ? maxima[i - 1] : carried);
    });
  }
  const RunningMax scan = block_running_max<THREADS>(maxima[STOPS - 1]);
#pragma unroll
  for (int i = 0; i < STOPS; ++i)
    if (first + i < end) running_max[first + i] = greater(maxima[i], scan.before);
  return scan.total;
}

// A thread's keys, which are 32 apart, and their sequences.
struct Keys {
  u32 first = thread_index() / 32 * 32 * KEYS + threadIdx.x % 32;
  Sequence sequences[KEYS];
  int queries;

  __device__ Keys(const Batch& batch) : queries(batch.query_offsets[batch.sequences]) {
    for_each_key<KEYS>(batch, first, [&](int i, const Sequence& sequence) { sequences[i] = sequence; });
  }

  __device__ u32 operator[](int i) const { return first + 32 * i; }

  // Outside of images and the like, stops follow the causal rule.
  __device__ int guess(int i) const { return lesser(sequences[i].causal_first((*this)[i]), sequences[i].query_end); }
};

// sees(query, key) says whether the running maximum at that query lies past the key.
template <class Sees> __device__ void write_rows(const Params& p, const Keys& keys, Sees sees) {
  int firsts[KEYS];
  bool wrong = false;
#pragma unroll
  for (int i = 0; i < KEYS; ++i) {
    const int guess = firsts[i] = keys.guess(i);
    wrong |= guess < keys.sequences[i].query_end && !sees(guess, keys[i]);
    wrong |= guess > keys.sequences[i].query_start && sees(guess - 1, keys[i]);
  }
  if (__ballot_sync(FULL_WARP, wrong)) {
    // The warp searches for its first key together. Within an image, the answer holds for its other keys too.
    const Sequence leading = shuffle(keys.sequences[0], 0);
    const u32 leading_key = keys[0] - threadIdx.x % 32;
    int low = warp_first_true(leading.query_start, leading.query_end, [&](u32 n) { return sees(n, leading_key); });
#pragma unroll
    for (int i = 0; i < KEYS; ++i) {
      const Sequence& sequence = keys.sequences[i];
      low = lesser(greater(low, sequence.query_start), sequence.query_end);
      low = firsts[i] = first_true_from(low, sequence.query_end, [&](u32 n) { return sees(n, keys[i]); });
    }
  }
#pragma unroll
  for (int i = 0; i < KEYS; ++i) {
    const Sequence& sequence = keys.sequences[i];
    const int end = WINDOWED ? sequence.window_end(keys[i], firsts[i], p.window) : sequence.query_end;
    if (keys[i] < p.mask.keys) p.mask.write(keys[i], firsts[i], end, keys.queries);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, ONE_BLOCK_ON_BLACKWELL)
    mask_from_few_stops(const __grid_constant__ Params p) {
  __shared__ int running_max[STEP];
  __shared__ int range[2];  // of the queries of this block's sequences
  prefetch_parameters(p);
  if (const u32 query = 16 * threadIdx.x; query < p.stop_count) prefetch(p.stops.row(query));
  begin_kernel(p.pdl);
  if (p.batch.check_offsets_if_spare(p.mask.key_blocks)) return;
  const Keys keys(p.batch);
  if (threadIdx.x == 0) range[0] = keys.sequences[0].query_start;
  // If the last key is padding, the block may have keys of all later sequences.
  if (const Sequence& last = keys.sequences[KEYS - 1]; threadIdx.x == THREADS - 1)
    range[1] = last.key_end == MAX_OFFSET ? keys.queries : last.query_end;
  __syncthreads();
  scan_step(p, range[0], range[1], 0, running_max);
  __syncthreads();
  write_rows(p, keys, [&](u32 query, u32 key) { return running_max[query] > key; });
}

extern "C" __global__ void __launch_bounds__(THREADS, ONE_BLOCK_ON_BLACKWELL)
    mask_scan_stops(const __grid_constant__ Params p) {
  const u32 begin = blockIdx.x << p.tile_shift, end = lesser<u32>(begin + (1 << p.tile_shift), p.stop_count);
  prefetch_parameters(p);
  if (const u32 query = begin + threadIdx.x * STOPS; query < end) prefetch(p.stops.row(query));
  p.pdl.wait_and_release();  // only now, so that the next kernel can read the offsets before its own wait
  int most = 0;
  for (u32 step = begin; step < end; step += STEP) most = scan_step(p, step, end, most, p.running_max);
  if (threadIdx.x == 0) p.tile_max[blockIdx.x] = most;
}

extern "C" __global__ void __launch_bounds__(THREADS, ONE_BLOCK_ON_BLACKWELL)
    mask_from_scan(const __grid_constant__ Params p) {
  __shared__ int max_before_tile[THREADS];
  p.pdl.release_before_wait();
  const Keys keys(p.batch);
  p.pdl.wait_and_release();
  if (p.batch.check_offsets_if_spare(p.mask.key_blocks)) return;

  const int tile_max = threadIdx.x < p.tiles ? p.tile_max[threadIdx.x] : 0;
  // What the guesses need comes into the L1 cache in the same trip to memory.
  u32 touched = 0;
#pragma unroll
  for (int i = 0; i < 2 * KEYS; ++i)
    if (const int query = keys.guess(i / 2) - i % 2; in_range(query, p.stop_count)) touched ^= p.running_max[query];
  max_before_tile[threadIdx.x] = block_running_max<THREADS>(tile_max).before;
  keep_alive(touched);
  __syncthreads();
  write_rows(p, keys, [&](u32 query, u32 key) {
    return max_before_tile[query >> p.tile_shift] > key || p.running_max[query] > key;
  });
}
