// The index scores on Hopper's FP8 tensor cores (wgmma).
//
// Warps of the last warpgroup go through the block's tasks (see shares.cuh), and have the TMA fill two rings in shared
// memory: one with each task's queries, and one with each step's 64 keys. The other warpgroups are *consumers*. One
// multiplies a step's keys with the heads of a *group* of rows, whose weights it keeps in registers, and then sums over
// the heads. Meanwhile the tensor cores work for the others.
//
// In a full tile each consumer has a group of its own, so keys that are loaded once serve them all. With a single group
// per load, the kernel would need all the bandwidth of the L2 cache. In a decode, consumers take turns at the steps.
//
// Compiled in, beside the constants of problem.cuh:
//   PADDED_HEADS                32, 64 or 128. The TMA pads with zeros, as it does short heads
//   BOX_KEYS                    the keys of one TMA copy, which have to lie in one page
//   QUERY_STAGES, KEY_STAGES    the sizes of the rings
//   EARLY_STEPS                 the steps that a block prefetches
#include "include/mma/warpgroup.cuh"
#include "include/ring.cuh"
#include "include/sm90/tma.cuh"
#include "indexer/scores/problem.cuh"

constexpr int CONSUMERS = THREADS / 128 - 1, GROUP_HEADS = GROUP_ROWS * PADDED_HEADS;
constexpr int TILE_HEADS = TILE_ROWS * PADDED_HEADS, KEY_LOADERS = 2;
static_assert(STEP_KEYS == 64 && TILE_ROWS % GROUP_ROWS == 0 && TILE_ROWS <= CONSUMERS * GROUP_ROWS);

struct Params : Problem {
  TensorMap<3> query_map, key_map;
  Pdl pdl;
};

struct Shared {
  alignas(1024) u8 queries[QUERY_STAGES][TILE_HEADS][128];
  alignas(1024) u8 keys[KEY_STAGES][STEP_KEYS][128];
  float weights[QUERY_STAGES][TILE_HEADS], scales[KEY_STAGES][STEP_KEYS];
  Task tasks[QUERY_STAGES];
  Ring<QUERY_STAGES> query_ring;
  Ring<KEY_STAGES> key_ring;
  Shares shares;
};

// A buffer is announced by one arrival for the TMA, and by one of each lane for the floats that it copies.
constexpr int LOADER_ARRIVALS = 1 + 32;

__device__ inline void load_queries(const Params& p, Shared& shared) {
  const int lane = threadIdx.x % 32;
  u32 n = 0;
  const auto load = [&](const Task& task) {
    const Tile& tile = task.tile;
    const u32 stage = n % QUERY_STAGES;
    Barrier& filled = shared.query_ring.wait_until_empty(n++);
    if (lane == 0) shared.tasks[stage] = task, filled.arrive_and_expect(tile.rows * PADDED_HEADS * 128);
    if (lane < tile.rows)
      p.query_map.copy(shared.queries[stage][lane * PADDED_HEADS], filled, {0, 0, tile.first_row + lane});
#pragma unroll 1
    for (int row = 0; row < tile.rows; ++row)
#pragma unroll
      for (int first = 0; first < PADDED_HEADS; first += 32)
        copy_async(&shared.weights[stage][row * PADDED_HEADS + first + lane],
                   p.weights.row(tile.first_row + row) + lesser(first + lane, HEADS - 1), first + lane < HEADS);
    filled.arrive_after_copies();
  };
  shared.shares.for_each_task(p.rows, load);
  load({});  // which ends the consumers
}

// A step takes a warp about as long to start as memory takes to deliver it, so two take turns.
struct KeyLoader {
  static constexpr int BOXES = STEP_KEYS / BOX_KEYS;
  static_assert(KEY_STAGES % KEY_LOADERS == 0);
  const Params& p;
  Shared& shared;
  u32 next;        // of the block's steps, the one that this warp loads next
  u32 passed = 0;  // the steps of earlier tasks
  const int lane = threadIdx.x % 32;

  // The lanes from `box` on have the pages of this step's boxes.
  __device__ void load_step(int step, int box, int page, Range wanted, bool read_once) const {
    const u32 stage = next % KEY_STAGES;
    const int first = step * STEP_KEYS, top = (lane - box) * BOX_KEYS;
    Barrier& filled = shared.key_ring.wait_until_empty(next);
    if (lane == 0) filled.arrive_and_expect(STEP_KEYS * 128);
    if (in_range(top, STEP_KEYS))
      p.key_map.copy(shared.keys[stage][top], filled, {0, int(p.table.slot_of(0, first + top)), page}, read_once);
    const float* scales = p.scales.row(__shfl_sync(FULL_WARP, page, box + 2 * lane / BOX_KEYS));
    const u32 slot = p.table.slot_of(0, first + 2 * lane);
#pragma unroll
    for (int i = 0; i < 2; ++i)
      copy_async(&shared.scales[stage][2 * lane + i], scales + slot + i, wanted.holds(first + 2 * lane + i));
    filled.arrive_after_copies();
  }

  // The lanes look up 32 boxes at a time, one round ahead. Page 0 stands in for those that are bad or not needed.
  __device__ void load(const Task& task) {
    const Range wanted = task.keys();
    const int sequence = task.tile.sequence;
    const bool read_once = ONE_QUERY || task.tile.rows < TILE_ROWS;  // or else more tiles may have these keys
    int step = task.steps.first + (next - passed);
    int key = (step + lane / BOXES * KEY_LOADERS) * STEP_KEYS + lane % BOXES * BOX_KEYS;
    Page entry = p.table.entry_of(sequence, key, key < wanted.end);
    while (step < task.steps.end) {
      const int page = greater(p.table.checked(entry, sequence, key, key < wanted.end), 0);
      key += 32 * BOX_KEYS * KEY_LOADERS;
      entry = p.table.entry_of(sequence, key, key < wanted.end);
#pragma unroll 1
      for (int box = 0; box < 32 && step < task.steps.end; box += BOXES, step += KEY_LOADERS, next += KEY_LOADERS)
        load_step(step, box, page, wanted, read_once);
    }
    passed += task.steps.end - task.steps.first;
  }

  __device__ void run() {
    shared.shares.for_each_task(p.rows, [&](const Task& task) { load(task); });
  }
};

// Memory would idle while the blocks find their shares. So one warp of each block prefetches some of the sequences'
// first keys, whichever block will use them. This comes before the PDL wait, so the indices that it reads may be stale.
__device__ inline void prefetch_keys(const Params& p) {
  constexpr u32 BOXES = lesser(32, EARLY_STEPS * STEP_KEYS / BOX_KEYS);
  const Batch<>& batch = p.rows.batch;
  if (!LENGTHS || threadIdx.x % 32 >= BOXES || batch.sequences == 0) return;
  const u32 box = threadIdx.x % 32 * gridDim.x + blockIdx.x, sequence = box % batch.sequences;
  const int key = box / batch.sequences * BOX_KEYS, slot = p.table.slot_of(0, key);
  if (key / PAGE >= p.table.width) return;
  const Length length = peek(batch.lengths.row(sequence));
  const Page page = peek(p.table.entries.row(sequence, key / PAGE));
  if ((key < length / RATIO) & in_range(page, p.table.pages)) p.key_map.prefetch({0, slot, int(page)});
}

// Every instruction of a step shows in its time. This keeps the compiler from working a value out again in each.
template <class T> __device__ T computed_once(const T& value) {
  auto words = bit_cast<Vec<u32, sizeof(T) / 4>>(value);
#pragma unroll
  for (int i = 0; i < int(sizeof(T) / 4); ++i) words[i] = opaque(words[i]);
  return bit_cast<T>(words);
}

struct Consumer {
  // In the end a lane has one key's scores for every other row of the group.
  static constexpr int OWN_ROWS = ceil_div(GROUP_ROWS, 2), OWN_HEADS = PADDED_HEADS / 4;
  using Products = Accumulators<16, GROUP_HEADS>;
  const Params& p;
  Shared& shared;
  const u32 index;
  u32 steps = 0;  // so far
  Products products;
  float weights[Products::LANE_COLUMNS];
  RowWriter writers[OWN_ROWS];

  __device__ void start_products(u64 keys, u64 heads) {
    auto& sums = registers_of<GROUP_HEADS>(products);
    wgmma_fence();
    wgmma<Fp8, false>(sums, keys, heads);
#pragma unroll
    for (int piece = 2; piece < 8; piece += 2) wgmma<Fp8, true>(sums, keys + piece, heads + piece);
    wgmma_commit();
  }

  __device__ void write_scores(int key, float scale) {
    PerRow<16> sums[GROUP_ROWS] = {};
    products.for_each([&](float product, int r, int i) {
      sums[i / OWN_HEADS][r] = fmaf(twice_relu(product), weights[i], sums[i / OWN_HEADS][r]);
    });
    float halves[GROUP_ROWS];
#pragma unroll
    for (int row = 0; row < GROUP_ROWS; ++row) halves[row] = add_across(sums[row][0], sums[row][1], 1);
#pragma unroll
    for (int i = 0; i < OWN_ROWS; ++i)
      writers[i].write(key, add_across(halves[2 * i], halves[(2 * i + 1) % GROUP_ROWS], 2) * scale);
  }

  __device__ void compute(const Task& task, u32 stage) {
    const u32 groups = ONE_QUERY ? 1 : ceil_div(task.tile.rows, GROUP_ROWS), group = index % groups;
    const int sharers = CONSUMERS / groups;
    // Every consumer passes every step, or it could not tell the phases of the ring's barriers apart.
    int own_step = index / groups < sharers ? task.steps.first + int(index / groups) : -1;
#pragma unroll
    for (int i = 0; i < Products::LANE_COLUMNS; ++i)
      weights[i] = 0.5f * shared.weights[stage][group * GROUP_HEADS + Products::column(i)];
#pragma unroll
    for (int i = 0; i < OWN_ROWS; ++i) {
      const int row = 2 * i + threadIdx.x / 2 % 2;
      writers[i] = computed_once(p.writer(task.tile, row < GROUP_ROWS ? group * GROUP_ROWS + row : TILE_ROWS));
    }
    const u64 heads = describe_rows(shared.queries[stage][group * GROUP_HEADS]);
    const int own_key = opaque(threadIdx.x % 128 / 32 * 16 + row_of_lane(threadIdx.x % 2));
#pragma unroll 1
    for (int step = task.steps.first; step < task.steps.end; ++step, ++steps) {
      shared.key_ring.wait_until_filled(steps);
      if (step != own_step) {
        shared.key_ring.release(steps);
        continue;
      }
      start_products(describe_rows(shared.keys[steps % KEY_STAGES]), heads);
      const float scale = shared.scales[steps % KEY_STAGES][own_key];
      wait_for<0>(products);
      shared.key_ring.release(steps);
      write_scores(step * STEP_KEYS + own_key, scale);
      own_step += sharers;
    }
  }

  __device__ void run() {
    for (u32 n = 0;; ++n) {
      shared.query_ring.wait_until_filled(n);
      const Task task = shuffle(shared.tasks[n % QUERY_STAGES], 0);  // which the compiler then knows to be uniform
      if (task.steps.is_empty()) return;
      compute(task, n % QUERY_STAGES);
      shared.query_ring.release(n);
    }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1) index_scores(const __grid_constant__ Params p) {
  Shared& shared = dynamic_shared<Shared>();
  const u32 warp = uniform_warp();
  if (threadIdx.x == THREADS - 1) {
    shared.query_ring.initialize(LOADER_ARRIVALS, 128 * CONSUMERS);
    shared.key_ring.initialize(LOADER_ARRIVALS, 128 * CONSUMERS);
    publish_barriers();
  }
  // The first warps have tiles to add up, and the last ones have time.
  if (warp == 4 * CONSUMERS) p.key_map.prefetch_map(), p.query_map.prefetch_map(), p.prefetch_table();
  if (warp == 4 * CONSUMERS + 1) prefetch_keys(p);
  if (warp == 4 * CONSUMERS + 2) prefetch_parameters(static_cast<const Problem&>(p));
  p.pdl.wait_and_release();
  shared.shares.add_up(p.rows);
  __syncthreads();

  if (warp < 4 * CONSUMERS) {
    p.rows.batch.check();
    Consumer{p, shared, warp / 4}.run();
  } else {
    if (warp % 4 < KEY_LOADERS) KeyLoader{p, shared, warp % 4}.run();
    else if (warp % 4 == KEY_LOADERS) load_queries(p, shared);
    else p.finish_rows(0, 1);
    p.rows.batch.check();
  }
}
