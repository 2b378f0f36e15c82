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
  int width, pages;                      // the entries in a row of the table, and the pages of the cache
  Fault bad_page;

  // Loads an unchecked entry, or returns -1 if it is not `needed`. Nothing waits for the load before `checked`.
  __device__ Page entry_of(u32 sequence, u32 key, bool needed = true) const {
    return !needed ? -1 : PAGE_SIZE ? entries(sequence, key / PAGE) : KEY_OFFSETS ? 0 : int(sequence);
  }

  // Returns the entry, or -1 if it is not a page of the cache. Such an entry is reported if it was `needed`.
  __device__ int checked(Page entry, u32 sequence, u32 key, bool needed = true) const {
    if (PAGE_SIZE == 0) return entry;
    const bool sound = 0 <= entry && entry < pages;
    if (!EARLY && !sound && needed) bad_page.report(sequence * width + key / PAGE, entry);
    return sound ? entry : -1;
  }

  __device__ int page_of(u32 sequence, u32 key) const { return checked(entry_of(sequence, key), sequence, key); }

  // Without pages, `origin` is the slot of the sequence's key 0.
  __device__ static u32 slot_of(u32 origin, u32 key) { return PAGE_SIZE ? key % PAGE : origin + key; }
};

__device__ constexpr int common_divisor(int a, int b) { return b ? common_divisor(b, a % b) : a; }

// Finds the pages of COUNT consecutive keys of a tile, starting at a multiple of COUNT. Their copies cannot start until
// the table has been read, so a loader starts the lookup one tile ahead, and calls `check` when it needs the pages.
//
// A *run* is keys that lie in one page. If there are several runs, each of the eight threads that copy these keys looks
// up one.
template <int COUNT> struct PageLookup {
  static constexpr int RUN = common_divisor(PAGE_SIZE, COUNT), RUNS = COUNT / RUN;
  static_assert(RUNS <= 8);

  u32 sequence, origin;
  int first;
  Range wanted;
  Page page;  // of this thread's run

  PageLookup() = default;
  __device__ PageLookup(const PageTable<>& table, u32 sequence, u32 origin, int first, Range wanted)
      : sequence(sequence), origin(origin), first(first), wanted(wanted),
        page(table.entry_of(sequence, own_key(), needs_own_run())) {}

  __device__ int own_key() const { return first + threadIdx.x % 8 % RUNS * RUN; }
  __device__ bool needs_own_run() const { return !wanted.common({own_key(), own_key() + RUN}).is_empty(); }
  __device__ u32 slot(int run) const { return PageTable<>::slot_of(origin, first + run * RUN); }

  // Afterwards the page is -1 if it is bad or not wanted.
  __device__ void check(const PageTable<>& table) { page = table.checked(page, sequence, own_key(), needs_own_run()); }

  // Calls visit(i, row, whether it may be read) for each key, in an array [page, slot, head]. The whole warp calls it.
  template <class T, class Visit>
  __device__ __forceinline__ void for_each_row(const View<T, 3>& array, u32 head, Visit visit) const {
#pragma unroll
    for (int run = 0; run < RUNS; ++run) {
      const int its = RUNS > 1 ? __shfl_sync(FULL_WARP, int(page), threadIdx.x % 32 / 8 * 8 + run) : page;
      T* row = array.row(PAGE_SIZE ? u32(greater(its, 0)) : sequence, slot(run), head);
#pragma unroll
      for (int i = run * RUN; i < (run + 1) * RUN; ++i, row += array.stride[1])
        visit(i, row, (PAGE_SIZE == 0 || its >= 0) && (RUN == 1 && PAGE_SIZE || wanted.holds(first + i)));
    }
  }
};
