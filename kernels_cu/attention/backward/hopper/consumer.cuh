// A consumer: one of the two warpgroups that compute the steps.
#pragma once
#include "attention/backward/hopper/pipeline.cuh"

// It is a template so that the products of the other kind of shape are not compiled.
template <bool IS_WIDE = WIDE> struct Consumer {
  // The scores come in *strips* of as many queries as the registers hold.
  static constexpr int STRIP = WIDE ? 32 : 64, STRIPS = WIDE ? 1 : TILE_QUERIES / STRIP;
  using Weights = LeftOperand<16, STRIP>;
  using DQuery = Accumulators<16, 64>;

  const Params& p;
  Shared* shared;
  u32 group, warp;  // the warpgroup, and the warp within it

  Accumulators<16, KEY_WIDTH / (WIDE ? 2 : 1)> d_key;
  Accumulators<16, VALUE_WIDTH / (WIDE ? 2 : 1)> d_value;
  // While products run, other reads of shared memory take hundreds of cycles. So these are read between products.
  PerColumn<STRIP> lse, minus_delta;

  // The corner of this warp's part of a matrix that has a row for each of the block's keys.
  __device__ Corner corner_in(int columns) const {
    return WIDE ? Corner{int(16 * warp), int(group * columns / 2)} : Corner{int(64 * group + 16 * warp), 0};
  }

  // The same place among all of the task's keys.
  __device__ static Corner in_task(Corner own) { return {own.top + int(place_in_pair()) * BLOCK_KEYS, own.left}; }

  __device__ Corner corner_in_round() const {
    return STRIPS == 2 ? Corner{int(64 * group + 16 * warp), 0} : Corner{int(16 * warp), int(64 * group)};
  }

  __device__ static void meet() { fence_for_wgmma(), meet_at(CONSUMERS_MEET, CONSUMER_THREADS); }

  __device__ __forceinline__ void read_statistics(u32 n, int strip) {
    const Statistics& statistics = shared->statistics[n % STAGES];
    const int left = corner_in(TILE_QUERIES).left + strip * STRIP;
    minus_delta.read(statistics.minus_delta + left), lse.read(statistics.lse + left);
  }

  // Returns the step's flags.
  __device__ __forceinline__ u32 wait_for_step(u32 n) {
    shared->query_ring.wait_until_filled(n);
    return __shfl_sync(FULL_WARP, shared->steps[n].flags, 0);
  }

  // The TMA has fetched rows that are another sequence's or nobody's, and 0 times NaN would be NaN.
  template <int COUNT, int WIDTH> __device__ static void clear_others(Panels<COUNT, WIDTH>& tile, int top, Range kept) {
#pragma unroll 1
    for (int row = fresh_thread() / 8; row < COUNT; row += CONSUMER_THREADS / 8)
      if (!kept.holds(top + row))
        for (auto& panel : tile.chunks) panel[row][fresh_thread() % 8] = {};
    __syncwarp();
  }

  __device__ __forceinline__ void clear_ragged(u32 n, u32 flags) {
    const Step& step = shared->steps[n];
    if (flags & RAGGED) {
      const Range seeing = p.seeing_queries(step.task.sequence);
      shared->d_out_ring.wait_until_filled(n);
      clear_others(shared->queries[n % STAGES], step.first_query, seeing);
      clear_others(shared->d_outs[n % STAGES], step.first_query, seeing);
    }
    if (flags & RAGGED_KEYS) {
      const Range seen = p.seen_keys(step.task.sequence);
      const int top = step.task.first_key, own = place_in_pair();
      clear_others(shared->keys, top + own * BLOCK_KEYS, seen);
      clear_others(shared->values, top + own * BLOCK_KEYS, seen);
      if (PAIRED) clear_others(shared->partners_keys(), top + !own * BLOCK_KEYS, seen);
    }
    meet();
  }

  // Computes a strip of P^T and dS^T, and stores dS^T in shared memory. It stores P^T too if WIDE, and else starts dV.
  __device__ __forceinline__ void find_weights(u32 n, u32 flags, int strip, Weights& probabilities, Weights& d_scores) {
    const u32 stage = n % STAGES, top = WIDE ? 0 : 64 * group;
    const Corner corner{corner_in(TILE_QUERIES).top, corner_in(TILE_QUERIES).left + strip * STRIP};
    Accumulators<16, STRIP> scores, d_probabilities;
    if (strip == 0) read_statistics(n, 0);
    if (!DROPOUT) {  // were these set between the two products, ptxas would add a wait
      minus_delta.fill(d_probabilities);
      pin_registers(registers_of<STRIP>(d_probabilities));
    }
    start_product_of_rows<Data>(scores, shared->keys, top, shared->queries[stage], corner.left);
    if (strip == 0) shared->d_out_ring.wait_until_filled(n);
    start_product_of_rows<Data, !DROPOUT>(d_probabilities, shared->values, top, shared->d_outs[stage], corner.left);

    const StepOptions options(p.scoring, shared->steps[n], in_task(corner));
    HiddenQueries<16, STRIP> hidden;
    if (flags & MASKED) hidden.find(p, shared->steps[n], flags, in_task(corner));
    wait_for<1>(scores);
    if (flags & MASKED) find_probabilities(p.scoring, options, scores, lse, hidden, probabilities);
    else find_probabilities(p.scoring, options, scores, lse, NoneHidden(), probabilities);
    if (strip + 1 < STRIPS) read_statistics(n, strip + 1);
    if constexpr (IS_WIDE) store_slab(shared->probabilities(n), corner.top, corner.left, probabilities);
    else start_product<Data>(d_value, probabilities, shared->d_outs[stage], 0, true, corner.left);

    wait_for<WIDE ? 0 : 1>(d_probabilities);
    const float* minus_deltas = shared->statistics[stage].minus_delta + corner.left;
    find_d_scores(p.scoring.dropout, scores, d_probabilities, minus_deltas, d_scores);
    store_slab(shared->d_scores(n), corner.top, corner.left, d_scores);
  }

  __device__ void start_d_query(DQuery& d_query, u32 n, int round) {
    start_product_of_columns<Data>(d_query, shared->d_scores(n), STRIPS == 2 ? 64 * group : 0, shared->keys,
                                   round * ROUND_COLUMNS + corner_in_round().left);
  }

  // Gives a round of dQ to its writer. If no other task is left to add to it, this stores the result instead.
  __device__ __forceinline__ void hand_over(DQuery& d_query, u32 n, u32 flags, int round) {
    const u32 number = n * BLOCK_ROUNDS + round % BLOCK_ROUNDS, writer = number % WRITERS;
    const Corner corner = corner_in_round();
    const int rows = flags & RAGGED ? __shfl_sync(FULL_WARP, shared->steps[n].query_rows(), 0) : TILE_QUERIES;
    const Sums<ROUND_COLUMNS> sums{shared->rounds[writer % Shared::BUFFERS], rows, columns_of(round)};
    Barrier& filled = shared->round_ring.filled[writer];
    shared->wait_for_buffer(number);
    if (!(flags & COMPLETES)) {
      sums.store_from(d_query, corner);
      filled.arrive();
      return;
    }
    shared->fetched[writer].wait(number / WRITERS % 2);
    if (__shfl_sync(FULL_WARP, shared->has_sums[writer], 0)) sums.add_into(d_query, corner);
    filled.arrive();
    store_d_query(p, shared->steps[n], d_query, {corner.top, round * ROUND_COLUMNS + corner.left});
    __syncwarp();
  }

  // Returns the flags of the task's next step, if there is one. It waits for them while its last products run.
  __device__ __forceinline__ u32 take_step(u32 n, u32 flags, u32 task) {
    const auto& queries = shared->queries[n % STAGES];
    Weights probabilities[STRIPS], d_scores[STRIPS];
    DQuery d_query;
#pragma unroll
    for (int strip = 0; strip < STRIPS; ++strip) {
      find_weights(n, flags, strip, probabilities[strip], d_scores[strip]);
      if (strip + 1 == STRIPS) meet(), start_d_query(d_query, n, 0);
      start_product<Data>(d_key, d_scores[strip], queries, 0, true, strip * STRIP);
    }
    const u32 next = flags & CLOSES ? 0 : wait_for_step(n + 1);
    wait_for<1>(d_query), shared->d_out_ring.release(n);
    if (flags & CLOSES) shared->key_ring.release(task);
    hand_over(d_query, n, flags, 0);
    wait_for<0>(d_key), wait_for<0>(d_value), shared->query_ring.release(n);
    return next;
  }

  // A WIDE shape has one stage, so dQ comes last, and the next queries and d_out arrive meanwhile.
  __device__ __forceinline__ void take_wide_step(u32 n, u32 flags, u32 task) {
    // Its 80 descriptors would otherwise be computed before the loop, and be spilled.
    shared = &locate_once(*shared), group = __shfl_sync(FULL_WARP, group, 0);
    Weights probabilities, d_scores;
    DQuery d_query[BLOCK_ROUNDS];
    const int first_round = place_in_pair();
    find_weights(n, flags, 0, probabilities, d_scores);
    meet();
    if (PAIRED && fresh_thread() == 0)
      send_bulk(&shared->partners_d_scores(n), &shared->d_scores(n), sizeof(shared->d_scores(n)),
                shared->received[n % 2], partner());
    start_product<Data>(d_key, shared->d_scores(n), shared->queries[0], corner_in(KEY_WIDTH).left);
    // Issuing more products first would delay the next queries, whose trip from the L2 cache takes longer than they do.
    wait_for<0>(d_key), shared->query_ring.release(n);
    start_product<Data>(d_value, shared->probabilities(n), shared->d_outs[0], corner_in(VALUE_WIDTH).left);
    start_d_query(d_query[0], n, first_round);
    wait_for<1>(d_value), shared->d_out_ring.release(n);
    if constexpr (IS_WIDE && PAIRED) {
      shared->received[n % 2].wait(n / 2 % 2);
      start_product_of_columns<Data, true>(d_query[0], shared->partners_d_scores(n), 0, shared->partners_keys(),
                                           corner_in_round().left);
    } else if constexpr (ROUNDS == 2) {
      start_d_query(d_query[1], n, 1);
      wait_for<1>(d_query[0]), hand_over(d_query[0], n, flags, 0);
    }
    wait_for<0>(d_query[BLOCK_ROUNDS - 1]);
    if (flags & CLOSES) shared->key_ring.release(task);
    hand_over(d_query[BLOCK_ROUNDS - 1], n, flags, first_round + BLOCK_ROUNDS - 1);
  }

  __device__ __forceinline__ void run() {
#pragma unroll 1
    for (u32 n = 0, task = 0, next = wait_for_step(0);; ++n) {
      const u32 flags = next;
      if (flags & FINISHED) return;
      if (flags & OPENS) shared->key_ring.wait_until_filled(task);
      if (flags & (RAGGED | RAGGED_KEYS)) clear_ragged(n, flags);
      if constexpr (IS_WIDE) take_wide_step(n, flags, task);
      else next = take_step(n, flags, task);
      if (flags & CLOSES) {
        finish_task<CLUSTER * CONSUMER_THREADS / 32>(p, shared->steps[n].task, d_key, in_task(corner_in(KEY_WIDTH)),
                                                     d_value, in_task(corner_in(VALUE_WIDTH)));
        ++task;
      }
      if (WIDE || flags & CLOSES) next = wait_for_step(n + 1);
    }
  }
};
