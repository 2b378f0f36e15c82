// A consumer: one warpgroup, which takes 64 rows of each work tile through the steps that the producer announces.
#pragma once
#include "attention/hopper/pipeline.cuh"

struct Consumer {
  const Params& p;
  Shared& shared;
  const u32 group;

  Scores scores;
  Probabilities probabilities;  // of the previous step
  Output output;
  Softmax softmax;
  RowOptions options;

  __device__ void take_turn() const {
    if (CONSUMERS > 1) meet_at(TURN_OF + group, 256);
  }

  __device__ void pass_turn() const {
    if (CONSUMERS > 1) arrive_at(TURN_OF + (group + 1 < CONSUMERS ? group + 1 : 0), 256);
  }

  // Returns the step's flags.
  __device__ u32 wait_for_keys(u32 n) {
    shared.key_ring.wait_until_filled(n);
    if (BOX_KEYS == 0) fence_for_wgmma();
    return __shfl_sync(FULL_WARP, shared.step(n).flags, 0);
  }

  // Most caches hold garbage past a sequence's end. Each warpgroup zeroes those values, or redo.cuh would run often.
  __device__ void wait_for_values(u32 n, u32 flags) {
    shared.value_ring.wait_until_filled(n);
    if (flags & RAGGED) {
      const Range seen = shared.task_of(flags).seen;
      const int first_key = shared.step(n).first_key;
#pragma unroll
      for (int top = 0; top < TILE_KEYS; top += 16)
        if (const int row = top + threadIdx.x % 128 / 8; !seen.holds(first_key + row))
          for (auto& panel : shared.values[n % STAGES].chunks) panel[row][threadIdx.x % 8] = {};
      fence_for_wgmma();
      meet_at(WARPGROUP_MEETS + group, 128);
    }
    if (BOX_KEYS == 0) fence_for_wgmma();
  }

  __device__ void start_scores(u32 n, u32 flags) {
    start_product_of_rows<Data>(scores, shared.queries[flags / TASK % QUERY_STAGES], 64 * group,
                                shared.keys[n % STAGES]);
  }

  __device__ void start_output(u32 n, u32 flags) {
    start_product<ValueOperand>(output, probabilities, shared.values[n % STAGES], 0, !(flags & OPENS));
  }

  // Waits for the scores and masks them, while PENDING later products may still run. Returns the factor that turns the
  // scores into logits.
  template <int PENDING> __device__ __forceinline__ float finish_scores(u32 n, u32 flags) {
    const Task& task = shared.task_of(flags);
    const int first_key = shared.step(n).first_key;
    HiddenBits bits;
    if (MASK_COLUMNS && flags & PARTLY_HIDDEN)
      bits.read(task.tile.query_of(top_row()) - task.tile.query_of(0),
                [&](int i) { return *shared.hidden_from(n, i); });
    if ((ALIBI || DROPOUT) && flags & OPENS) options.open(p.scoring, WorkTile(task.tile));
    float factor = task.score_factor;
    wait_for<PENDING>(scores);
    shared.key_ring.release(n);
    if (flags & CLOSES) shared.query_ring.release(flags / TASK);

    factor = p.scoring.apply(scores, {factor, factor});
    options.add_bias(scores, first_key);
    if (flags & MASKED) apply_mask(p.schedule.mask, WorkTile(task.tile), first_key, scores);
    if (MASK_COLUMNS && flags & PARTLY_HIDDEN) apply_mask(bits, WorkTile(task.tile), scores);
    return factor;
  }

  __device__ __forceinline__ void update_softmax(u32 flags, float factor) {
    const PerRow<16> kept = softmax.raise_max(scores, factor);
    if (!(flags & OPENS)) output.scale_rows(kept);
    softmax.add<ValueOperand>(scores, factor, probabilities);
  }

  __device__ __forceinline__ void drop(u32 n) {
    options.drop(p.scoring.dropout, probabilities, shared.step(n).first_key);
  }

  __device__ void wait_for_output(u32 n) {
    wait_for<0>(output);
    shared.value_ring.release(n);
  }

  // Stores a task's result after its last step, and resets the softmax.
  __device__ __forceinline__ void store_and_clear(u32 flags) {
    const Task& task = shared.task_of(flags);
    store_output(p, WorkTile(task.tile), softmax, output, task.value_scale);
    softmax = {};
  }

  __device__ __forceinline__ void run() {
    u32 n = 0, previous_flags = wait_for_keys(0);
    if (previous_flags & FINISHED) return;
    if (group == CONSUMERS - 1) pass_turn();
    shared.query_ring.wait_until_filled(0);
    take_turn();  // so that the first warpgroup's softmax overlaps the second one's product
    start_scores(0, 0);
    pass_turn();
    update_softmax(OPENS, finish_scores<0>(0, previous_flags));
    drop(0);

#pragma unroll 1
    for (u32 flags = wait_for_keys(++n); !(flags & FINISHED); ++n) {
      if (flags & OPENS) shared.query_ring.wait_until_filled(flags / TASK);
      take_turn();
      start_scores(n, flags);
      wait_for_values(n - 1, previous_flags);
      start_output(n - 1, previous_flags);
      pass_turn();
      const float factor = finish_scores<1>(n, flags);
      wait_for_output(n - 1);
      if (flags & OPENS) store_and_clear(previous_flags);
      // Under ALiBi, the max rises with most steps.
      if (ALIBI || flags & OPENS || !softmax.add_under_old_max<ValueOperand>(scores, factor, probabilities))
        update_softmax(flags, factor);
      drop(n);
      previous_flags = flags, flags = wait_for_keys(n + 1);
    }

    if (group == 0) take_turn();  // consumes the last turn that was passed
    wait_for_values(n - 1, previous_flags);
    start_output(n - 1, previous_flags);
    wait_for_output(n - 1);
    if (p.schedule.has_teams()) meet_at(WARPGROUP_MEETS, 128);  // the partial overwrites the tiles
    store_and_clear(previous_flags);
  }
};
