// Where keys and values lie: packed, in a batch or in pages.
//
// Compiled in:
//   KeyStored, ValueStored   the element types: the query's, or Fp8
//   HEAD_SIZE, VALUE_SIZE, Page
//   PAGE_SIZE                of a paged cache; 0 for packed or batched keys
//   HEAD_COPIES              1, unless the heads of a group have masks of their own, and so count as key heads
#pragma once
#include "attention/work.cuh"
#include "fp8/static_scale.cuh"

constexpr u32 PAGE = greater(PAGE_SIZE, 1);

template <class Stored> struct KeyArray {
  View<const Stored, 3> rows;  // [page, slot, head], or [sequence, key, head]
  StaticScale scales;

  __device__ float scale(int head) const { return is_same<Stored, Fp8> ? scales.checked(head) * FP8_GAIN : 1; }
};

struct Keys {
  KeyArray<KeyStored> keys;
  KeyArray<ValueStored> values;
  TypedIndices<Page, 2> table;  // [sequence, page]
  int table_width, pages;
  Fault bad_page;

  // Whether `page`, which the table gives for this key, is in the cache. If not, and it is `needed`, that is reported.
  __device__ bool accepts(Page page, u32 sequence, u32 key, bool needed) const {
    const bool sound = 0 <= page && page < pages;
    if (!sound && needed) bad_page.report(sequence * table_width + key / PAGE, page);
    return sound;
  }
};
