// Two bits for each score say whether it is chosen. From those, a block lists its chosen scores in order.
#pragma once
#include "indexer/top_k/row.cuh"

// The choice: all scores above `key`, and the first `ties` of those that equal it.
struct Cut {
  int key;
  u32 ties;
};

// Of the scores above some level and at it: their bits, or their numbers.
struct Sides { u32 above, at; };

// In shared memory: the bits of a *window*, which is the first WINDOW scores of a block's part, or a later such run.
struct Marks {
  static constexpr int GROUPS = WINDOW / GROUP, WORDS = WINDOW / 32;
  u32 above[WORDS], at[WORDS];
  u32 of_warp[THREADS / 32];

  // Groups and places count from the window's start. Those past its end have no marks, and may be at any level.
  __device__ void set(int group, Sides bits) {
    if (group < GROUPS) reinterpret_cast<u8*>(above)[group] = bits.above, reinterpret_cast<u8*>(at)[group] = bits.at;
  }

  __device__ bool may_be_at_level(int group) const { return group >= GROUPS || reinterpret_cast<const u8*>(at)[group]; }

  // For a score that is marked as at the level, but turns out to be above it or below.
  __device__ void correct(u32 place, bool is_above) {
    if (place >= WINDOW) return;
    atomicAdd(&at[place / 32], -(1u << place % 32));
    if (is_above) atomicAdd(&above[place / 32], 1u << place % 32);
  }

  // Marks these groups by their keys, and returns this thread's numbers.
  __device__ Sides set_by_key(const Row& row, Range groups, int key) {
    Sides counts = {0, 0};
    for_own_groups(groups, [&](int index) {
      const Group scores = widen<float>(row.group(index));
      Sides bits = {0, 0};
#pragma unroll
      for (int i = 0; i < GROUP; ++i) {
        if (key_of_score(scores[i]) > key) bits.above |= 1 << i;
        if (key_of_score(scores[i]) == key) bits.at |= 1 << i;
      }
      set(index - groups.first, bits);
      counts = {counts.above + __popc(bits.above), counts.at + __popc(bits.at)};
    });
    return counts;
  }

  // Adds the window's chosen scores to the list, as indices from `first_index` on. `before` has the numbers of the
  // row's earlier scores, and the result includes these. Each thread takes a run of words.
  __device__ Sides list_chosen(int words, int first_index, u32 ties, Sides before, int* list) {
    const int each = ceil_div(words, THREADS), first = threadIdx.x * each, end = lesser(first + each, words);

    // Both numbers fit one word, since at most K scores are above the cut.
    constexpr int ABOVE_BITS = 14;
    static_assert(K < 1 << ABOVE_BITS && WINDOW < 1 << (32 - ABOVE_BITS));
    const auto after = [&](u32 both) {
      return Sides{before.above + both % (1 << ABOVE_BITS), before.at + (both >> ABOVE_BITS)};
    };
    u32 own = 0;
#pragma unroll 1
    for (int word = first; word < end; ++word) own += __popc(above[word]) + (__popc(at[word]) << ABOVE_BITS);
    const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32, through_lane = warp_running_sum(own);
    if (lane == 31) of_warp[warp] = through_lane;
    __syncthreads();
    const u32 of_a_warp = lane < THREADS / 32 ? of_warp[lane] : 0, of_window = sum_of_warp(of_a_warp);
    const Sides earlier = after(sum_of_warp(lane < warp ? of_a_warp : 0) + through_lane - own);

    int* next = list + chosen_of(earlier, ties);
    u32 ties_left = ties - lesser(earlier.at, ties);
#pragma unroll 1
    for (int word = first; word < end; ++word) {
      u32 tied = ties_left ? at[word] : 0;
#pragma unroll 1
      while (__popc(tied) > ties_left) tied ^= 0x80000000 >> __clz(tied);
      ties_left -= __popc(tied);
#pragma unroll 1
      for (u32 bits = above[word] | tied; bits; bits &= bits - 1) *next++ = first_index + 32 * word + __ffs(bits) - 1;
    }
    __syncthreads();
    return after(of_window);
  }

  __device__ static u32 chosen_of(Sides counts, u32 ties) { return counts.above + lesser(counts.at, ties); }
};
