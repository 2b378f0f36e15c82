// A consumer: one of the two warpgroups that compute the steps.
#pragma once
#include "attention/backward/hopper/pipeline.cuh"

constexpr int V_HALVES = 1, V_EARLY = 1, V_KEYFIRST = 0, V_PEEK = 0;
template <int PARTS = WIDE ? 2 : 1> struct Consumer {
  static constexpr int HALVES = TILE_QUERIES == 128 && V_HALVES ? 2 : 1;
  static constexpr int QUERIES = TILE_QUERIES / PARTS / HALVES;
  // dV starts before dS is computed, unless the registers cannot hold P in both of its forms.
  static constexpr bool STARTS_EARLY = PARTS == 1 && QUERIES == 64 && V_EARLY;
  using Weights = LeftOperand<16, QUERIES>;
  using DQuery = Accumulators<16, 64>;

  const Params& p;
  Shared* located;
  u32 group, warp;  // the latter within the former

  Accumulators<16, KEY_WIDTH / PARTS> d_key;
  Accumulators<16, VALUE_WIDTH / PARTS> d_value;

  // Of this warp's part of a matrix with a row for each key.
  __device__ Corner corner_in(int columns) const {
    return WIDE ? Corner{int(16 * warp), int(group * columns / 2)} : Corner{int(64 * group + 16 * warp), 0};
  }

  __device__ Corner corner_in_round() const {
    return TILE_QUERIES == 128 ? Corner{int(64 * group + 16 * warp), 0} : Corner{int(16 * warp), int(64 * group)};
  }

  __device__ u32 wait_for_step(u32 n) {
    located->query_ring.wait_until_filled(n);
    return __shfl_sync(FULL_WARP, located->steps[n].flags, 0);
  }

  __device__ static void meet() { fence_for_wgmma(), meet_at(CONSUMERS_MEET, CONSUMER_THREADS); }

  // The TMA has fetched rows that are another sequence's or nobody's, and 0 times NaN would be NaN.
  template <int COUNT, int WIDTH> __device__ static void clear_others(Panels<COUNT, WIDTH>& tile, int top, Range kept) {
#pragma unroll 1
    for (int row = fresh_thread() / 8; row < COUNT; row += CONSUMER_THREADS / 8)
      if (!kept.holds(top + row))
        for (auto& panel : tile.chunks) panel[row][fresh_thread() % 8] = {};
    __syncwarp();
  }

  __device__ __forceinline__ void clear_ragged(u32 n, u32 flags) {
    const Step& step = located->steps[n];
    if (flags & RAGGED) {
      const Range seeing = p.seeing_queries(step.task.sequence);
      located->d_out_ring.wait_until_filled(n);
      clear_others(located->queries[n % STAGES], step.first_query, seeing);
      clear_others(located->d_outs[n % STAGES], step.first_query, seeing);
    }
    if (flags & RAGGED_KEYS) {
      const Range seen = p.seen_keys(step.task.sequence);
      clear_others(located->keys, step.task.first_key, seen), clear_others(located->values, step.task.first_key, seen);
    }
    meet();
  }

  // Leaves dS^T in shared memory for both warpgroups. Unless WIDE, it has started dV by then.
  __device__ __forceinline__ void find_weights(u32 n, u32 flags, Weights& probabilities, Weights& d_scores, int half) {
    Corner corner = corner_in(TILE_QUERIES);
    corner.left += 64 * half;
    const u32 stage = n % STAGES, top = WIDE ? 0 : 64 * group;
    const Statistics& statistics = located->statistics[stage];
    Accumulators<16, QUERIES> scores, d_probabilities;
    // Now, since they would have to wait for the products' own reads of shared memory.
    const PerColumn<QUERIES> lse(statistics.lse + corner.left);
    const PerColumn<QUERIES> minus_delta(statistics.minus_delta + corner.left);
    start_product_of_rows<Data>(scores, located->keys, top, located->queries[stage], corner.left);
    if (half == 0) located->d_out_ring.wait_until_filled(n);
    minus_delta.fill(d_probabilities);
    start_product_of_rows<Data, true>(d_probabilities, located->values, top, located->d_outs[stage], corner.left);

    HiddenQueries<16, QUERIES> hidden;
    if (flags & MASKED) hidden.find(p, located->steps[n], flags, corner);
    wait_for<1>(scores);
    if (flags & MASKED) find_probabilities(p.scoring, scores, lse, hidden, probabilities);
    else find_probabilities(p.scoring, scores, lse, NoneHidden(), probabilities);
    if constexpr (WIDE || STARTS_EARLY) round_probabilities(scores, probabilities);
    if constexpr (WIDE) store_slab(located->weights[WIDE][n % 2], corner.top, corner.left, probabilities);
    if constexpr (STARTS_EARLY) start_product<Data>(d_value, probabilities, located->d_outs[stage], 0, true, 64 * half);

    wait_for<STARTS_EARLY>(d_probabilities);
    find_d_scores(scores, d_probabilities, d_scores);
    if constexpr (PARTS == 1 && !STARTS_EARLY) round_probabilities(scores, probabilities);
    if constexpr (PARTS == 1 && !STARTS_EARLY) start_product<Data>(d_value, probabilities, located->d_outs[stage], 0, true, 64 * half);
    store_slab(located->weights[0][n % 2], corner.top, corner.left, d_scores);
  }

  __device__ void start_d_query(DQuery& d_query, u32 n, int round) {
    const Corner corner = corner_in_round();
    start_product_of_columns<Data>(d_query, located->weights[0][n % 2], TILE_QUERIES == 128 ? 64 * group : 0, located->keys,
                                   round * ROUND_COLUMNS + corner.left);
  }

  // To the round's writer, or if no other task is left to add to it, to the result.
  __device__ __forceinline__ void hand_over(DQuery& d_query, u32 n, u32 flags, int round) {
    const u32 number = n * ROUNDS + round, writer = number % WRITERS;
    const Corner corner = corner_in_round();
    const int rows = flags & RAGGED ? __shfl_sync(FULL_WARP, located->steps[n].query_rows(), 0) : TILE_QUERIES;
    const Sums<ROUND_COLUMNS> sums{located->rounds[writer], rows, columns_of(round)};
    Barrier& filled = located->round_ring.wait_until_empty(number);
    if (flags & COMPLETES) {
      located->fetched[writer].wait(number / WRITERS % 2);
      if (__shfl_sync(FULL_WARP, located->has_sums[writer], 0)) sums.add_into(d_query, corner);
    } else {
      sums.store_from(d_query, corner);
    }
    filled.arrive();
    if (flags & COMPLETES) store_d_query(p, located->steps[n], d_query, {corner.top, round * ROUND_COLUMNS + corner.left});
    __syncwarp();
  }

  __device__ __forceinline__ void take_step(u32 n, u32 flags, u32 task, u32& next) {
    const u32 stage = n % STAGES;
    Weights probabilities, d_scores;
    DQuery d_query[ROUNDS];
    find_weights(n, flags, probabilities, d_scores, 0);
    Weights probabilities1, d_scores1;
    if constexpr (HALVES == 2) {
      start_product<Data>(d_key, d_scores, located->queries[stage], 0, true);
      find_weights(n, flags, probabilities1, d_scores1, 1);
    }
    Weights& last = HALVES == 2 ? d_scores1 : d_scores;
    if constexpr (PARTS == 1 && V_KEYFIRST) start_product<Data>(d_key, last, located->queries[stage], 0, true, 64 * (HALVES - 1));
    meet();
    if constexpr (PARTS == 2) {
      // With one stage, the next queries and d_out arrive under the products of dQ.
      start_product<Data>(d_key, located->weights[0][n % 2], located->queries[0], corner_in(KEY_WIDTH).left);
      start_product<Data>(d_value, located->weights[WIDE][n % 2], located->d_outs[0], corner_in(VALUE_WIDTH).left);
      start_d_query(d_query[0], n, 0);
      wait_for<2>(d_key), located->query_ring.release(n);
      wait_for<1>(d_value), located->d_out_ring.release(n);
      if constexpr (ROUNDS == 2) {
        start_d_query(d_query[1], n, 1);
        wait_for<1>(d_query[0]), hand_over(d_query[0], n, flags, 0);
      }
      wait_for<0>(d_query[ROUNDS - 1]);
      if (flags & CLOSES) located->key_ring.release(task);
      hand_over(d_query[ROUNDS - 1], n, flags, ROUNDS - 1);
    } else if constexpr (V_KEYFIRST) {
      start_d_query(d_query[0], n, 0);
      wait_for<1>(d_key), wait_for<1>(d_value), located->query_ring.release(n), located->d_out_ring.release(n);
      wait_for<0>(d_query[0]);
      if (flags & CLOSES) located->key_ring.release(task);
      hand_over(d_query[0], n, flags, 0);
    } else {
      start_d_query(d_query[0], n, 0);
      start_product<Data>(d_key, last, located->queries[stage], 0, true, 64 * (HALVES - 1));
      if (V_PEEK && !(flags & CLOSES)) next = wait_for_step(n + 1);
      wait_for<1>(d_query[0]), located->d_out_ring.release(n);
      if (flags & CLOSES) located->key_ring.release(task);
      hand_over(d_query[0], n, flags, 0);
      wait_for<0>(d_key), wait_for<0>(d_value), located->query_ring.release(n);
    }
  }

  __device__ __forceinline__ void run() {
#pragma unroll 1
    for (u32 n = 0, task = 0, next = ~0u;; ++n) {
      const u32 flags = !V_PEEK || next == ~0u ? wait_for_step(n) : next;
      next = ~0u;
      if (flags & FINISHED) return;
      if (WIDE) located = &locate_once(*located), group = __shfl_sync(FULL_WARP, group, 0);
      if (flags & OPENS) located->key_ring.wait_until_filled(task);
      if (flags & (RAGGED | RAGGED_KEYS)) clear_ragged(n, flags);
      take_step(n, flags, task, next);
      if (!(flags & CLOSES)) continue;
      finish_task<CONSUMER_THREADS / 32>(p, Task(located->steps[n].task), d_key, corner_in(KEY_WIDTH), d_value,
                                         corner_in(VALUE_WIDTH));
      ++task;
    }
  }
};
