// Divides an attention call among the GPU's blocks and warps. The terms defined here are used in all attention code.
//
// The GROUP query heads of a key head read the same keys, so they are packed into the rows of one matrix: row r of a
// sequence is head r % GROUP of query r / GROUP. A *work tile* is TILE_ROWS such rows. A *worker*, which is a block or
// a single warp, takes a work tile through its keys in *steps* of TILE_KEYS keys. If that would take one worker too
// long, *cuts* divide the steps into *KV splits*. Each split gives a *partial* result, and the partials are then
// joined. A *head slice* is one key head and SLICE columns of its result. Only wide values have more than one per head.
//
// The grid is no larger than the GPU runs at once, and each worker does one *job* after another. There are three ways
// to find the jobs, and the host needs no sequence length for any of them:
//
//   A work list   schedule.cu has written an entry for each KV split, and workers draw them from a counter.
//   One pass      For a small call, launching schedule.cu costs too much, so each warp adds up the lengths itself. The
//                 steps of all work tiles, laid end to end, are cut into equal *shares*, and a job is one share. If all
//                 work tiles are short, a job is one whole work tile.
//   Teams         For a few work tiles, launching combine.cu to join the partials costs too much as well. So a *team*,
//                 which is the workers of a block or of a cluster, takes one work tile. Each *member* does one KV
//                 split, and team.cuh joins the partials within the same kernel.
//
// Compiled in:
//   KEY_HEADS, GROUP, TILE_ROWS, TILE_KEYS, VALUE_SIZE
//   SLICE           the columns of the result that one worker takes
//   START_STEPS     the cost of starting a work tile, in steps
//   PARTIAL_STEPS   the cost of writing and joining a partial, in steps, or 0 if partials are small
//   PARTIAL_RATE    the partials that the whole GPU writes and joins during one step, or 0 for no limit
//   CACHED_KEYS     the number of keys that stay in the L2 cache, summed over the heads
//   TEAM_BLOCKS     the most blocks of a team, or 0 if this loop has no teams
#pragma once
#include "attention/work.cuh"
#include "include/search.cuh"

constexpr u32 SLICES = ceil_div(VALUE_SIZE, SLICE), HEAD_SLICES = KEY_HEADS * SLICES;
__device__ constexpr Tiling tiling() { return {GROUP, TILE_ROWS, TILE_KEYS, START_STEPS}; }

// A work tile, or one KV split of it.
struct WorkTile {
  Sequence sequence;
  int first_row, rows;
  u32 head_slice;
  Range keys;   // the keys that any of its queries may see
  int partial;  // the index of a split's partial, which in a team is the member; or -1 for a whole work tile

  __device__ u32 head() const { return head_slice / SLICES; }
  __device__ u32 first_column() const { return head_slice % SLICES * SLICE; }

  // A row past the end of the work tile counts as its last row.
  __device__ int query_of(int row) const { return u32(first_row + lesser(row, rows - 1)) / GROUP; }
  __device__ int head_of(int row) const { return head() * GROUP + u32(first_row + row) % GROUP; }
  __device__ Range queries() const { return {query_of(0), query_of(TILE_ROWS) + 1}; }

  // A row of an array [sequence, token, head].
  template <class T> __device__ T* row_in(const View<T, 3>& array, int row) const {
    return array.row(u32(sequence.index), u32(sequence.first_query + query_of(row)), u32(head_of(row)));
  }

  __device__ Range unmasked_keys(const Mask& mask) const {
    return mask.keys_of_all(sequence, query_of(0), query_of(TILE_ROWS));
  }
};

// Each cut has room for two partials: one for the split after it, and one for the split before it. Only a work tile's
// first cut uses the second.
__device__ inline int partial_at(int cut, bool after, u32 head_slice) {
  return (2 * cut + after) * HEAD_SLICES + head_slice;
}

// A job is `steps` steps, starting at step `first` of a work tile. It may run on into later work tiles and sequences.
struct Job {
  Sequence sequence;
  u32 tile, first, steps;  // `steps` is 0 if this job does not exist, and then no later job does either
  u32 head_slice;
  u32 jobs;          // the most jobs that a head slice has
  int cut;           // the cut at its start, if any; the next cut is at its end. In a team, the member's number
  u32 between_cuts;  // the steps from one cut to the next
};

template <bool EARLY = false> struct Schedule {
  Batch<EARLY> batch;
  Mask mask;
  WorkList list;
  int workers;
  // For one pass:
  int shares, least_share;  // the shares per head slice, or 0 if nothing may be cut; and a share's fewest steps
  int short_steps;          // work tiles up to this length stay whole, unless shares are much shorter
  int members;              // the workers of a team, or 0 without teams

  __device__ bool has_teams() const { return TEAM_BLOCKS && members; }
  __device__ u32 steps_of(const Sequence& sequence) const { return tiling().steps_of(mask, sequence); }

  // The whole warp has to call it. Neighbouring jobs take the heads of the same keys, which lie together in memory.
  __device__ Job job(u32 number) const {
    if (!list.memory) return unlisted_job(number);
    const u32 index = number / HEAD_SLICES, head_slice = number % HEAD_SLICES;
    const u32 entries = list.header().entries;
    const Entry entry = list.entry(lesser<u32>(index, list.most_entries - 1));  // need not wait for the header
    return index < entries ? job_of<true>(entry, head_slice, entries) : Job{};
  }

  // Finds a job without a work list. In a team, each member gets an equal part of one work tile. A member for which no
  // keys are left still gets a step, so that it stores an empty partial.
  __device__ Job unlisted_job(u32 number) const {
    const u32 team = has_teams() ? number / members : number;
    Job job = find_job(team / HEAD_SLICES, team % HEAD_SLICES);
    if (!has_teams() || job.steps == 0) return job;
    job.cut = number - team * members, job.steps = ceil_div<u32>(job.steps - START_STEPS, members);
    job.first = job.cut * job.steps;
    return job;
  }

  // The job that starts at a cut, if the lengths have called for that cut.
  __device__ Job job_after(u32 cut) const {
    if (!list.memory) return find_job(cut + 1, 0);
    return cut < list.header().cuts ? job_of<false>(list.entry_after(cut), 0, 0) : Job{};
  }

  // With IN_SECTIONS, a long sequence's work comes a few heads at a time, so that their keys stay in the L2 cache.
  template <bool IN_SECTIONS> __device__ Job job_of(const Entry& entry, u32 head_slice, u32 jobs) const {
    const u32 tiles = tiling().tiles_of(entry.sequence), steps = steps_of(entry.sequence), size = entry.split_steps;
    const u32 splits = size < steps ? ceil_div(steps, size) : 1;
    u32 number = entry.number, heads = HEAD_SLICES;
    while (IN_SECTIONS && tiles > 1 && heads > 1 && u64(steps) * heads > CACHED_KEYS / TILE_KEYS)
      heads = heads % 2 ? 1 : heads / 2;
    if (heads < HEAD_SLICES) {
      const u32 place = number * HEAD_SLICES + head_slice, section = place / (tiles * splits * heads);
      number = place / heads - section * tiles * splits, head_slice = section * heads + place % heads;
    }
    const u32 from_end = splits > 1 ? number / splits : number, first = (number - from_end * splits) * size;
    const int cut = entry.first_cut + number - from_end - 1;
    return {entry.sequence, tiles - 1 - from_end, first, lesser(size, steps - first), head_slice, jobs, cut, size};
  }

  // Returns the steps of a share, given the total. Where partials are large, it pays to make fewer of them.
  __device__ u32 share_size(u32 total) const {
    u32 least = greater<u32>(ceil_div<u32>(total, shares), least_share);
    // The workers run side by side, but their partials go through one L2 cache, which takes a while.
    if (PARTIAL_RATE) least = greater<u32>(least, sqrtf(total * (float(KEY_HEADS) / greater(PARTIAL_RATE, 1))) + 0.5f);
    if (PARTIAL_STEPS == 0) return least;
    // If the sequences are alike, shares whose ends meet those of the work tiles make the fewest partials, or none.
    const u32 length = steps_of(batch[0]), lane = fresh_thread() % 32, size = least + lane;
    const bool may_grow = lane <= lesser<u32>(PARTIAL_STEPS, least / 2);
    const u32 aligned = __ballot_sync(FULL_WARP, may_grow && (size % length == 0 || length % size == 0));
    return aligned ? least + __ffs(aligned) - 1 : least;
  }

  // Finds share `number`. If work tiles stay whole, it finds work tile `number` instead. Those are counted from the
  // end, since the last work tiles of a causal sequence are its longest.
  __device__ Job find_job(u32 number, u32 head_slice) const {
    bool whole = shares == 0;
    u32 index = 0, count = batch.count, skip, total = 0, size = 1;
    if (!QUERY_OFFSETS && whole) {
      const u32 each = tiling().tiles_of({0, 0, batch.queries}),
                place = count * each - 1 - lesser(number, count * each - 1);
      total = count * each, index = each > 1 ? place / each : place, skip = place - index * each, count = 1;
    }
    // Each pass cuts the `count` sequences from `index` on into 32 runs, and keeps the run in which the job starts.
    while (total == 0 || count > 1) {
      const u32 run = ceil_div<u32>(count, 32);
      u32 own = 0, longest = 0;
#pragma unroll 1
      for (u32 i = 0; i < run; ++i) {
        const u32 which = index + fresh_thread() % 32 * run + i;
        const Sequence sequence = batch[lesser<u32>(which, batch.count - 1)];
        const u32 tiles = which < batch.count ? tiling().tiles_of(sequence) : 0, steps = whole ? 1 : steps_of(sequence);
        own += tiles * steps, longest = greater(longest, tiles ? steps : 0);
      }
      const u32 up_to_own = warp_running_sum(own);
      if (total == 0) {
        if (!(total = __shfl_sync(FULL_WARP, up_to_own, 31))) return {};
        size = whole ? 1 : share_size(total);
        if (PARTIAL_STEPS && !whole &&
            !__ballot_sync(FULL_WARP, longest > lesser<u32>(size + PARTIAL_STEPS, short_steps))) {
          whole = true, total = 0;
          continue;
        }
        skip = whole ? total - 1 - lesser(number, total - 1) : number * size;
      }
      const int passed = lesser(__popc(__ballot_sync(FULL_WARP, up_to_own <= skip)), 31);
      skip -= __shfl_sync(FULL_WARP, up_to_own - own, passed);
      index = lesser<u32>(index + passed * run, batch.count - 1), count = run;
    }
    const Sequence sequence = batch[index];
    const u32 steps = steps_of(sequence), tile = whole ? skip : skip < steps ? 0 : skip / steps;
    if (u64(number) * size >= total || tile >= tiling().tiles_of(sequence)) return {};
    if (whole) return {sequence, tile, 0, steps, head_slice, total};
    const u32 own = lesser(size, total - number * size);
    return {sequence, tile, skip - tile * steps, own, head_slice, u32(shares), int(number) - 1, size};
  }

  // Returns the job's first work tile, limited to the keys that belong to the job.
  __device__ WorkTile first_tile(const Job& job) const {
    const int first_row = job.tile * TILE_ROWS, rows = lesser(job.sequence.queries * GROUP - first_row, TILE_ROWS);
    WorkTile tile{job.sequence, first_row, rows, job.head_slice};
    const Range keys = mask.keys_of(job.sequence, tile.query_of(0), tile.query_of(TILE_ROWS));
    const auto key_at = [&](u32 step) {
      return int(lesser(u32(keys.first) / TILE_KEYS + step, ceil_div<u32>(1 << 30, TILE_KEYS)) * TILE_KEYS);
    };
    tile.keys = keys.common({key_at(job.first), key_at(job.first + job.steps)});
    tile.partial = has_teams()                          ? job.cut
                   : job.first > 0                      ? partial_at(job.cut, true, job.head_slice)
                   : job.steps < steps_of(job.sequence) ? partial_at(job.cut + 1, false, job.head_slice)
                                                        : -1;
    return tile;
  }

  // Removes the first work tile from the job. The whole warp has to call it.
  __device__ void advance(Job& job) const {
    job.steps -= lesser(job.steps, steps_of(job.sequence) - job.first), job.first = 0;
    if (job.steps == 0 || ++job.tile < tiling().tiles_of(job.sequence)) return;
    for (int index = job.sequence.index + 1; index < batch.count; index += 32) {
      const Sequence own = batch[lesser<int>(index + fresh_thread() % 32, batch.count - 1)];
      if (const u32 found = __ballot_sync(FULL_WARP, own.queries > 0)) {
        job.sequence = shuffle(own, __ffs(found) - 1), job.tile = 0;
        return;
      }
    }
    job.steps = 0;
  }

  // Draws a ticket for a worker's next job from the work list, in the thread that `leads` the worker. This takes a
  // round trip to memory, so it should start early. But a worker that draws long before it is free takes a job away
  // from an idle one, so it is called near the end of a work tile. With atomicAdd, or atomicInc up to ~0, the compiler
  // would merge the warp's atomics and wait for the answer here.
  __device__ u32 draw(bool leads) const { return list.memory && leads ? atomicInc(&list.header().drawn, ~1u) : 0; }

  __device__ const Schedule<true>& early() const { return reinterpret_cast<const Schedule<true>&>(*this); }
};

// Iterates over one worker's jobs. Without a work list, jobs are dealt to the workers back and forth (0 to n - 1, then
// n - 1 to 0), which evens out the load.
class Scheduler {
  struct State {
    Job rest;  // what is left of the current job
    u32 dealt, stride;
  };
  Parked<State> parked;  // the loops need every register

 public:
  __device__ Scheduler(const Schedule<>& schedule, u32 worker)
      : parked({{{}, 0, 0, 0, 0, ~0u}, worker, 2 * (schedule.workers - worker) - 1}) {}

  // Returns the next work tile, which has no rows if nothing is left. The whole warp has to call it, with the ticket
  // that its first lane has drawn.
  __device__ WorkTile next(const Schedule<>& schedule, u32 ticket) {
    auto [job, dealt, stride] = *parked;
    if (schedule.has_teams() && dealt >= schedule.workers) return {};
    if (job.steps > 0) schedule.advance(job);
    if (job.steps == 0) {
      const bool is_drawn = schedule.list.memory && dealt >= schedule.workers;
      const u32 number = is_drawn ? schedule.workers + __shfl_sync(FULL_WARP, ticket, 0) : dealt;
      if (number / HEAD_SLICES >= job.jobs) return {};
      job = schedule.job(number);
      dealt += stride, stride = 2 * schedule.workers - stride;
    }
    if (job.steps == 0) return {};
    parked = State{job, dealt, stride};
    return schedule.first_tile(job);
  }
};
