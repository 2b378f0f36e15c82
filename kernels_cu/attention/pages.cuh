// From a key's number in its sequence to its place in a cache.
//
// Compiled in:
//   Page        the type of the block table
//   PAGE_SIZE   0 for packed or batched keys, whose "page" is their sequence
#pragma once
#include "attention/batch.cuh"
#include "include/range.cuh"

constexpr u32 PAGE = greater(PAGE_SIZE, 1);

// For EARLY, see TypedIndices.
template <bool EARLY = false> struct PageTable {
  TypedIndices<Page, 2, EARLY> entries;  // [sequence, page]
  int width, pages;                      // of a row, and of the cache
  Fault bad_page;

  // The entry as it is, or -1 if it is not `needed`. Nothing waits for the load before `checked`.
  __device__ Page entry_of(u32 sequence, u32 key, bool needed = true) const {
    return !needed ? -1 : PAGE_SIZE ? entries(sequence, key / PAGE) : KEY_OFFSETS ? 0 : int(sequence);
  }

  // -1 for an entry that is no page of the cache, which is reported if it was `needed`.
  __device__ int checked(Page entry, u32 sequence, u32 key, bool needed = true) const {
    if (PAGE_SIZE == 0) return entry;
    const bool sound = 0 <= entry && entry < pages;
    if (!EARLY && !sound && needed) bad_page.report(sequence * width + key / PAGE, entry);
    return sound ? entry : -1;
  }

  __device__ int page_of(u32 sequence, u32 key) const { return checked(entry_of(sequence, key), sequence, key); }

  // `origin` is the slot of the sequence's key 0.
  __device__ static u32 slot_of(u32 origin, u32 key) { return origin + (PAGE_SIZE ? key % PAGE : key); }
};

__device__ constexpr int common_divisor(int a, int b) { return b ? common_divisor(b, a % b) : a; }

// Where one thread's COUNT neighbouring keys of a tile lie, from a multiple of COUNT on. Their copies could not start
// before the table has answered, so a loader makes this one tile ahead, and calls `check` when it needs it.
template <int COUNT> struct PageLookup {
  static constexpr int RUN = common_divisor(PAGE_SIZE, COUNT), RUNS = COUNT / RUN;  // a run lies in one page

  u32 sequence, origin;
  int first;
  Range wanted;
  Page pages[RUNS];

  PageLookup() = default;
  __device__ PageLookup(const PageTable<>& table, u32 sequence, u32 origin, int first, Range wanted)
      : sequence(sequence), origin(origin), first(first), wanted(wanted) {
#pragma unroll
    for (int run = 0; run < RUNS; ++run) pages[run] = table.entry_of(sequence, first + run * RUN, needs(run));
  }

  __device__ bool needs(int run) const { return !wanted.common({first + run * RUN, first + (run + 1) * RUN}).is_empty(); }

  // Afterwards a page is -1 if it is bad or not wanted.
  __device__ void check(const PageTable<>& table) {
#pragma unroll
    for (int run = 0; run < RUNS; ++run) pages[run] = table.checked(pages[run], sequence, first + run * RUN, needs(run));
  }

  __device__ u32 slot(int run) const { return PageTable<>::slot_of(origin, first + run * RUN); }
  __device__ bool has(int i) const { return (PAGE_SIZE == 0 || pages[i / RUN] >= 0) && wanted.holds(first + i); }

  // Calls visit(i, row) with each key's row in an array [page, slot, head]. It may be read only if this `has` key i.
  template <class T, class Visit>
  __device__ __forceinline__ void for_each_row(const View<T, 3>& array, u32 head, Visit visit) const {
#pragma unroll
    for (int run = 0; run < RUNS; ++run) {
      T* row = array.row(PAGE_SIZE ? u32(greater<Page>(pages[run], 0)) : sequence, slot(run), head);
#pragma unroll
      for (int i = 0; i < RUN; ++i, row += array.stride[1]) visit(run * RUN + i, row);
    }
  }
};
