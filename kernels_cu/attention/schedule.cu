// Writes the work lists of a call from its real lengths, one list to a block. scheduler.cuh explains the terms.
//
// Sequences with the longest splits come first, so that the workers finish together. A sequence's entries stay close
// together, so that workers read its keys at the same time and they come from memory only once. It is a counting sort:
//
//   1. Add up all steps. The total decides how long a KV split may be.
//   2. Count the entries in each bucket of lengths.
//   3. Give each sequence its place in its bucket, and write its entries there.
//
// A sequence with one work tile, such as a decode, is bound by memory, and one with many by the tensor cores. In a list
// that may have cuts, these two *kinds* are sorted separately and their entries alternate, which keeps both units busy.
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
  int least_split;  // the lowest limit on the steps of a KV split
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

static_assert(THREADS == 1024);

// Each lane has its own counter in each bucket, so that a warp's atomics have no bank conflicts.
constexpr int WARPS = THREADS / 32, BUCKETS = WARPS, KINDS = 2;
struct Shared {
  u32 counters[KINDS][BUCKETS][32], bucket_sizes[KINDS][BUCKETS], cuts;
  u64 warp_tiles[WARPS], warp_steps[WARPS];
};

struct Work {
  Sequence sequence;
  u32 tiles, steps;  // the sequence's work tiles, and the steps of each
};

// The sequences that one thread handles. A small batch is spread over only half of the warps, since with all of them,
// the warps would wait for each other to issue instructions.
struct OwnWork {
  const Params& p;
  const Tiling& tiling;
  const u32 count = p.batch.count, lanes = lesser<u32>(ceil_div<u32>(count, WARPS / 2), 32);
  const u32 start = uniform_warp() * lanes;
  const Work first = exists() ? read(start) : Work{};  // kept in registers, since it is usually the only one

  __device__ bool exists() const { return start < count; }

  __device__ Work read(u32 of_warp) const {
    const u32 lane = threadIdx.x % 32;
    const Sequence sequence = p.batch[lesser(of_warp + lane, count - 1)];
    const bool is_own = lane < lanes && of_warp + lane < count && p.thin.takes(sequence) == (blockIdx.x == 0);
    return {sequence, is_own ? tiling.tiles_of(sequence) : 0, tiling.steps_of(p.mask, sequence)};
  }

  // Calls visit(work) equally often in all lanes.
  template <class Visit> __device__ void for_each(Visit visit) const {
#pragma unroll 1
    for (u32 i = start; i < count; i += THREADS) visit(i == start ? first : read(i));
  }
};

// A work tile is cut into equal splits of at most `limit` steps.
struct Splits {
  u32 steps, count;

  __device__ Splits(u32 all, u32 limit) : steps(all), count(1) {
    if (all > limit) steps = ceil_div(all, ceil_div(all, limit)), count = ceil_div(all, steps);
  }

  // There are two buckets per power of two, found from a float's exponent and first mantissa bit. The bucket of the
  // longest splits comes first.
  __device__ u32 bucket() const {
    return BUCKETS - 1 - lesser<u32>((bit_cast<u32>(float(steps)) >> 22) - 254, BUCKETS - 1);
  }
};

// Where a sequence's entries go.
struct Places {
  u32 first, kind, others;  // its first place among the entries of its kind; and the entries of the other kind

  __device__ u32 operator[](u32 number) const { return first + number + lesser(first + number + kind, others); }
};

// The lanes divide the entries of their 32 sequences evenly, since one sequence may have thousands.
__device__ inline void write_entries(const WorkList& list, const Entry& own, u32 splits, u32 count, Places places) {
  const u32 end = warp_running_sum(count), total = __shfl_sync(FULL_WARP, end, 31);
  for (u32 first = 0; first < total; first += 32) {
    const u32 i = first + threadIdx.x % 32;
    u32 owner = 0;
#pragma unroll
    for (u32 step = 16; step > 0; step /= 2) owner += __shfl_sync(FULL_WARP, end, owner + step - 1) <= i ? step : 0;
    Entry entry = shuffle(own, owner);
    const Places its_places = shuffle(places, owner);
    const u32 its_first = shuffle(end - count, owner), its_splits = shuffle(splits, owner);
    if (i >= total) continue;
    entry.number = i - its_first;
    list.entry(its_places[entry.number]) = entry;
    if (its_splits > 1 && entry.number % its_splits > 0)
      list.entry_after(entry.first_cut + entry.number - entry.number / its_splits - 1) = entry;
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) schedule(const __grid_constant__ Params p) {
  __shared__ Shared shared;
  const ListPlan& plan = blockIdx.x == 0 ? p.first : p.second;
  const WorkList& list = plan.list;
  const u32 warp = uniform_warp(), lane = threadIdx.x % 32;
  const auto sum = [](u64 part) { return reduce_lanes<32>(part, [](u64 a, u64 b) { return a + b; }); };
  const auto kind_of = [&](const Work& work) -> u32 { return list.most_cuts && work.tiles > 1; };
  for (int kind = 0; kind < KINDS; ++kind) shared.counters[kind][warp][lane] = 0;
  if (threadIdx.x == 0) shared.cuts = 0;
  prefetch_parameters(p);
  begin_kernel(p.pdl);

  const OwnWork own{p, plan.tiling};
  u64 tiles = 0, steps = 0;
  own.for_each([&](const Work& work) { tiles += work.tiles, steps += u64(work.tiles) * work.steps; });
  if (own.exists()) tiles = sum(tiles), steps = sum(steps);
  if (lane == 0) shared.warp_tiles[warp] = tiles, shared.warp_steps[warp] = steps;
  __syncthreads();

  // It stays 0 if the list cannot hold the work tiles. Only bad offsets cause that, and the main loop reports them.
  u32 limit = 0;
  if (own.exists()) {
    tiles = sum(shared.warp_tiles[lane]), steps = sum(shared.warp_steps[lane]);
    // A work tile has fewer than steps / limit cuts, so with this limit all cuts fit in the list.
    const u64 even = list.most_cuts ? ceil_div<u64>(steps, list.most_cuts) : steps;
    if (tiles <= list.most_entries - list.most_cuts) limit = greater<u32>(lesser<u64>(even, 1 << 30), plan.least_split);
  }
  if (limit)
    own.for_each([&](const Work& work) {
      const Splits splits(work.steps, limit);
      if (work.tiles) atomicAdd(&shared.counters[kind_of(work)][splits.bucket()][lane], work.tiles * splits.count);
    });
  __syncthreads();

  for (int kind = 0; kind < KINDS; ++kind) {
    const u32 count = shared.counters[kind][warp][lane], up_to_own = warp_running_sum(count);
    shared.counters[kind][warp][lane] = up_to_own - count;
    if (lane == 31) shared.bucket_sizes[kind][warp] = up_to_own;
  }
  __syncthreads();
  if (!limit) {
    if (threadIdx.x == 0) list.header() = {};
    return;
  }

  Vec<u32, KINDS> starts, totals;  // lane i has the starts of bucket i
  for (int kind = 0; kind < KINDS; ++kind) {
    const u32 size = shared.bucket_sizes[kind][lane], end = warp_running_sum(size);
    starts[kind] = end - size, totals[kind] = shuffle(end, 31);
  }
  if (threadIdx.x == 0) list.header() = {totals[0] + totals[1], u32(totals[0] + totals[1] - tiles), 0};
  own.for_each([&](const Work& work) {
    const Splits splits(work.steps, limit);
    const u32 entries = work.tiles * splits.count, cuts = entries - work.tiles, kind = kind_of(work);
    const Entry entry{work.sequence, 0, splits.steps, cuts ? atomicAdd(&shared.cuts, cuts) : 0};
    const Vec<u32, KINDS> start = shuffle(starts, splits.bucket());
    const u32 within = entries ? atomicAdd(&shared.counters[kind][splits.bucket()][lane], entries) : 0;
    const Places places = kind ? Places{start[1] + within, 1, totals[0]} : Places{start[0] + within, 0, totals[1]};
    write_entries(list, entry, splits.count, entries, places);
  });
}
