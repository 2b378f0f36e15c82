// A consumer: one warpgroup, which takes 64 rows of each item through the steps that the producer announces.
//
// Compiled in:
//   PLAIN_SCALE   whether a logit is just a positive multiple of its score
#pragma once
#include "attention/hopper/pipeline.cuh"
#include "attention/weights.cuh"

struct Consumer {
  const Params& p;
  Shared& shared;
  const u32 group;
  u32 tasks = 0;  // that have been closed

  Scores scores;
  Weights weights;  // of the previous step
  Sums sums;
  Softmax softmax;
  bool settled = false;  // whether each row of the warp has a peak, and none that is huge

  __device__ void take_turn() const { meet_at(TURN_OF + group, 256); }
  __device__ void pass_turn() const { arrive_at(TURN_OF + (group + 1 < CONSUMERS ? group + 1 : 0), 256); }

  // Returns the step's flags.
  __device__ u32 wait_for_keys(u32 n) {
    shared.key_ring.wait_until_filled(n);
    if (BOX_KEYS == 0) fence_for_wgmma();
    return __shfl_sync(FULL_WARP, shared.step(n).flags, 0);
  }

  // A weight of 0 does not cancel a NaN, so each warpgroup clears the values that no query sees.
  __device__ void wait_for_values(u32 n, u32 flags) {
    shared.value_ring.wait_until_filled(n);
    if (flags & RAGGED) {
      const Step& step = shared.step(n);
#pragma unroll 1
      for (int row = threadIdx.x % 128 / 8; row < TILE; row += 16)
        if (!step.task.seen.holds(step.first_key + row))
          for (auto& panel : shared.values[n % STAGES].chunks) panel[row][threadIdx.x % 8] = {};
      fence_for_wgmma();
      meet_at(WARPGROUP_MEETS + group, 128);
    }
    if (BOX_KEYS == 0) fence_for_wgmma();
  }

  __device__ void start_scores(u32 n) {
    ::start_scores(scores, shared.queries[tasks % QUERY_STAGES], 64 * group, shared.keys[n % STAGES]);
  }

  __device__ void start_sums(u32 n, u32 flags) {
    ::start_sums<SumOperand>(sums, weights, shared.values[n % STAGES], 0, !(flags & OPENS));
  }

  // Waits for the scores, behind which PENDING products may run, and masks them. Returns what makes logits of them.
  template <int PENDING> __device__ __forceinline__ float finish_scores(u32 n, u32 flags) {
    const Step& step = shared.step(n);
    HiddenBits bits;
    if (MASK_COLUMNS && flags & PARTLY_HIDDEN)
      bits = hidden_bits(p.flashmask, step.task.item, step.task.head, step.first_key);
    const float factor = step.task.factor;
    wait_for<PENDING>(scores);
    shared.key_ring.release(n);
    if (flags & CLOSES) shared.query_ring.release(tasks);
    tasks += flags / CLOSES % 2;

    if (!PLAIN_SCALE)
#pragma unroll
      for (int i = 0; i < TILE / 2; ++i) scores.at(i % 2, i / 2) = p.scoring.logit(scores.at(i % 2, i / 2), factor);
    if (flags & MASKED) apply_mask(p.work.mask, Item(step.task.item), step.first_key, scores);
    if (MASK_COLUMNS && flags & PARTLY_HIDDEN) apply_mask(bits, Item(step.task.item), scores);
    return PLAIN_SCALE ? factor : 1;
  }

  // Moves the peaks as far as the scores need. Returns the factors that are still to be applied to those.
  __device__ __forceinline__ PerRow meet_scores(u32 flags, float factor) {
    const PerRow kept = raise_peaks(softmax, scores, factor);
    if (!(flags & OPENS)) rescale(sums, kept);
    settled = are_settled(softmax);
    if (PLAIN_SCALE && !settled)
#pragma unroll
      for (int i = 0; i < TILE / 2; ++i)
        scores.at(i % 2, i / 2) = multiply(scores.at(i % 2, i / 2), is_plain(softmax[i % 2]) ? 1 : factor);
    return {is_plain(softmax[0]) ? factor : 1, is_plain(softmax[1]) ? factor : 1};
  }

  __device__ __forceinline__ void meet_and_weigh(u32 flags, float factor) {
    add_mass(softmax, make_weights<SumOperand>(softmax, scores, meet_scores(flags, factor), weights));
  }

  __device__ void wait_for_sums(u32 n) {
    wait_for<0>(sums);
    shared.value_ring.release(n);
  }

  // After step n, which closed its task.
  __device__ __forceinline__ void store_and_clear(u32 n, u32 flags) {
    store_rows(p.results, shared.step(n).task, flags & WHOLE, softmax, sums);
    softmax[0] = softmax[1] = {};
  }

  __device__ __forceinline__ void run() {
    u32 n = 0, previous_flags = wait_for_keys(0);
    if (previous_flags & FINISHED) return;
    if (group == CONSUMERS - 1) pass_turn();
    shared.query_ring.wait_until_filled(0);
    start_scores(0);
    meet_and_weigh(OPENS, finish_scores<0>(0, previous_flags));

#pragma unroll 1
    for (u32 flags = wait_for_keys(++n); !(flags & FINISHED); ++n) {
      if (flags & OPENS) shared.query_ring.wait_until_filled(tasks);
      take_turn();
      start_scores(n);
      wait_for_values(n - 1, previous_flags);
      start_sums(n - 1, previous_flags);
      pass_turn();
      const float factor = finish_scores<1>(n, flags);
      wait_for_sums(n - 1);
      if (flags & OPENS) store_and_clear(n - 1, previous_flags);
      if (flags & OPENS || !settled || !weigh_by_old_peaks<SumOperand>(softmax, scores, factor, weights))
        meet_and_weigh(flags, factor);
      previous_flags = flags, flags = wait_for_keys(n + 1);
    }

    if (group == 0) take_turn();  // the last one that was passed
    wait_for_values(n - 1, previous_flags);
    start_sums(n - 1, previous_flags);
    wait_for_sums(n - 1);
    store_and_clear(n - 1, previous_flags);
  }
};
