// The first pass over a row: a histogram, whose bins are fitted to a sample of the scores.
//
// A higher score never falls into a lower bin, whatever the sample. So a poor one costs time, and changes no result.
#pragma once
#include "indexer/top_k/marks.cuh"

constexpr int BINS = 1024;

// The bins have equal widths. The two at the ends take all scores beyond them, and bin 0 takes NaN too.
struct Bins {
  float scale, offset;

  // The bits of a subnormal float are an integer, so the product is also the conversion.
  __device__ int of(float score) const {
    return bit_cast<int>(multiply_subnormal(fma_saturated(score, scale, offset), bit_cast<float>(BINS - 1)));
  }

  // Signs are shifted in, which takes fewer instructions than comparisons.
  __device__ Sides sides_of(const Group& scores, int bin) const {
    u32 above = 0, below = 0;
#pragma unroll
    for (int i = GROUP - 1; i >= 0; --i) {
      const int own = of(scores[i]);
      above = __funnelshift_l(bin - own, above, 1), below = __funnelshift_l(own - bin, below, 1);
    }
    return {above, above ^ below ^ 0xff};
  }
};

// The group that a lane adds to the sample.
__device__ inline StoredGroup sample_of(const Row& row) {
  return row.group(u64(row.places.end) * (2 * threadIdx.x + 1) / (64 * GROUP));
}

// One warp calls this. It fits the bins around the likely value of the K-th largest score.
__device__ inline Bins fit_bins(const Group& sample, int length) {
  // Scores beyond these would stretch the bins too far. Masks have such values.
  constexpr float LOWEST = -9999, HIGHEST = 0x1p100f;
  // A lane's `top` is the best of length / K scores, of which one is chosen on average. So the least of the 32 tops is
  // nearly always below the cut.
  float least = HIGHEST, most = LOWEST, top = LOWEST;
#pragma unroll
  for (int i = 0; i < GROUP; ++i) {
    const float score = LOWEST < sample[i] && sample[i] < HIGHEST ? sample[i] : not_a_number();
    least = fminf(least, score), most = fmaxf(most, score);
    if (length >= greater(i + 1, 2) * K) top = most;
  }
  const bool have_tops = __ballot_sync(FULL_WARP, top == LOWEST) == 0;
  const float high = value_of(max_of_warp(key_of(most)));
  const float low = fminf(value_of(min_of_warp(key_of(have_tops ? top : least))), high);

  // The row's tails reach past the sample's. And over fewer floats, the offset would be too coarse.
  const float scale = __fdividef(1, fmaxf(fmaxf(1.75f * (high - low), 0x1p-15f * fabsf(low)), 1 / HIGHEST));
  return {scale, fmaf(-low, scale, 1.0f / 16)};
}

// The sums of a word in shared memory: over all of the team's blocks, and over those before this one.
struct Sums { u32 of_team, before; };

template <class Team> __device__ Sums sum_blocks(const u32& word) {
  Sums sums = {0, 0};
#pragma unroll
  for (int rank = 0; rank < Team::BLOCKS; ++rank) {
    const u32 value = Team::in_block(word, rank);
    sums.of_team += value;
    sums.before += rank < Team::rank() ? value : 0;
  }
  return sums;
}

// The bin that holds the K-th largest score.
struct Crossing {
  int bin;
  u32 scores, wanted;               // how many it holds, and how many of those are chosen. Bin 0 has no true count
  u32 above_before, within_before;  // the scores above it and in it that the team's earlier blocks have
};

// In shared memory.
struct alignas(16) Histogram {
  static constexpr int OWN = BINS / THREADS, SECTION = BINS / 32;
  u32 of_bin[BINS];
  u32 above_section[32];
  u32 warp_sums[THREADS / 32];

  // With K scores in bin 0, the K-th largest is in some bin.
  __device__ void clear() {
#pragma unroll
    for (int first = 0; first < BINS; first += THREADS) of_bin[first + threadIdx.x] = first + threadIdx.x ? 0 : K;
  }

  // From sm_80 on, the lanes that add 1 to the same word do so at once, which costs less than a branch.
  __device__ void add(int bin) {
    if (ARCH >= 80 || bin > 0) atomicAdd(&of_bin[bin], 1);
  }

  // The whole team calls this once its counts are complete. One thread of each block calls `found(crossing)`.
  template <class Team, class Found> __device__ void find_crossing(u32 warp, Found found) {
    const auto try_bin = [&](int bin, Sums above, Sums through) {
      if (above.of_team < K && K <= through.of_team)
        found(Crossing{bin, through.of_team - above.of_team, K - above.of_team, above.before,
                       through.before - above.before});
    };

    // Each thread takes a run of bins, from the highest down.
    const int first = BINS - OWN * (threadIdx.x + 1);
    const auto own = load<OWN, 4>(of_bin + first);
    u32 sum = 0;
#pragma unroll
    for (int i = 0; i < OWN; ++i) sum += own[i];
    u32 above = block_running_sum(sum, warp_sums).before;
    if constexpr (Team::BLOCKS == 1) {
      if (K <= above || above + sum < K) return;
#pragma unroll
      for (int i = OWN - 1; i >= 0; above += own[i--]) try_bin(first + i, {above, 0}, {above + own[i], 0});
    } else {
      // Each bin takes in those above it. One warp can then search the team's, in two trips to the other blocks.
      if ((first + OWN) % SECTION == 0) above_section[first / SECTION] = above;
#pragma unroll
      for (int i = OWN - 1; i >= 0; --i) of_bin[first + i] = above += own[i];
      Team::publish();
      if (warp > 0) return;
      const u32 lane = threadIdx.x;
      const Sums sections = sum_blocks<Team>(above_section[lane]);
      const int section = __popc(__ballot_sync(FULL_WARP, sections.of_team >= K)), bin = section * SECTION + lane;
      const Sums through = sum_blocks<Team>(of_bin[bin]);
      const Sums above_all = shuffle(sections, section), through_next = shuffle(through, (lane + 1) % 32);
      try_bin(bin, lane == 31 ? above_all : through_next, through);
    }
  }
};
