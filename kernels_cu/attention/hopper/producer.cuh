// The producer: takes the block's work tiles, and fills the rings with their queries, keys and values.
#pragma once
#include "attention/hopper/fetch.cuh"

// Finds and publishes the next task. If nothing is left, the task has no rows and the result is false. The whole warp
// has to call it.
__device__ __forceinline__ bool publish_task(const Params& p, Shared& shared, Scheduler& scheduler, u32 n, u32 ticket) {
  const WorkTile tile = scheduler.next(p.schedule, ticket);
  const KeyCursor first_step = tile.rows > 0 ? p.key_tiles(tile, tile.queries()) : KeyCursor{};
  if (producer_thread() % 32 == 0) {
    Task& task = shared.task_of(n * TASK);
    task.tile = tile, task.first_step = first_step;
    if (tile.rows > 0) {
      task.seen = p.schedule.mask.keys_of(tile.sequence);
      task.score_factor = p.score_factor(tile), task.value_scale = p.value_scale(tile);
    }
    shared.task_ring.filled[0].arrive();
  }
  return tile.rows > 0;
}

// Finding a task takes about as long as a step. So if the TMA leaves a warp free, that warp finds tasks ahead of time.
__device__ __forceinline__ void schedule_tasks(const Params& p, Shared& shared) {
  Scheduler scheduler(p.schedule, blockIdx.x);
  for (u32 n = 0, ticket = 0; publish_task(p, shared, scheduler, n, ticket);) {
    shared.task_ring.wait_until_empty(++n);
    __syncwarp();  // otherwise a lane could fall a whole barrier phase behind
    ticket = p.schedule.draw(producer_thread() % 32 == 0);
  }
}

struct Producer {
  static constexpr bool SCHEDULES = PRODUCER_WARPS == 4;

  const Params& p;
  Shared& shared;
  u32 steps = 0, tasks = 0;  // so far
  u32 ticket = 0;
  ValueFetch values;  // of the previous step

  __device__ static bool leads() { return producer_thread() == 0; }

  __device__ void ask_for_next_task() {
    shared.task_ring.release(tasks);
    if (SCHEDULES) ticket = p.schedule.draw(leads());
  }

  __device__ __forceinline__ void load_queries(const WorkTile& tile) {
    if (uniform_warp() > ROW_WARPS) return;
    Barrier& filled = shared.query_ring.wait_until_empty(tasks);
    __syncwarp();  // otherwise a lane could fall a whole barrier phase behind
    if (leads()) {
      filled.arrive_and_expect(QueryTile::PANELS * TILE_ROWS * 128);
      const int token = tile.sequence.first_query + tile.query_of(0),
                sequence = QUERY_OFFSETS ? 0 : tile.sequence.index;
#pragma unroll
      for (int panel = 0; panel < QueryTile::PANELS; ++panel)
        p.query_map.copy(shared.queries[tasks % QUERY_STAGES].chunks[panel], filled,
                         {64 * panel, 0, int(tile.head()), token, sequence});
    }
    __syncwarp();
  }

  // Loads the FlashMask's ranges while the keys are in flight. In the consumers, these loads would stall the tensor
  // cores.
  __device__ __forceinline__ void load_mask(const WorkTile& tile, u32 flags, int first_key) {
    if (!(flags & PARTLY_HIDDEN)) return;
    constexpr int OWN_KEYS = ceil_div(TILE_KEYS, PRODUCER_THREADS);
    const auto key = [](int i) { return i * PRODUCER_THREADS + int(producer_thread()); };
    ShortRanges own[OWN_KEYS];
#pragma unroll
    for (int i = 0; i < OWN_KEYS; ++i)
      own[i] = ShortRanges::of(p.hidden_from(tile, first_key + key(i)), tile.query_of(0));
#pragma unroll
    for (int i = 0; i < OWN_KEYS; ++i)
      if (key(i) < TILE_KEYS) shared.hidden_from(steps, key(i)) = own[i];
  }

  __device__ __forceinline__ void finish_values() {
    if (steps > 0)
      values.finish(p.value_map, shared.values[(steps - 1) % STAGES], shared.value_ring.wait_until_empty(steps - 1));
  }

  // If the work tile sees no key, it gets one step that is all masked, to store its zeros.
  __device__ __forceinline__ void produce(const Task& task) {
    using Lookup = PageLookup<KeyFetch::OWN_ROWS>;
    const WorkTile& tile = task.tile;
    const u32 head = tile.head() / HEAD_COPIES, sequence = tile.sequence.index, origin = tile.sequence.first_key;
    const Range unmasked = tile.unmasked_keys(p.schedule.mask), seen = task.seen;
    KeyTiles tiles = p.key_tiles(tile, tile.queries(), task.first_step);
    const auto first_key = [&] { return tiles.more() ? tiles.first_key() : NEVER; };
    const auto look_up = [&] {
      const int top = KeyFetch::top();
      return Lookup(p.table, sequence, origin, top < TILE_KEYS ? first_key() + top : NEVER, seen);
    };
    KeyFetch keys;
    const auto start_keys = [&](Lookup& rows) { rows.check(p.table), keys.start(p.keys, rows, head); };

    Lookup rows = look_up();
    bool has_asked = false;
    // With one query buffer, the queries have to wait for the previous task to end, so they are loaded after the keys.
    if (QUERY_STAGES > 1) load_queries(tile);
    if (KeyFetch::LOADS_AT_START) start_keys(rows);
    for (u32 flags = OPENS; !(flags & CLOSES); flags &= CLOSES) {
      const Range own{first_key(), first_key() + TILE_KEYS};
      flags |= (unmasked.holds(own) ? 0 : MASKED) | (tiles.is_partly_hidden() ? PARTLY_HIDDEN : 0) |
               (BOX_KEYS && !seen.holds(own) ? RAGGED : 0);
      if (!has_asked && tiles.known_left() <= 2) ask_for_next_task(), has_asked = true;
      tiles.advance();
      if (!tiles.more()) flags |= CLOSES;
      Lookup next = look_up();

      // A step's keys come with the values of the step before, which the consumers need at the same time.
      if (!KeyFetch::LOADS_AT_START) start_keys(rows);
      Barrier& filled = shared.key_ring.wait_until_empty(steps);
      if (leads()) shared.step(steps) = {flags + tasks * TASK, own.first};
      keys.finish(p.key_map, shared.keys[steps % STAGES], filled);
      if (KeyFetch::LOADS_AT_START) start_keys(next);
      finish_values();
      values.start(p.values, rows, head);
      if (QUERY_STAGES == 1 && flags & OPENS) load_queries(tile);
      if (MASK_COLUMNS) load_mask(tile, flags, own.first), filled.arrive();
      rows = next, ++steps;
    }
  }

  __device__ __forceinline__ void run() {
    for (Scheduler scheduler(p.schedule, blockIdx.x);; ++tasks) {
      if (SCHEDULES && uniform_warp() == ROW_WARPS)
        shared.task_ring.wait_until_empty(tasks), publish_task(p, shared, scheduler, tasks, ticket);
      shared.task_ring.wait_until_filled(tasks);
      const Task& task = shared.task_of(tasks * TASK);
      if (task.tile.rows == 0) break;
      produce(task);
    }
    finish_values();
    if (leads()) {
      Barrier& filled = shared.key_ring.wait_until_empty(steps);
      shared.step(steps).flags = FINISHED;
      filled.arrive(KEY_ARRIVALS);
    }
  }
};
