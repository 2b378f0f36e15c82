// The first pass over a row: a histogram, whose bins are fitted to a sample of the scores.
//
// A higher score never falls into a lower bin, whatever the sample. So a poor one costs time, and changes no result.
#pragma once
#include "indexer/top_k/marks.cuh"

constexpr int SECTION = 32, BINS = 32 * SECTION;

// Of equal width. The two at the ends take all scores beyond them, and bin 0 takes NaN too.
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

// For one warp: bins around the likely value of the K-th largest score. Huge ones, such as a mask's, are left out.
__device__ inline Bins fit_bins(const Group& sample, int length) {
  constexpr float HUGE_SCORE = 0x1p100f;
  float least = HUGE_SCORE, most = -HUGE_SCORE;
#pragma unroll
  for (int i = 0; i < GROUP; ++i)
    if (fabsf(sample[i]) < HUGE_SCORE) least = fminf(least, sample[i]), most = fmaxf(most, sample[i]);
  least = value_of(min_of_warp(key_of(least))), most = value_of(max_of_warp(key_of(most)));
  if (most < least) least = most = 0;

  // Of 32 scores, so many are hardly ever among the K largest. With no such rank, the bins start below the sample.
  const int rank = 8 + int(__fdividef(48 * K, length));
  const int key = rth_of_warp(fabsf(sample[0]) < HUGE_SCORE ? key_of(sample[0]) : NO_KEY, rank);
  const float low = rank <= 32 && key != NO_KEY ? value_of(key) : least - (most - least) / 2;

  // The row's tail reaches past the sample's. And over fewer floats, the offset would be too coarse.
  const float span = fmaxf(fmaxf(1.75f * (most - low), 0x1p-15f * fabsf(low)), 1 / HUGE_SCORE);
  const float scale = __fdividef(1, span);
  return {scale, fmaf(-low, scale, 1.0f / 64)};
}

// Of a word in shared memory, over the team's blocks and over those before this one.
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
  u32 scores, wanted;               // that it has, and that are to be chosen. Bin 0 has no true count
  u32 above_before, within_before;  // the scores above it and in it that the team's earlier blocks have
};

// In shared memory.
struct alignas(16) Histogram {
  u32 of_bin[BINS];
  u32 of_section[32];  // from the highest down

  // With K scores in bin 0, the K-th largest is in some bin.
  __device__ void clear() {
#pragma unroll
    for (int first = 0; first < BINS; first += THREADS) of_bin[first + threadIdx.x] = first + threadIdx.x ? 0 : K;
  }

  // From sm_80 on, the lanes that add 1 to the same word do so at once, which costs less than a branch.
  __device__ void add(int bin) {
    if (ARCH >= 80 || bin > 0) atomicAdd(&of_bin[bin], 1);
  }

  // For one warp, when its block has counted. The lanes start in different banks.
  __device__ void sum_sections() {
    const u32 lane = threadIdx.x;
    u32 sum = 0;
#pragma unroll
    for (int i = 0; i < SECTION; i += 4) {
      const auto four = load<4>(of_bin + (31 - lane) * SECTION + (4 * lane + i) % SECTION);
      sum += four[0] + four[1] + four[2] + four[3];
    }
    of_section[lane] = sum;
  }

  // For the same warp, when all blocks have done that. Only one section's bins have to travel between blocks.
  template <class Team> __device__ Crossing crossing() {
    const int lane = threadIdx.x;
    const Sums sections = sum_blocks<Team>(of_section[lane]);
    const RadixBin section = bin_of_kth<1>({sections.of_team}, K);
    const int first = section.index * SECTION;
    const Sums bins = sum_blocks<Team>(of_bin[first + 31 - lane]);
    const RadixBin bin = bin_of_kth<1>({bins.of_team}, K - section.keys_above);

    Crossing found = {first + bin.index, bin.keys, K - section.keys_above - bin.keys_above, 0, 0};
    if constexpr (Team::BLOCKS > 1) {
      const u32 in_sections = 31 - lane > section.index ? sections.before : 0;
      found.above_before = sum_of_warp(in_sections + (31 - lane > bin.index ? bins.before : 0));
      found.within_before = shuffle(bins.before, 31 - bin.index);
    }
    return found;
  }
};
