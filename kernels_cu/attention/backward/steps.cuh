// Turns the tasks that a block draws into one stream of steps.
//
// A task takes its tiles of queries from the last to the first, and each for one head after another. Under the causal
// rule, all tiles of keys then start at the same queries, and one that follows another never catches up with it.
//
// Under a sliding window, each tile starts a little later than the one before, and would reach the same queries a few
// steps later for each head. By then they would have left the L2 cache. So there, and where heads have masks of their
// own, a task goes *head by head* through all of its tiles.
#pragma once
#include "attention/backward/problem.cuh"

enum StepFlag : u32 {
  OPENS = 1,           // the first step of its task
  CLOSES = 2,          // the last step of its task
  FINISHED = 4,        // not a step: the block has nothing left to do
  MASKED = 8,          // some query does not see some key
  PARTLY_HIDDEN = 16,  // the FlashMask may hide some of those pairs
  RAGGED = 32,         // the tile of queries has rows that are to be read as zeros
  RAGGED_KEYS = 64,    // so has the tile of keys. Only set together with OPENS
  COMPLETES = 128,     // no later tile of keys adds to its dQ
};

struct Place {
  int head, first_query;

  __device__ static Place none() { return {0, -1}; }
  __device__ bool exists() const { return first_query >= 0; }
};

// The first place from this one on whose queries see any of the task's keys.
__device__ inline Place find_visible(const Backward& p, const Task& task, Place place) {
  const Range queries = p.mask.queries_of(task.sequence, task.keys());
  const auto tile_before = [](int query) { return (query - 1) & -TILE_QUERIES; };
  if (queries.is_empty()) return Place::none();
  for (;; place = {place.head + 1, NEVER}) {
    place.first_query = lesser(place.first_query, tile_before(queries.end));
    while (place.first_query + TILE_QUERIES > queries.first) {
      if (!MASK_COLUMNS) return place;
      const Summary& sum = p.summary_of(task, place.head);
      const Range own = query_tile(task.sequence, place.first_query);
      if (sum.every[0].holds(own)) place.first_query = tile_before(sum.every[0].first);
      else if (sum.every[1].holds(own)) place.first_query = tile_before(sum.every[1].first);
      else return place;
    }
    if (!task.is_head_by_head || place.head + 1 == task.end_head) return Place::none();
  }
}

struct alignas(16) Step : Place {
  u32 flags;
  u32 distance;  // to the next tile of keys that adds to its dQ
  Task task;
  Place next;  // the task's next step

  __device__ int query_rows() const { return query_tile(task.sequence, first_query).end - first_query; }
};

// The flags that all heads with the same mask share.
__device__ __forceinline__ u32 flags_of_tile(const Backward& p, const Task& task, Place place) {
  const Sequence& sequence = task.sequence;
  const Range own = query_tile(sequence, place.first_query);
  // A negative slope of ALiBi could give a row of zeros an infinite P.
  constexpr u32 IF_RAGGED = ALIBI ? RAGGED | MASKED : RAGGED;
  const u32 flags = (p.mask.keys_of_all(sequence, own.first, own.end - 1).holds(task.keys()) ? 0 : MASKED) |
                    (p.seeing_queries(sequence).holds({own.first, own.first + TILE_QUERIES}) ? 0 : IF_RAGGED);
  if (!MASK_COLUMNS) return flags;
  const Summary& sum = p.summary_of(task, place.head);
  const bool is_whole = sum.any[0].common(own).is_empty() && sum.any[1].common(own).is_empty();
  return is_whole ? flags : flags | MASKED | PARTLY_HIDDEN;
}

// The latest steps, in shared memory. One warp finds them, and keeps nothing in registers from one to the next.
template <u32 SIZE> struct Steps {
  Step ring[SIZE];

  __device__ Step& operator[](u32 n) { return ring[n % SIZE]; }

  __device__ static void copy(Task& to, const Task& from) {
    __syncwarp();
    if (const u32 i = fresh_thread() % 32; i < sizeof(Task) / 4)
      reinterpret_cast<u32*>(&to)[i] = reinterpret_cast<const u32*>(&from)[i];
    __syncwarp();
  }

  // Draws tasks until one has a step, and returns that step. It zeroes the gradients of the tasks that have none.
  __device__ __forceinline__ static Place draw(const Backward& p, Task& task) {
    TaskList& list = p.tasks();
    while (true) {
      const u32 count = list.count;
      const u32 ticket = __shfl_sync(FULL_WARP, fresh_thread() % 32 == 0 ? atomicInc(&list.drawn, ~1u) : 0, 0);
      if (ticket >= count) return Place::none();
      copy(task, list[ticket]);
      const Place first = shuffle(find_visible(p, task, {task.first_head, NEVER}), 0);
      if (first.exists()) return first;
      const int top = task.sequence.first_key + task.first_key;
      if (task.ends_group()) p.clear_keys<32>(task.sequence.index, {top, top + task.key_rows()}, task.key_head());
    }
  }

  __device__ __forceinline__ void find(const Backward& p, u32 n) {
    const Step& previous = (*this)[n - 1];
    Step& step = (*this)[n];
    Task& task = step.task;
    Place place = shuffle(n > 0 ? previous.next : Place::none(), 0), next = Place::none();
    const bool opens = !place.exists();
    if (opens) place = draw(p, task);
    else copy(task, previous.task);

    u32 flags = FINISHED, distance = 0;
    if (place.exists()) {
      const bool by_head = task.is_head_by_head;
      if (__shfl_sync(FULL_WARP, by_head || place.head == task.first_head, 0)) {
        const Range queries = query_tile(task.sequence, place.first_query);
        const int later = p.next_key_tile(task.sequence, place.head, queries, task.keys().end);
        flags = flags_of_tile(p, task, place) | (later < 0 ? COMPLETES : 0), distance = later - task.key_tile();
      } else {
        flags = previous.flags & ~(OPENS | RAGGED_KEYS), distance = previous.distance;
      }
      if (!by_head && place.head + 1 < task.end_head) next = {place.head + 1, place.first_query};
      else next = find_visible(p, task, {by_head ? place.head : task.first_head, place.first_query - TILE_QUERIES});
      if (opens) flags |= OPENS | (p.seen_keys(task.sequence).holds(task.keys()) ? 0 : RAGGED_KEYS);
      if (!next.exists()) flags |= CLOSES;
    }
    if (fresh_thread() % 32 == 0)
      static_cast<Place&>(step) = place, step.flags = flags, step.distance = distance, step.next = next;
    __syncwarp();
  }
};
