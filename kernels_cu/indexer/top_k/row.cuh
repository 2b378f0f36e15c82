// A row of scores, read in *groups* of eight. A score's *place* counts from the 16-byte boundary before the row, so
// that a row with any alignment takes the widest loads.
#pragma once
#include "include/numbers.cuh"
#include "include/radix_select.cuh"
#include "include/range.cuh"

constexpr int GROUP = 8, GROUPS_OF_WORD = 32 / GROUP;
using Group = Vec<float, GROUP>;
using StoredGroup = Vec<Score, GROUP>;

// NaN and -inf are never chosen. Their key is NO_KEY, and all others are above FLOOR_KEY.
constexpr int NO_KEY = -HIGHEST_KEY, FLOOR_KEY = -int(INFINITY_BITS);
__device__ inline int key_of_score(float score) { return score > -infinity() ? key_of(score) : NO_KEY; }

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

  // What lies outside the row is NaN.
  __device__ StoredGroup group(int index) const {
    const Score* const from = origin + index * GROUP;
    if (index - first_whole < wholes) return load<GROUP, 16 / sizeof(Score)>(from);
    const Range inside = {places.first - index * GROUP, places.end - index * GROUP};
    using Bits = Access<sizeof(Score)>::Type;
    Vec<Bits, GROUP> bits;
#pragma unroll
    for (int i = 0; i < GROUP; ++i) bits[i] = inside.holds(i) ? reinterpret_cast<const Bits*>(from)[i] : Bits(-1);
    return bit_cast<StoredGroup>(bits);
  }

  // The groups of one of so many blocks. They make whole words of marks.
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
class Shuttle {
 public:
  __device__ Shuttle(const Row& row, Range groups) : row(row), groups(groups), first(groups.first + threadIdx.x) {
    fetch();
  }

  // Calls `visit(index, scores)` for each group.
  template <class Visit> __device__ void pass(Visit visit) {
    while (true) {
#pragma unroll
      for (int i = 0; i < BATCH; ++i)
        if (const int index = first + i * THREADS; index < groups.end) visit(index, widen<float>(held[i]));
      if (!groups.holds(first + step)) break;
      first += step;
      fetch();
    }
    step = -step;
  }

 private:
  const Row row;
  const Range groups;
  int first, step = BATCH * THREADS;
  StoredGroup held[BATCH];

  __device__ void fetch() {
#pragma unroll
    for (int i = 0; i < BATCH; ++i)
      if (const int index = first + i * THREADS; index < groups.end) held[i] = row.group(index);
  }
};
