// Two bits for each score say whether it is chosen. From those, a block lists its chosen scores in order.
#pragma once
#include "indexer/top_k/row.cuh"

// The scores above some level and those at it, as bit masks or as counts.
struct Sides { u32 above, at; };

// The choice: all scores above `key`, and the first `ties` of those that equal it.
struct Cut {
  int key;
  u32 ties;

  // How many of a row's first scores are chosen, given how many of them are above the cut and at it.
  __device__ u32 chosen_of(Sides counts) const { return counts.above + lesser(counts.at, ties); }
};

// In shared memory: the chosen indices. With a gap after every 32, lanes that each list a full word use all banks.
struct List {
  int entries[K + K / 32];

  __device__ int& operator[](u32 i) { return entries[i + i / 32]; }

  // Puts `first` plus the number of each set bit from entry `start` on, and returns the end. Finding a bit takes long,
  // and a branch longer. So four are found at once, and the last one is repeated if there are fewer.
  __device__ u32 add(u32 start, u32 bits, int first) {
    const u32 end = start + __popc(bits);
#pragma unroll 1
    for (; start < end; start += 4) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        (*this)[lesser(start + i, end - 1)] = first + 31 - __clz(bits & -bits);
        bits = start + i < end - 1 ? bits & (bits - 1) : bits;
      }
    }
    return end;
  }
};

// In shared memory: the bits of a *window*, which is the first WINDOW scores of a block's part, or a later such run.
struct Marks {
  static constexpr int GROUPS = WINDOW / GROUP, WORDS = WINDOW / 32;
  u32 above[WORDS], at[WORDS];
  u32 warp_sums[THREADS / 32];

  // Groups and places count from the window's start. Those past its end have no marks, and may be at any level.
  __device__ void set(int group, Sides bits) {
    if (group < GROUPS) reinterpret_cast<u8*>(above)[group] = bits.above, reinterpret_cast<u8*>(at)[group] = bits.at;
  }

  __device__ bool may_be_at_level(int group) const { return group >= GROUPS || reinterpret_cast<const u8*>(at)[group]; }

  // Corrects the marks of a score that was taken to be at the level, but turns out to be above it or below.
  __device__ void correct(u32 place, bool is_above) {
    if (place >= WINDOW) return;
    atomicAdd(&at[place / 32], -(1u << place % 32));
    if (is_above) atomicAdd(&above[place / 32], 1u << place % 32);
  }

  // Marks these groups by their keys, and returns this thread's counts.
  __device__ Sides set_by_key(const Row& row, Range groups, int key) {
    Sides counts = {0, 0};
    for_own_groups(groups, [&](int index) {
      const Group scores = row.group(index).widened();
      Sides bits = {0, 0};
#pragma unroll
      for (int i = 0; i < GROUP; ++i) {
        const int own = key_of_score(scores[i]);
        bits = {bits.above | u32(own > key) << i, bits.at | u32(own == key) << i};
      }
      set(index - groups.first, bits);
      counts = {counts.above + __popc(bits.above), counts.at + __popc(bits.at)};
    });
    return counts;
  }

  // Adds the window's chosen scores to the list, as indices from `first_index` on. `before` has the counts of the
  // row's earlier scores, and the result includes these. Each thread takes a run of words.
  __device__ Sides list_chosen(int words, int first_index, Cut cut, Sides before, List& list) {
    const int each = ceil_div<u32>(words, THREADS), first = threadIdx.x * each, end = lesser(first + each, words);

    // Both counts fit one word, since at most K scores are above the cut.
    constexpr int ABOVE_BITS = 14;
    static_assert(K < 1 << ABOVE_BITS && WINDOW < 1 << (32 - ABOVE_BITS));
    const auto after = [&](u32 both) {
      return Sides{before.above + both % (1 << ABOVE_BITS), before.at + (both >> ABOVE_BITS)};
    };
    u32 own = 0;
#pragma unroll 1
    for (int word = first; word < end; ++word) own += __popc(above[word]) + (__popc(at[word]) << ABOVE_BITS);
    const RunningSum sums = block_running_sum(own, warp_sums);
    const Sides earlier = after(sums.before);

    u32 next = cut.chosen_of(earlier), ties_left = cut.ties - lesser(earlier.at, cut.ties);
#pragma unroll 1
    for (int word = first; word < end; ++word) {
      u32 tied = ties_left ? at[word] : 0;
#pragma unroll 1
      while (__popc(tied) > ties_left) tied ^= 0x80000000 >> __clz(tied);
      ties_left -= __popc(tied);
      next = list.add(next, above[word] | tied, first_index + 32 * word);
    }
    __syncthreads();
    return after(sums.total);
  }
};
