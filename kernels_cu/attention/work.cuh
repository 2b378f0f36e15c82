// What the kernel that writes a work list and those that take from it agree on. scheduler.cuh explains the terms.
#pragma once
#include "attention/mask.cuh"

// How a main loop cuts sequences into work tiles.
struct Tiling {
  int group;        // the query heads of a key head
  int rows, keys;   // of a work tile, and of one step
  int start_steps;  // what the start of a work tile counts for

  __device__ u32 tiles_of(const Sequence& sequence) const { return ceil_div<u32>(sequence.queries * group, rows); }

  // What each work tile of a sequence counts for: no fewer steps than any of them has, and at least one.
  __device__ u32 steps_of(const Mask& mask, const Sequence& sequence) const {
    const Range seen = mask.keys_of(sequence);
    const u32 all = ceil_div<u32>(greater(seen.end, 0), keys) - u32(seen.first) / keys;
    const u32 window = (u32(mask.left) + u32(mask.right) + rows) / keys + 2;
    return greater(mask.has_tree(sequence) ? all : lesser(all, window), 1u) + start_steps;
  }
};

// One KV split of one work tile, for all heads. A sequence's entries lie together, and differ only in their number.
struct alignas(16) Entry {
  Sequence sequence;
  u32 number;       // counts the splits of the last work tile, then those of the one before, and so on
  u32 split_steps;  // of each split but a work tile's last
  u32 first_cut;    // the number of the sequence's first. A work tile has one cut fewer than splits
};

struct alignas(sizeof(Entry)) ListHeader {
  u32 entries, cuts;
  u32 drawn;  // counts the jobs that workers have taken, beyond the first of each
};

// In memory: the header, then for each cut the entry that starts there, then all entries.
struct WorkList {
  int* memory;  // or null
  int most_cuts, most_entries;

  __device__ ListHeader& header() const { return *reinterpret_cast<ListHeader*>(memory); }
  __device__ Entry& entry_after(u32 cut) const { return reinterpret_cast<Entry*>(memory)[1 + cut]; }
  __device__ Entry& entry(u32 index) const { return entry_after(most_cuts + index); }
};
