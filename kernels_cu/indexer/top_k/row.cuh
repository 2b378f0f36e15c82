// A row of scores, read in *groups* of eight. A score's *place* counts from the 16-byte boundary before the row, so
// that a row with any alignment takes the widest loads.
#pragma once
#include "include/numbers.cuh"
#include "include/radix_select.cuh"
#include "include/range.cuh"

constexpr int GROUP = 8, GROUPS_OF_WORD = 32 / GROUP;
using Group = Vec<float, GROUP>;

// A group is held as words, or else each 16-bit score would take a register.
struct StoredGroup {
  Vec<u32, GROUP * sizeof(Score) / 4> words;
  __device__ Group widened() const { return widen<float>(bit_cast<Vec<Score, GROUP>>(words)); }
};

// NaN and -inf are never chosen. Their key is NO_KEY, and all others are above FLOOR_KEY.
constexpr int NO_KEY = -HIGHEST_KEY, FLOOR_KEY = -int(INFINITY_BITS);
__device__ inline int key_of_score(float score) {
  const int key = key_of(score);
  return score > -infinity() ? key : NO_KEY;
}

struct Row {
  const Score* origin;
  Range places;
  u32 first_whole, wholes;  // the groups that lie within the row

  __device__ Row(const Score* scores, i64 start, int length) {
    const int skipped = reinterpret_cast<u64>(scores + start) % 16 / sizeof(Score);
    origin = scores + shuffle(start - skipped, 0);  // or else each load would compute the address
    places = {skipped, skipped + length};
    first_whole = skipped > 0;
    wholes = greater(places.end / GROUP - int(first_whole), 0);
  }

  __device__ int length() const { return places.end - places.first; }
  __device__ float operator[](int place) const { return widen(origin[place]); }

  __device__ bool is_whole(int index) const { return index - first_whole < wholes; }
  __device__ StoredGroup whole_group(int index) const {
    return {load<sizeof(StoredGroup) / 4, 4>(reinterpret_cast<const u32*>(origin + index * GROUP))};
  }

  // What lies outside the row is NaN.
  __device__ StoredGroup group(int index) const {
    if (is_whole(index)) return whole_group(index);
    const Score* const from = origin + index * GROUP;
    const Range inside = {places.first - index * GROUP, places.end - index * GROUP};
    using Bits = Access<sizeof(Score)>::Type;
    Vec<Bits, GROUP> bits;
#pragma unroll
    for (int i = 0; i < GROUP; ++i) bits[i] = inside.holds(i) ? reinterpret_cast<const Bits*>(from)[i] : Bits(-1);
    return bit_cast<StoredGroup>(bits);
  }

  // The groups that block `rank` of `blocks` takes. They fill whole words of marks.
  __device__ Range part(u32 rank, u32 blocks) const {
    const int words = ceil_div<u32>(places.end, 32), each = ceil_div<u32>(words, blocks);
    return {lesser<int>(rank * each, words) * GROUPS_OF_WORD, lesser<int>((rank + 1) * each, words) * GROUPS_OF_WORD};
  }
};

// Calls `visit(index)` for this thread's groups. The threads of a block take turns.
template <class Visit> __device__ void for_own_groups(Range groups, Visit visit) {
#pragma unroll 1
  for (int index = groups.first + threadIdx.x; index < groups.end; index += THREADS) visit(index);
}

// Goes through the same groups with BATCH of them in flight, forwards and then backwards. So the second pass starts
// with what is still in registers, and goes on with what is likeliest to be in a cache. The first loads start at once.
template <int BATCH> class Shuttle {
 public:
  __device__ Shuttle(const Row& row, Range groups) : row(row), groups(groups), first(groups.first + threadIdx.x) {
    fetch();
  }

  // Calls `visit(index, scores)` for each group. That returns a bit for each score, and `follow_up(place)` is called
  // for those that are set. They are gathered in a word, so that there is one copy of it, which the lanes run together.
  template <class Visit, class FollowUp> __device__ void pass(Visit visit, FollowUp follow_up) {
    static_assert(BATCH <= GROUPS_OF_WORD);
    while (true) {
      u32 bits = 0;
#pragma unroll
      for (int i = 0; i < BATCH; ++i)
        if (const int index = first + i * THREADS; index < groups.end)
          bits |= visit(index, held[i].widened()) << i * GROUP;
#pragma unroll 1
      while (bits) {
        const u32 bit = 31 - __clz(bits);
        bits ^= 1u << bit;
        follow_up((first + bit / GROUP * THREADS) * GROUP + bit % GROUP);
      }
      if (!groups.holds(first + step)) break;
      first += step;
      fetch();
    }
    step = -step;
  }

  template <class Visit> __device__ void pass(Visit visit) {
    pass([&](int index, const Group& scores) { return visit(index, scores), 0u; }, [](int) {});
  }

 private:
  const Row row;
  const Range groups;
  int first, step = BATCH * THREADS;
  StoredGroup held[BATCH];

  // Nearly all threads have only whole groups, whose loads need no branches.
  __device__ void fetch() {
    bool are_whole = true;
#pragma unroll
    for (int i = 0; i < BATCH; ++i)
      are_whole &= (first + i * THREADS >= groups.end) | row.is_whole(first + i * THREADS);
    if (are_whole) fill([&](int index) { return row.whole_group(index); });
    else fill([&](int index) { return row.group(index); });
  }

  template <class Load> __device__ void fill(Load group) {
#pragma unroll
    for (int i = 0; i < BATCH; ++i)
      if (const int index = first + i * THREADS; index < groups.end) held[i] = group(index);
  }
};
