// The format of a work list, which schedule.cu writes and the main loops read. scheduler.cuh explains the terms.
#pragma once
#include "attention/mask.cuh"

// How a main loop cuts sequences into work tiles.
struct Tiling {
  int group;        // the query heads of a key head
  int rows, keys;   // the rows of a work tile, and the keys of a step
  int start_steps;  // the cost of starting a work tile, in steps

  __device__ u32 tiles_of(const Sequence& sequence) const { return ceil_div<u32>(sequence.queries * group, rows); }

  // The steps that are scheduled for each work tile of a sequence: as many as its longest needs, and at least one.
  __device__ u32 steps_of(const Mask& mask, const Sequence& sequence) const {
    const Range seen = mask.keys_of(sequence);
    const u32 all = ceil_div<u32>(greater(seen.end, 0), keys) - u32(seen.first) / keys;
    const u32 window = (u32(mask.left) + u32(mask.right) + rows) / keys + 2;
    return greater(mask.has_tree(sequence) ? all : lesser(all, window), 1u) + start_steps;
  }
};

// One KV split of one work tile, for all heads. The entries of a sequence differ only in their number.
struct alignas(16) Entry {
  Sequence sequence;
  u32 number;       // counts the splits of the last work tile, then those of the one before, and so on
  u32 split_steps;  // the steps of each split. A work tile's last split may have fewer
  u32 first_cut;    // the number of the sequence's first cut. A work tile has one cut fewer than it has splits
};

struct alignas(sizeof(Entry)) ListHeader {
  u32 entries, cuts;
  u32 drawn;  // counts the jobs that workers have drawn. A worker's first job is not drawn
};

// In memory: the header, then for each cut the entry that starts there, then all entries.
struct WorkList {
  int* memory;  // or null
  int most_cuts, most_entries;

  __device__ ListHeader& header() const { return *reinterpret_cast<ListHeader*>(memory); }
  __device__ Entry& entry_after(u32 cut) const { return reinterpret_cast<Entry*>(memory)[1 + cut]; }
  __device__ Entry& entry(u32 index) const { return entry_after(most_cuts + index); }
};
