// Finds the threshold of the k largest of many keys (radix select), without sorting or moving them.
//
// Each round counts the keys in 256 bins, and goes on with the bin that holds the k-th largest. A bin is only a count,
// so none can overflow, and four rounds settle any 32-bit keys however they cluster or tie.
#pragma once
#include "include/search.cuh"
#include "include/team.cuh"

// Maps floats to integers of the same order, with -0 equal to 0. Low bits that are zero in the float stay zero.
__device__ inline int key_of(float value) {
  const int bits = bit_cast<int>(value);
  return bits < 0 ? -(bits & 0x7fffffff) : bits;
}

__device__ inline float value_of(int key) { return bit_cast<float>(key < 0 ? 0x80000000 | -key : u32(key)); }

constexpr int HIGHEST_KEY = 0x7fffffff;  // a NaN's

// In shared memory.
struct alignas(16) RadixCounts {
  static constexpr int BITS = 8, BINS = 1 << BITS;
  u32 of_block[BINS], of_team[BINS];
};

// The bin that holds the k-th largest key, or -1 if there are fewer.
struct RadixBin {
  int index;
  u32 keys, keys_above;
};

// Every warp finds it for itself. Lane 0 takes the highest bins.
__device__ inline RadixBin bin_of_kth(const u32* counts, u32 k) {
  constexpr int OWN = RadixCounts::BINS / 32;
  const int lane = threadIdx.x % 32, lowest = (31 - lane) * OWN;
  const Vec<u32, OWN> own = load<OWN, 4>(counts + lowest);
  u32 sum = 0;
#pragma unroll
  for (int i = 0; i < OWN; ++i) sum += own[i];
  RadixBin bin = {-1, 0, 0};
  u32 above = warp_running_sum(sum) - sum;
#pragma unroll
  for (int i = OWN - 1; i >= 0; above += own[i--])
    if (above < k && k <= above + own[i]) bin = {lowest + i, own[i], above};
  const u32 finders = __ballot_sync(FULL_WARP, bin.index >= 0);
  return shuffle(bin, finders ? __ffs(finders) - 1 : 0);
}

// Returns a threshold that only the k largest keys and those that tie with the k-th reach. It is at least `low`.
//
// No key may exceed `high`. The closer the two bounds, the fewer rounds. `for_each_key(least, visit)` has to call
// `visit(key)` for each of this thread's keys, and may leave out those below `least`.
template <class Team, class ForEachKey>
__device__ int radix_select(RadixCounts& counts, u32 k, int low, int high, ForEachKey for_each_key) {
  constexpr int BINS = RadixCounts::BINS;
  // The answer lies in [low, high], and k excludes the keys above high. Keys equal to `low` need no counting.
  while (low < high) {
    const u32 first = u32(low) + 1, span = u32(high) - first;
    const int shift = greater(32 - __clz(span) - RadixCounts::BITS, 0);
#pragma unroll 1
    for (int bin = fresh_thread(); bin < BINS; bin += blockDim.x) counts.of_block[bin] = 0;
    __syncthreads();
    for_each_key(low + 1, [&](int key) {
      if (const u32 offset = u32(key) - first; offset <= span) atomicAdd(&counts.of_block[offset >> shift], 1);
    });
    Team::sync();
#pragma unroll 1
    for (int bin = fresh_thread(); bin < BINS; bin += blockDim.x) {
      u32 sum = 0;
#pragma unroll
      for (int rank = 0; rank < Team::BLOCKS; ++rank) sum += Team::in_block(counts, rank).of_block[bin];
      counts.of_team[bin] = sum;
    }
    Team::sync();

    const RadixBin bin = bin_of_kth(counts.of_team, k);
    if (bin.index < 0) break;
    const u32 start = u32(bin.index) << shift;
    low = first + start;
    high = first + lesser(start + ((1u << shift) - 1), span);
    k -= bin.keys_above;
    if (k == bin.keys) break;
  }
  return low;
}
