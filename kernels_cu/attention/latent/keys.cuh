// Where a key's row lies: in a page that a block table names, or at a slot in one of two lists.
//
// Compiled in:
//   LISTED                       whether the indices are slots, and not pages
//   REPORTS                      false if a slot past the cache is skipped like a negative one, and not reported
//   Page, ExtraSlot              the types of the indices
//   PAGE_SIZE, EXTRA_PAGE_SIZE
#pragma once
#include "attention/latent/format.cuh"
#include "attention/scheduler.cuh"

// The two parts that format.cuh names.
struct Row {
  const u8 *first, *second;
  bool is_key;
};

using AnyIndex = decltype(Page() + ExtraSlot());
__device__ inline u32 as_unsigned(int index) { return index; }
__device__ inline u64 as_unsigned(i64 index) { return index; }

template <class Index, u32 PAGE> struct KeySource {
  View<const u8, 2> first, second;  // [page, row]
  View<const Index, 3> indices;     // [sequence, query, entry]
  i64 width, limit;                 // the entries for a query, and the pages or slots of the cache
  Fault bad_index;

  // `list` is the number of the row of `indices`, for error reports.
  __device__ Row locate(Index index, u32 list, u32 key, bool wanted) const {
    const bool sound = in_range(index, limit);
    if (!sound && (LISTED ? REPORTS && index >= 0 : wanted))
      bad_index.report(list * width + (LISTED ? key : key / PAGE), index);
    const auto place = as_unsigned(sound ? index : 0), page = LISTED ? place / PAGE : place;
    const u32 row = LISTED ? place % PAGE : key % PAGE;
    if (SCALE_BLOCK == 0) return {first.row(page, row), second.row(page, row), sound};
    const u8 *start = first.row(page, 0), *codes = start + u64(row) * SCALED_ROW_BYTES;
    return {codes, SCALE_BLOCK == 128 ? codes + CODES : start + (u64(PAGE) * SCALED_ROW_BYTES + 8 * u64(row)), sound};
  }
};

struct LatentKeys {
  KeySource<Page, PAGE_SIZE> main;
  KeySource<ExtraSlot, EXTRA_PAGE_SIZE> extra;
  StaticScale scale;

  // What the elements in shared memory still have to be multiplied by.
  __device__ float gain() const { return IS_PLAIN || SCALE_BLOCK ? 1 : scale.checked(0) * FP8_GAIN; }
};

// The keys of a work tile. In sparse attention a work tile is one query, whose extra keys are numbered after the
// others. Finding a row takes two calls, `look_up` and `locate`, so that other work can hide the latency of the index's
// load.
struct KeysOfTile {
  const LatentKeys& keys;
  Range wanted;
  u32 list, first_extra;
  const Page* main_indices;
  const ExtraSlot* extra_indices;

  __device__ KeysOfTile(const LatentKeys& keys, const Batch<>& batch, const WorkTile& tile)
      : keys(keys), wanted(tile.keys) {
    const u32 sequence = tile.sequence.index, query = LISTED ? tile.query_of(0) : 0;
    list = LISTED ? sequence * batch.queries + query : sequence;
    first_extra = tile.sequence.keys - batch.extra_keys_of(sequence);
    main_indices = keys.main.indices.row(sequence, query, 0);
    extra_indices = keys.extra.indices.row(sequence, query, 0);
  }

  // Returns visit(address of the key's index), or -1 for a key that is not wanted.
  template <class Visit> __device__ AnyIndex at_index(u32 key, Visit visit) const {
    const bool is_extra = EXTRA && key >= first_extra;
    const u32 entry = is_extra ? key - first_extra : LISTED ? key : key / PAGE_SIZE;
    if (int(key) >= wanted.end) return -1;
    const Page* main = main_indices + entry * keys.main.indices.stride[2];
    const ExtraSlot* extra = extra_indices + entry * keys.extra.indices.stride[2];
    if constexpr (is_same<Page, ExtraSlot>) return visit(is_extra ? reinterpret_cast<const Page*>(extra) : main);
    else return is_extra ? visit(extra) : visit(main);
  }

  __device__ AnyIndex look_up(u32 key) const {
    return at_index(key, [](const auto* index) { return *index; });
  }

  __device__ void prefetch_index(u32 key) const {
    at_index(key, [](const auto* index) { return prefetch(index), 0; });
  }

  __device__ Row locate(AnyIndex index, u32 key) const {
    if (EXTRA && key >= first_extra) return keys.extra.locate(index, list, key - first_extra, true);
    return keys.main.locate(index, list, key, int(key) < wanted.end);
  }
};
