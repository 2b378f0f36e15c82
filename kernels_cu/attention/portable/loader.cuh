// Loads tiles of keys and values into shared memory with asynchronous copies.
//
// Compiled in:
//   COPY_BYTES   16, or 8 for FP8 rows that are aligned to no more
//   READ_ONCE    whether keys should leave the L2 cache first, since no other worker will read them
#pragma once
#include "attention/key_value.cuh"
#include "include/tiles.cuh"

constexpr int DEPTH = ceil_div(HEAD_SIZE, 32) * 32;  // the head size as the products see it, padded with zeros

struct Stage {
  SwizzledTile<TILE_KEYS, DEPTH * sizeof(KeyStored)> keys;
  SwizzledTile<TILE_KEYS, SLICE * sizeof(ValueStored)> values;
};

// Prefetches the keys and values with which a worker will most likely start, before the PDL wait. Memory has little
// else to do while one kernel ends and the next finds its work. A wrong guess only costs time.
template <int COUNT> __device__ void prefetch_keys(const KeyValueProblem& p, u32 worker, bool has_time) {
  const Schedule<true>& schedule = p.schedule.early();
  // If the kernel starts late, finding the job twice takes longer than the prefetch saves, unless the call is bound by
  // memory. The first sequence's length serves as an estimate for all.
  if (!has_time && schedule.has_teams()) return;
  if (!has_time && u64(schedule.steps_of(schedule.batch[0])) * schedule.batch.count < 6 * schedule.shares) return;
  const Job job = schedule.unlisted_job(worker);
  if (job.steps == 0) return;
  const WorkTile tile = p.schedule.first_tile(job);
  const auto& table = reinterpret_cast<const PageTable<true>&>(p.table);
#pragma unroll
  for (int i = 0; i < COUNT; i += 32) {
    const int key = tile.keys.first + i + threadIdx.x % 32;
    const int page = tile.keys.holds(key) ? table.page_of(tile.sequence.index, key) : -1;
    if (page < 0) break;
    const u32 slot = table.slot_of(tile.sequence.first_key, key), head = tile.head() / HEAD_COPIES;
    for (int e = 0; e < HEAD_SIZE; e += 128 / sizeof(KeyStored)) prefetch(p.keys.rows.row(page, slot, head) + e);
    for (int e = 0; e < VALUE_SIZE; e += 128 / sizeof(ValueStored)) prefetch(p.values.rows.row(page, slot, head) + e);
  }
}

// Copies the key tiles of one work tile in turn. Other keys become zeros: they may hold NaN, or not exist.
//
// Eight threads share a row, so that they read 128 bytes at a time. A thread's rows are neighbours, so that it has few
// pages to look up.
struct Loader {
  static constexpr int OWN_ROWS = TILE_KEYS * 8 / ROW_THREADS;

  const KeyValueProblem& p;
  const WorkTile& tile;
  KeyTiles tiles;
  PageLookup<OWN_ROWS> next;

  __device__ Loader(const KeyValueProblem& p, const WorkTile& tile, const KeyTiles& tiles)
      : p(p), tile(tile), tiles(tiles) {
    look_up();
  }

  __device__ static u32 own_row() { return threadIdx.x % ROW_THREADS / 8 * OWN_ROWS; }

  __device__ void look_up() {
    next = {p.table, u32(tile.sequence.index), u32(tile.sequence.first_key), int(tiles.first_key() + own_row()),
            tile.keys};
  }

  // Copies ELEMENTS elements, from `first` on, of each row of SIZE elements.
  template <int SIZE, int ELEMENTS, class Target, class T>
  __device__ __forceinline__ void copy_rows(Target& target, const KeyArray<T>& array, int first) const {
    constexpr int BYTES = ELEMENTS * sizeof(T);
    const u32 own = threadIdx.x % 8 * COPY_BYTES;
    next.for_each_row(array.rows, tile.head() / HEAD_COPIES, [&](int i, const T* row, bool wanted) {
#pragma unroll
      for (int fixed = 0; fixed < BYTES; fixed += 8 * COPY_BYTES) {
        if (fixed + 8 * COPY_BYTES > BYTES && fixed + own >= BYTES) break;
        const bool exists = SIZE % ELEMENTS == 0 || first * sizeof(T) + fixed + own < SIZE * sizeof(T);
        const u8* source = reinterpret_cast<const u8*>(row + first) + own + fixed;
        copy_async<COPY_BYTES, READ_ONCE>(target.at(0, own_row() + i, fixed, own), source, wanted && exists);
      }
    });
  }

  // Starts the next tile's copies as one cp.async group. After the last tile, the group is empty.
  __device__ __forceinline__ void copy_next(Stage& target) {
    if (tiles.more()) {
      Stage& stage = READ_ONCE ? as_lane_varying(target) : target;
      next.check(p.table);
      copy_rows<HEAD_SIZE, DEPTH>(stage.keys, p.keys, 0);
      copy_rows<VALUE_SIZE, SLICE>(stage.values, p.values, tile.first_column());
      tiles.advance();
      look_up();
    }
    commit_copies();
  }
};
