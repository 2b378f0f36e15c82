// From a tile's number to its keys and values in shared memory, by asynchronous copies.
//
// Compiled in:
//   COPY_BYTES   16, or 8 for FP8 rows that are aligned to no more
//   READ_ONCE    whether keys should leave the L2 cache first, since no other team will read them
#pragma once
#include "attention/key_value.cuh"
#include "include/tiles.cuh"

constexpr int DEPTH = ceil_div(HEAD_SIZE, 32) * 32;  // the head size as the products see it, padded with zeros

struct Stage {
  SwizzledTile<TILE, DEPTH * sizeof(KeyStored)> keys;
  SwizzledTile<TILE, SLICE * sizeof(ValueStored)> values;
};

// Asks for the keys and values of one head with which a team will most likely start, before the PDL wait. Memory has
// little else to do while one kernel ends and the next finds its work. A wrong guess only costs time.
template <int COUNT> __device__ void prefetch_keys(const Work<>& work, const Keys& from, u32 team, u32 head) {
  const auto& early_work = reinterpret_cast<const Work<true>&>(work);
  const auto& early_table = reinterpret_cast<const TypedIndices<Page, 2, true>&>(from.table);
  const Share share = early_work.share_of(team);
  if (share.tiles == 0) return;
  const Range keys = work.keys_of(Item(share.sequence, share.item), share.first, share.first + share.tiles);
#pragma unroll
  for (int i = 0; i < COUNT; i += 32) {
    const int key = keys.first + i + threadIdx.x % 32;
    if (!keys.holds(key)) break;
    const Page page = PAGE_SIZE ? early_table(share.sequence.index, key / PAGE) : share.sequence.index;
    const u32 slot = share.sequence.first_key + (PAGE_SIZE ? key % PAGE : key);
    if (PAGE_SIZE && !in_range(page, from.pages)) break;
    for (int e = 0; e < HEAD_SIZE; e += 128 / sizeof(KeyStored)) prefetch(from.keys.rows.row(page, slot, head) + e);
    for (int e = 0; e < VALUE_SIZE; e += 128 / sizeof(ValueStored))
      prefetch(from.values.rows.row(page, slot, head) + e);
  }
}

// Copies the tiles of one item in turn. What lies outside `wanted` becomes zeros: it may hold NaN, or not exist.
//
// Eight threads share a row, so that they read 128 bytes at a time. A thread's rows are neighbours, so that it has few
// pages to look up. It does that a tile ahead, since the copies could not start before the answer.
struct Loader {
  static constexpr int OWN_ROWS = TILE * 8 / TEAM_THREADS;
  static constexpr int RUN = lesser(PAGE_SIZE ? PAGE_SIZE & -PAGE_SIZE : OWN_ROWS, OWN_ROWS);  // rows of one page

  const Keys& from;
  u32 sequence, first_key, head, first_value;
  Range wanted;
  int next;  // this thread's first key of the next tile
  Page pages[OWN_ROWS / RUN];

  __device__ Loader(const Keys& from, const Sequence& s, int head, int slice, Range wanted)
      : from(from),
        sequence(s.index),
        first_key(s.first_key),
        head(head / HEAD_COPIES),
        first_value(slice * SLICE),
        wanted(wanted),
        next(u32(wanted.first) / TILE * TILE + own_row()) {
    look_up();
  }

  __device__ static u32 own_row() { return threadIdx.x % TEAM_THREADS / 8 * OWN_ROWS; }
  __device__ bool needs_run(int key) const { return greater(key, wanted.first) < lesser(key + RUN, wanted.end); }

  __device__ void look_up() {
    if constexpr (PAGE_SIZE > 0)
#pragma unroll
      for (int run = 0; run < OWN_ROWS / RUN; ++run)
        pages[run] = needs_run(next + run * RUN) ? from.table(sequence, u32(next + run * RUN) / PAGE) : 0;
  }

  // Of a row of SIZE elements, the ELEMENTS from `first` on.
  template <int SIZE, int ELEMENTS, class Tile, class T>
  __device__ static void copy_row(Tile& tile, u32 row, const T* from, int first, bool is_wanted) {
    constexpr int BYTES = ELEMENTS * sizeof(T);
    const u32 own = threadIdx.x % 8 * COPY_BYTES;
#pragma unroll
    for (int fixed = 0; fixed < BYTES; fixed += 8 * COPY_BYTES) {
      if (fixed + 8 * COPY_BYTES > BYTES && fixed + own >= BYTES) break;
      const bool exists = SIZE % ELEMENTS == 0 || first * sizeof(T) + fixed + own < SIZE * sizeof(T);
      const u8* source = reinterpret_cast<const u8*>(from + first) + own + fixed;
      copy_async<COPY_BYTES, READ_ONCE>(tile.at(0, row, fixed, own), source, is_wanted && exists);
    }
  }

  __device__ void copy_next(Stage& target, Tiles& tiles) {
    if (MASK_COLUMNS) next = tiles.first_key() + own_row();  // tiles may be skipped, and there are no pages
    Stage& stage = READ_ONCE ? as_lane_varying(target) : target;
#pragma unroll
    for (int run = 0; run < OWN_ROWS / RUN; ++run) {
      const u32 key = next + run * RUN;
      bool sound = true;
      u32 page = sequence, slot = first_key + key;
      if constexpr (PAGE_SIZE > 0) {
        sound = from.accepts(pages[run], sequence, key, needs_run(key));
        page = sound ? pages[run] : 0, slot = first_key + key % PAGE;
      }
      const KeyStored* keys = from.keys.rows.row(page, slot, head);
      const ValueStored* values = from.values.rows.row(page, slot, head);
#pragma unroll
      for (int i = 0; i < RUN; ++i, keys += from.keys.rows.stride[1], values += from.values.rows.stride[1]) {
        const bool is_wanted = sound && wanted.holds(key + i);
        copy_row<HEAD_SIZE, DEPTH>(stage.keys, own_row() + run * RUN + i, keys, 0, is_wanted);
        copy_row<VALUE_SIZE, SLICE>(stage.values, own_row() + run * RUN + i, values, first_value, is_wanted);
      }
    }
    tiles.advance();
    next += TILE;
    look_up();
  }
};
