// The warps that serve the consumers: the scheduler, the loader, and the two writers of dQ.
#pragma once
#include "attention/backward/hopper/pipeline.cuh"

// Calls visit(panel, corner) for the boxes of a tile of a sequence, from `token` and element `left` on.
template <class Tile, class Visit>
__device__ __forceinline__ void for_each_box(const Tile&, const Sequence& sequence, int token, int head, int left,
                                             Visit visit) {
#pragma unroll
  for (int panel = 0; panel < Tile::PANELS; ++panel)
    visit(panel, Coordinates<4>{left + 64 * panel, head, token, QUERY_OFFSETS ? 0 : sequence.index});
}

template <class Tile>
__device__ __forceinline__ void fetch(Tile& tile, const TensorMap<4>& map, Barrier& filled, const Sequence& sequence,
                                      int token, int head, int left = 0) {
  const auto copy = [&](int panel, auto at) { map.copy(tile.chunks[panel], filled, at); };
  for_each_box(tile, sequence, token, head, left, copy);
}

template <class Tile>
__device__ __forceinline__ void prefetch(const Tile& tile, const TensorMap<4>& map, const Sequence& sequence, int token,
                                         int head) {
  for_each_box(tile, sequence, token, head, 0, [&](int, auto at) { map.prefetch(at); });
}

__device__ __forceinline__ void schedule_steps(const Params& p, Shared& shared) {
  for (u32 n = 0;; ++n) {
    shared.steps.find(p, n);
    Step& step = shared.steps[n];
    Barrier& filled = shared.step_ring.wait_until_empty(n);
    filled.arrive();
    if (PAIRED) {
      fence_for_wgmma(), __syncwarp();
      if (fresh_thread() % 32 == 0) send_bulk(&step, &step, sizeof(step), filled, partner());
    }
    // There is one buffer for keys, so the consumers wait for them. They should at least come from the L2 cache.
    if (const Task& task = step.task; fresh_thread() % 32 < CLUSTER && step.flags & OPENS) {
      const int token = task.sequence.first_key + task.first_key + (PAIRED ? fresh_thread() % 2 * BLOCK_KEYS : 0);
      prefetch(shared.keys, p.key_map, task.sequence, token, task.key_head());
      prefetch(shared.values, p.value_map, task.sequence, token, task.key_head());
    }
    if (__shfl_sync(FULL_WARP, step.flags, 0) & FINISHED) return;
  }
}

__device__ __forceinline__ void load_tiles(const Params& p, Shared& shared) {
  const bool leads = fresh_thread() % 32 == 0;
  for (u32 n = 0, tasks = 0;; ++n) {
    shared.step_ring.wait_until_filled(n);
    const Step& step = shared.steps[n];
    const Sequence& sequence = step.task.sequence;
    const u32 flags = step.flags, stage = n % STAGES;
    const int token = sequence.first_query + step.first_query;
    if (STAGES == 1 && leads && !(flags & FINISHED)) {
      prefetch(shared.queries[0], p.query_map, sequence, token, step.head);
      prefetch(shared.d_outs[0], p.d_out_map, sequence, token, step.head);
    }

    Barrier& queries = shared.query_ring.wait_until_empty(n);
    __syncwarp();  // or else a lane could fall a whole phase behind
    if (flags & FINISHED) return queries.arrive(1 + leads);
    if (leads) {
      queries.arrive_and_expect(sizeof(shared.queries[0]));
      fetch(shared.queries[stage], p.query_map, queries, sequence, token, step.head);
    }
    shared.statistics[stage].fetch<32>(p, step);
    queries.arrive_after_copies();
    if (leads) {
      Barrier& d_outs = shared.d_out_ring.wait_until_empty(n);
      d_outs.arrive_and_expect(sizeof(shared.d_outs[0]));
      fetch(shared.d_outs[stage], p.d_out_map, d_outs, sequence, token, step.head);
      if (flags & OPENS) {
        Barrier& keys = shared.key_ring.wait_until_empty(tasks++);
        const int first = sequence.first_key + step.task.first_key, head = step.task.key_head(), own = place_in_pair();
        keys.arrive_and_expect(sizeof(shared.keys) + sizeof(shared.values) + PAIRED * sizeof(shared.partners_keys()));
        fetch(shared.keys, p.key_map, keys, sequence, first + own * BLOCK_KEYS, head);
        fetch(shared.values, p.value_map, keys, sequence, first + own * BLOCK_KEYS, head);
        const int partners_first = first + (1 - own) * BLOCK_KEYS;
        if (PAIRED) fetch(shared.partners_keys(), p.key_map, keys, sequence, partners_first, head, own * ROUND_COLUMNS);
      }
    }
    __syncwarp();
    if (leads || !PAIRED) shared.release_step(n);
  }
}

// A writer is one thread, and takes every other round. It mostly waits: for the turn, and for its additions.
__device__ __forceinline__ void write_sums(const Params& p, Shared& shared, u32 writer) {
  float* buffer = shared.rounds[writer % Shared::BUFFERS];
  Barrier& fetched = shared.fetched[writer];
  const int round = PAIRED ? place_in_pair() : writer % ROUNDS;
  for (u32 n = 0;; ++n) {
    shared.step_ring.wait_until_filled(n);
    const Step& step = shared.steps[n];
    if (step.flags & FINISHED) return;
    const u32 number = n * BLOCK_ROUNDS + writer % BLOCK_ROUNDS, rows = step.query_rows();
    if (number % WRITERS != writer) {
      shared.release_step(n);
      continue;
    }
    float* sums = p.sums_of(step.task.sequence, step.head, step.first_query) + round * rows * ROUND_COLUMNS;
    const u32 bytes = rows * columns_of(round) * sizeof(float);
    Turn turn(p, step, round);
    shared.release_step(n);

    turn.take();
    fence_for_bulk();
    const bool fetches = turn.is_last && !turn.is_first;
    shared.has_sums[writer] = fetches;
    fetched.arrive_and_expect(fetches ? bytes : 0);
    if (fetches && PAIRED) shared.wait_for_buffer(number);
    if (fetches) load_bulk(buffer, sums, bytes, fetched);
    shared.round_ring.wait_until_filled(number);
    fence_for_wgmma();  // which the TMA needs as well

    // In pieces, since the TMA does one thing after another, and the loader's tiles must not wait for all of them.
    constexpr u32 PIECE = 8192;
#pragma unroll 1
    for (u32 done = 0; !turn.is_last && done < bytes; done += PIECE) {
      const u32 first = done / sizeof(float), size = lesser(bytes - done, PIECE);
      if (turn.is_first) store_bulk(sums + first, buffer + first, size);
      else add_bulk(sums + first, buffer + first, size);
      wait_for_bulk_reads<1>();
    }
    wait_for_bulk_reads<0>();
    shared.round_ring.release(number);
    if (turn.is_last) continue;
    wait_for_bulk_writes();
    fence_for_bulk();
    turn.pass();  // with a release even now, since other blocks may not yet see the writes that this thread sees
  }
}
