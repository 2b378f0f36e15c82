// Writes the work lists of a call from its real lengths, one list to a block. scheduler.cuh explains the terms.
//
// Sequences with the longest splits come first, so that the workers finish together. A sequence's entries stay
// together, so that workers read its keys at the same time, and memory gives them once. That is a counting sort:
//
//   1. Add up all steps, from which follows how long a KV split may be.
//   2. Count the entries in each bucket of lengths.
//   3. Give each sequence its place in its bucket, and write its entries there.
//
// The order within a bucket differs from run to run. No result depends on it.
//
// Compiled in, beside the constants of mask.cuh:
//   THREADS
#include "attention/work.cuh"
#include "include/search.cuh"

struct ListPlan {
  WorkList list;
  Tiling tiling;
  int least_split;  // steps
};

// With two lists, the first is for thin work tiles. It takes the sequences with few queries.
struct Thin {
  int most_queries, short_keys, most_short_queries;

  __device__ bool takes(const Sequence& sequence) const {
    return sequence.queries <= (sequence.keys <= short_keys ? most_short_queries : most_queries);
  }
};

struct Params {
  Batch<> batch;
  Mask mask;
  Thin thin;
  ListPlan first, second;
  Pdl pdl;
};

// Each lane has a counter of its own in each bucket, so that a warp's atomics never meet in a bank.
constexpr int WARPS = THREADS / 32, BUCKETS = WARPS;
struct Shared {
  u32 counters[BUCKETS][32], bucket_sizes[BUCKETS], cuts;
  u64 warp_tiles[WARPS], warp_steps[WARPS];
};

struct Work {
  Sequence sequence;
  u32 tiles, steps;  // and those of each tile
};

// Calls visit(work) for this thread's sequences, as often in all of a warp. Few sequences are spread over all warps.
template <class Visit> __device__ void for_each_sequence(const Params& p, const Tiling& tiling, Visit visit) {
  const u32 count = p.batch.count, lanes = lesser<u32>(ceil_div<u32>(count, WARPS), 32), lane = threadIdx.x % 32;
  for (u32 first = threadIdx.x / 32 * lanes; first < count; first += THREADS) {
    const Sequence sequence = p.batch[lesser(first + lane, count - 1)];
    const bool is_own = lane < lanes && first + lane < count && p.thin.takes(sequence) == (blockIdx.x == 0);
    visit(Work{sequence, is_own ? tiling.tiles_of(sequence) : 0, tiling.steps_of(p.mask, sequence)});
  }
}

// A work tile is cut into equal splits of at most `limit` steps.
struct Splits {
  u32 steps, count;

  __device__ Splits(u32 all, u32 limit) : steps(all), count(1) {
    if (all > limit) steps = ceil_div(all, ceil_div(all, limit)), count = ceil_div(all, steps);
  }

  // Two to an octave, from a float's exponent and first bit. The longest come first.
  __device__ u32 bucket() const {
    return BUCKETS - 1 - lesser<u32>((bit_cast<u32>(float(steps)) >> 22) - 254, BUCKETS - 1);
  }
};

// The lanes share out the entries of their 32 sequences, of which one may have thousands.
__device__ inline void write_entries(const WorkList& list, const Entry& own, u32 splits, u32 count, u32 place) {
  const u32 end = warp_running_sum(count), total = __shfl_sync(FULL_WARP, end, 31);
  for (u32 first = 0; first < total; first += 32) {
    const u32 i = first + threadIdx.x % 32;
    u32 owner = 0;
#pragma unroll
    for (u32 step = 16; step > 0; step /= 2) owner += __shfl_sync(FULL_WARP, end, owner + step - 1) <= i ? step : 0;
    Entry entry = shuffle(own, owner);
    const Vec<u32, 3> its = shuffle(Vec<u32, 3>{end - count, place, splits}, owner);
    if (i >= total) continue;
    entry.number = i - its[0];
    list.entry(its[1] + entry.number) = entry;
    if (const u32 splits = its[2]; splits > 1 && entry.number % splits > 0)
      list.entry_after(entry.first_cut + entry.number - entry.number / splits - 1) = entry;
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) schedule(const __grid_constant__ Params p) {
  __shared__ Shared shared;
  const ListPlan& plan = blockIdx.x == 0 ? p.first : p.second;
  const WorkList& list = plan.list;
  const u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const auto sum = [](auto own) { return reduce_lanes<32>(own, [](auto a, auto b) { return a + b; }); };
  shared.counters[warp][lane] = 0;
  if (threadIdx.x == 0) shared.cuts = 0;
  prefetch_parameters(p);
  begin_kernel(p.pdl);

  u64 tiles = 0, steps = 0;
  for_each_sequence(p, plan.tiling,
                    [&](const Work& work) { tiles += work.tiles, steps += u64(work.tiles) * work.steps; });
  tiles = sum(tiles), steps = sum(steps);
  if (lane == 0) shared.warp_tiles[warp] = tiles, shared.warp_steps[warp] = steps;
  __syncthreads();
  tiles = sum(lane < WARPS ? shared.warp_tiles[lane] : 0), steps = sum(lane < WARPS ? shared.warp_steps[lane] : 0);
  if (tiles == 0 || tiles > list.most_entries - list.most_cuts) {  // too many only with bad offsets, which get reported
    if (threadIdx.x == 0) list.header() = {};
    return;
  }
  // A work tile has fewer than its steps / limit cuts, so all together have no more than the list holds.
  const u64 even = list.most_cuts ? ceil_div<u64>(steps, list.most_cuts) : steps;
  const u32 limit = greater<u32>(lesser<u64>(even, 1 << 30), plan.least_split);

  for_each_sequence(p, plan.tiling, [&](const Work& work) {
    const Splits splits(work.steps, limit);
    if (work.tiles) atomicAdd(&shared.counters[splits.bucket()][lane], work.tiles * splits.count);
  });
  __syncthreads();
  const u32 count = shared.counters[warp][lane], up_to_own = warp_running_sum(count);
  if (lane == 31) shared.bucket_sizes[warp] = up_to_own;
  __syncthreads();
  const u32 place = sum(lane < warp ? shared.bucket_sizes[lane] : 0) + up_to_own - count;
  shared.counters[warp][lane] = place;
  if (threadIdx.x == THREADS - 1) list.header() = {place + count, u32(place + count - tiles), 0};
  __syncthreads();

  for_each_sequence(p, plan.tiling, [&](const Work& work) {
    const Splits splits(work.steps, limit);
    const u32 entries = work.tiles * splits.count, cuts = entries - work.tiles;
    const Entry entry{work.sequence, 0, splits.steps, cuts ? atomicAdd(&shared.cuts, cuts) : 0};
    const u32 place = entries ? atomicAdd(&shared.counters[splits.bucket()][lane], entries) : 0;
    write_entries(list, entry, splits.count, entries, place);
  });
}
