// Writes the list of a backward pass's tasks from the real lengths. One block does that, beside those of prepare.cu.
//
// A task waits only for the earlier tiles of keys of its heads, and for the earlier splits of its group. All of those
// come before it in the list, and blocks draw tasks in the list's order. So whatever a block waits for is done, or in
// the hands of a block that runs, however few of them are resident. Within that rule, the order is for speed:
//
//   - Long sequences come first. No result depends on the order of those that are about as long.
//   - A head's tiles of keys follow each other closely, so that they find its queries and sums in the L2 cache. Short
//     tasks would start too close together and wait for their turns, so those of a *section* of heads alternate.
//     A sliding window keeps them apart by itself.
//   - The last tasks are sorted by their steps, so that the blocks finish together.
//
// Compiled in:
//   THREADS, MOST_SORTED
#pragma once
#include "attention/backward/problem.cuh"

struct Division {
  int parallel;      // the tasks that should be able to run side by side, or 0
  int cached_steps;  // the most steps whose queries and sums stay in the L2 cache
  int most_splits;
  int section_steps;  // about how many steps a section has for each tile of keys
  int sorted;         // how many tasks at the end of the list are sorted. Up to twice as many are all sorted
};

__device__ inline int length_of(Range range) { return range.is_empty() ? 0 : range.end - range.first; }

// The queries of the first head that see a tile of keys.
struct Reach {
  u32 steps;
  int end;
};

__device__ inline Reach reach_of(const Backward& p, const Sequence& sequence, u32 tile) {
  const Range queries = p.mask.queries_of(sequence, {int(tile * TILE_KEYS), int((tile + 1) * TILE_KEYS)});
  int count = length_of(queries), end = queries.end;
  if (MASK_COLUMNS) {
    const Summary& sum = p.flashmask.summary(sequence.index, 0, 0, tile);
    const Range first = sum.every[0].common(queries), second = sum.every[1].common(queries);
    count -= length_of(first) + (length_of(second) - length_of(first.common(second)));
    end = first.holds(end - 1) ? first.first : second.holds(end - 1) ? second.first : end;
  }
  return {ceil_div<u32>(count, TILE_QUERIES), end};
}

// One sequence's tasks.
struct Tasks {
  Sequence sequence;
  u32 tiles;           // of keys
  u32 longest, usual;  // the most steps of a tile for one head, and their mean
  u32 splits;
  u32 slides;  // whether later keys are mostly seen by later queries, as under a window

  // Estimates a tile's steps for one head. A later tile never gets more, so sorting keeps the tiles in their order.
  __device__ static u32 weight_of(const Mask& mask, const Sequence& sequence, u32 tile) {
    const int first_key = tile * TILE_KEYS, first_query = mask.queries_of(sequence, {first_key, NEVER}).first;
    const u32 window = u32(mask.left) + u32(mask.right) + TILE_KEYS;
    return ceil_div<u32>(lesser<u32>(greater(sequence.queries - first_query, 0), window), TILE_QUERIES);
  }

  // Estimates them from a few tiles, which include the first and the last.
  __device__ static Tasks of(const Backward& p, int index) {
    constexpr u32 SAMPLES = 4;
    const Sequence sequence = p.batch[index];
    const u32 tiles = ceil_div<u32>(sequence.keys, TILE_KEYS);
    u32 longest = 0, sum = 0, moves = 0;
#pragma unroll 1
    for (u32 i = 0; tiles && i < SAMPLES; ++i) {
      const u32 tile = ((tiles - 1) * i + 1) / (SAMPLES - 1);
      const Reach own = reach_of(p, sequence, tile), next = reach_of(p, sequence, lesser(tile + 1, tiles - 1));
      longest = greater(longest, own.steps), sum += own.steps, moves += next.end > own.end;
    }
    return {sequence, tiles, longest, ceil_div(sum, SAMPLES), 1, moves >= SAMPLES / 2};
  }

  // Splits the groups so that no task has more than `limit` steps. Adding up in turn costs about a step for each split.
  __device__ Tasks& split(const Backward& p, const Division& division, u32 limit) {
    const u32 heads = greater(limit / greater(longest, 1u), 1u);
    splits = lesser<u32>(ceil_div<u32>(GROUP, heads), division.most_splits);
    if (!p.stores_apart(splits)) splits = greater(lesser<u32>(splits, sqrtf(longest * GROUP)), 1u);
    return *this;
  }

  __device__ u32 count() const { return tiles * KEY_HEADS * splits; }
  __device__ u32 bucket() const { return __clz(longest * ceil_div<u32>(GROUP, splits) | 1); }

  __device__ Task task(const Backward& p, const Division& division, u32 number, u32 place) const {
    const u32 heads = ceil_div<u32>(GROUP, splits), all = KEY_HEADS * splits, steps = greater(usual * heads, 1u);
    const u32 size = slides ? 1 : lesser(greater((division.section_steps + steps / 2) / steps, 1u), all);
    const u32 section = number / (size * tiles) * size, own_size = lesser(size, all - section);
    const u32 tile = (number - section * tiles) / own_size, member = section + (number - section * tiles) % own_size;
    const u32 head = member / splits, split = member % splits, weight = weight_of(p.mask, sequence, tile) * heads;
    const int first_head = head * GROUP + GROUP * split / splits;
    const int end_head = head * GROUP + GROUP * (split + 1) / splits;
    const u32 turn = place + tile * KEY_HEADS + head;
    return {sequence, int(tile * TILE_KEYS), first_head, end_head, int(split), int(splits),
            HEAD_MASKS || slides, turn, weight};
  }
};

struct ListScratch {
  u64 steps;
  u32 is_broken, bucket_sizes[32], weights[MOST_SORTED];
};

// Sequences that overlap would share their turns, and could wait for ever. Such offsets get reported.
__device__ inline bool decreases_at(const Batch<>& batch, int i) {
  return (QUERY_OFFSETS && batch.query_offsets[i + 1] < batch.query_offsets[i]) ||
         (KEY_OFFSETS && batch.key_offsets[i + 1] < batch.key_offsets[i]);
}

// Moves `count` tasks from `first + count` on to `first` on, the heaviest first. Equal ones keep their order.
__device__ inline void sort_tasks(TaskList& list, u32 first, u32 count, const u32* weights) {
  for (u32 i = threadIdx.x; i < count; i += THREADS) {
    const Task task = list[first + count + i];
    u32 rank = 0;
    for (u32 other = 0; other < count; ++other) rank += weights[other] + (other < i) > task.weight;
    list[first + rank] = task;
  }
}

__device__ inline void write_tasks(const Backward& p, const Division& division) {
  __shared__ ListScratch shared;
  TaskList& list = p.tasks();
  const int sequences = p.batch.sequences, lane = threadIdx.x % 32;
  if (threadIdx.x < 32) shared.bucket_sizes[lane] = 0;
  if (threadIdx.x == 0) shared.steps = 0, shared.is_broken = false;
  __syncthreads();

  u64 steps = 0;
  for (int i = threadIdx.x; i < sequences; i += THREADS) {
    const Tasks own = Tasks::of(p, i);
    steps += u64(own.tiles) * own.usual * HEADS;
    if (decreases_at(p.batch, i)) atomicAdd(&shared.is_broken, 1u);
  }
  if (steps) atomicAdd(&shared.steps, steps);
  __syncthreads();
  if (shared.is_broken) {
    if (threadIdx.x == 0) list = {};
    return;
  }
  const u64 even = division.parallel ? shared.steps / division.parallel : NEVER;
  const u32 limit = greater<u32>(lesser<u64>(even, division.cached_steps), 1);

  for (int i = threadIdx.x; i < sequences; i += THREADS) {
    const Tasks own = Tasks::of(p, i).split(p, division, limit);
    atomicAdd(&shared.bucket_sizes[own.bucket()], own.count());
  }
  __syncthreads();
  const u32 size = shared.bucket_sizes[lane], end = warp_running_sum(size), count = __shfl_sync(FULL_WARP, end, 31);
  const u32 sorted = count <= 2 * division.sorted ? count : division.sorted, first_sorted = count - sorted;
  __syncthreads();
  if (threadIdx.x < 32) shared.bucket_sizes[lane] = end - size;
  if (threadIdx.x == 0) list = {count, 0, false};
  __syncthreads();

  // Each lane finds the place of a sequence, and then the warp writes the tasks of one after another.
  constexpr int WARPS = THREADS / 32;
  for (int first = threadIdx.x / 32; first < sequences; first += THREADS) {
    const bool exists = first + lane * WARPS < sequences;
    const Tasks own = Tasks::of(p, exists ? first + lane * WARPS : first).split(p, division, limit);
    const u32 own_place = exists ? atomicAdd(&shared.bucket_sizes[own.bucket()], own.count()) : 0;
    for (u32 left = __ballot_sync(FULL_WARP, exists); left; left &= left - 1) {
      const Tasks its = shuffle(own, __ffs(left) - 1);
      const u32 first_place = __shfl_sync(FULL_WARP, own_place, __ffs(left) - 1);
      for (u32 number = lane, place = first_place + lane; number < its.count(); number += 32, place += 32) {
        const Task task = its.task(p, division, number, first_place);
        p.key_turns[place] = 0;
        list[place < first_sorted ? place : place + sorted] = task;
        if (place >= first_sorted) shared.weights[place - first_sorted] = task.weight;
      }
    }
  }
  __syncthreads();
  sort_tasks(list, first_sorted, sorted, shared.weights);
}
