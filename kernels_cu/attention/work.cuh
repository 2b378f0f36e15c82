// Who computes what.
//
// The GROUP query heads of a key head read the same keys, so they are packed into the rows of one matrix: row r of a
// sequence is head r % GROUP of query r / GROUP. An *item* is ROWS such rows, and a *team* of warps takes it through
// its tiles of TILE keys. Each key head has teams of its own. The items are handed out in one of two ways:
//
//   Directly    A team takes whole items. That suits a call with many more items than the GPU has room for.
//   In shares   The tiles of all items, end to end, are cut into equal shares, one to a team, wherever the cuts fall.
//               So one long sequence fills the GPU, and so do sequences of any mix of lengths. An item that is cut
//               comes out in *pieces*, which combine.cuh joins.
//
// All of this is worked out on the device, by each warp for itself, so the host never needs a length. Where only the
// lengths can tell which way is better, both are launched, and a kernel before them chooses the one that is to work.
//
// Compiled in:
//   KEY_HEADS, GROUP, ROWS, TILE
//   ITEM_COST    what the start of an item counts for, in tiles
//   PIECE_COST   the most tiles that a share grows by to save a piece, or 0 if pieces are small
//   PIECE_RATE   the pieces that the whole GPU writes and joins while a team takes one tile
#pragma once
#include "attention/mask.cuh"
#include "include/search.cuh"

struct Item {
  Sequence sequence;
  int first_row, rows;

  Item() = default;
  __device__ Item(const Sequence& sequence, int number)
      : sequence(sequence), first_row(number * ROWS), rows(lesser(sequence.queries * GROUP - first_row, ROWS)) {}

  // Rows past the last act as the last.
  __device__ int query_of(int row) const { return u32(first_row + lesser(row, rows - 1)) / GROUP; }
  __device__ int head_of(int row, int key_head) const { return key_head * GROUP + u32(first_row + row) % GROUP; }

  // A row of an array [sequence, token, head].
  template <class T> __device__ T* row_in(const View<T, 3>& array, int row, int key_head) const {
    return array.row(u32(sequence.index), u32(sequence.first_query + query_of(row)), u32(head_of(row, key_head)));
  }
};

// A run of `tiles` tiles, which starts at tile `first` of an item.
struct Share {
  Sequence sequence;
  u32 item, first, tiles;
};

template <bool EARLY = false> struct Work {
  Batch<EARLY> batch;
  Mask mask;
  int fewest_queries, most_queries;  // sequences of other sizes are left to another launch
  int teams;                         // of each key head
  int least_share;  // in tiles, since a short one is not worth its pieces. 0 if items are taken directly
  u32* in_shares;   // the device's choice, or null

  __device__ bool is_chosen() const { return !in_shares || bool(*in_shares) == (least_share > 0); }

  __device__ u32 items_of(const Sequence& sequence) const {
    const bool own = fewest_queries <= sequence.queries && sequence.queries <= most_queries;
    return own ? ceil_div<u32>(sequence.queries * GROUP, ROWS) : 0;
  }

  // What each item of a sequence counts for: no fewer tiles than any of them has, and at least one, plus its start.
  __device__ u32 tiles_per_item(const Sequence& sequence) const {
    const Range keys = mask.keys_of(sequence, 0, sequence.queries - 1);
    const u32 all = ceil_div<u32>(greater(keys.end, 0), TILE) - u32(keys.first) / TILE;
    const u32 window = (u32(mask.left) + u32(TREE ? mask.tree_right : mask.right) + ROWS) / TILE + 2;
    return greater(lesser(all, window), 1u) + ITEM_COST;
  }

  __device__ u32 tiles_of(int index) const {
    const Sequence sequence = batch[lesser(index, batch.count - 1)];
    return index < batch.count ? items_of(sequence) * tiles_per_item(sequence) : 0;
  }

  // Whether the longest item alone would take clearly longer than a share. Shares of a large call are the slower way
  // otherwise, since their teams are at different keys and so gain little from the L2 cache. The whole warp calls it.
  __device__ bool needs_shares() const {
    u32 total = 0, longest = 0;
#pragma unroll 4
    for (int index = threadIdx.x % 32; index < batch.count; index += 32) {
      const Sequence sequence = batch[index];
      const u32 items = items_of(sequence), length = items ? tiles_per_item(sequence) : 0;
      total += items * length, longest = greater(longest, length);
    }
    total = reduce_lanes<32>(total, [](u32 a, u32 b) { return a + b; });
    return __ballot_sync(FULL_WARP, longest > 1.5f * total / teams);
  }

  // The item of a team. They count from the end, since the last items of a causal sequence are the longest.
  __device__ Share direct_share(u32 team) const {
    const u32 place = teams - 1 - team;
    // Without a sum over all sequences: this leaves room for each one's items, and at most one place to spare.
    const auto first_place = [&](u32 i) {
      return QUERY_OFFSETS ? u32(batch.query_offsets[i] * GROUP) / ROWS + i
                           : i * ceil_div<u32>(batch.queries * GROUP, ROWS);
    };
    const auto starts_later = [&](u32 i) { return first_place(i + 1) > place; };
    const u32 index = QUERY_OFFSETS ? warp_first_true(0, batch.sequences, starts_later)
                                    : first_place(1) == 1 ? place : place / first_place(1);
    const Sequence sequence = batch[index];
    const u32 item = place - first_place(index);
    return {sequence, item, 0, item < items_of(sequence) ? tiles_per_item(sequence) : 0};
  }

  // Of a share. Where pieces are large, it pays to make fewer of them.
  __device__ u32 size_for(u32 total) const {
    u32 least = greater<u32>(ceil_div<u32>(total, teams), least_share);
    if (PIECE_COST == 0) return least;
    // The teams work side by side, but their pieces go through one L2 cache, which takes a while.
    least = greater<u32>(least, sqrtf(total * (float(KEY_HEADS) / PIECE_RATE)) + 0.5f);
    // If the sequences are alike, shares whose ends meet those of the items make the fewest pieces, or none.
    const u32 length = tiles_per_item(batch[0]), lane = threadIdx.x % 32, size = least + lane;
    const bool may_grow = lane <= lesser<u32>(PIECE_COST, least / 2);
    const u32 aligned = __ballot_sync(FULL_WARP, may_grow && (size % length == 0 || length % size == 0));
    return aligned ? least + __ffs(aligned) - 1 : least;
  }

  // The share of a team, and in `size` the tiles of a whole share.
  __device__ Share equal_share(u32 team, u32& size) const {
    int index = 0, count = batch.count;
    u32 skip, total;
    // Each pass cuts the `count` sequences from `index` on into 32 runs, and keeps the run in which the share starts.
    for (bool first_pass = true; first_pass || count > 1; first_pass = false) {
      count = ceil_div<u32>(count, 32);
      u32 own = 0;
#pragma unroll 1
      for (int i = 0; i < count; ++i) own += tiles_of(index + threadIdx.x % 32 * count + i);
      const u32 up_to_own = warp_running_sum(own);
      if (first_pass) {
        total = __shfl_sync(FULL_WARP, up_to_own, 31);
        size = size_for(total);
        skip = team * size;
      }
      const int passed = lesser(__popc(__ballot_sync(FULL_WARP, up_to_own <= skip)), 31);
      skip -= __shfl_sync(FULL_WARP, up_to_own - own, passed);
      index = lesser(index + passed * count, batch.count - 1);
    }
    const Sequence sequence = batch[index];
    const u32 length = tiles_per_item(sequence), item = skip < length ? 0 : skip / length;
    const bool exists = team * size < total && item < items_of(sequence);
    return {sequence, item, skip - item * length, exists ? lesser(size, total - team * size) : 0};
  }

  __device__ Share share_of(u32 team) const {
    u32 size;
    return least_share ? equal_share(team, size) : direct_share(team);
  }

  // The keys that an item's queries may see, as far as they lie in its tiles [first, end).
  __device__ Range keys_of(const Item& item, u32 first, u32 end) const {
    const Range keys = mask.keys_of(item.sequence, item.query_of(0), item.query_of(ROWS));
    const u32 origin = u32(keys.first) / TILE;
    const auto start_of = [&](u32 tile) { return int(lesser(origin + tile, ceil_div<u32>(1 << 30, TILE)) * TILE); };
    return {greater(keys.first, start_of(first)), lesser(keys.end, start_of(end))};
  }

  // The next sequence that has any tiles, or `batch.count`.
  __device__ int next_sequence(int index) const {
    for (++index; index < batch.count; index += 32)
      if (const u32 found = __ballot_sync(FULL_WARP, tiles_of(index + threadIdx.x % 32) > 0))
        return index + __ffs(found) - 1;
    return batch.count;
  }

  // Calls visit(item, first, end, whole) for the tiles [first, end) of each item that a team has. The whole warp has to
  // call it.
  template <class Visit> __device__ void for_each_piece(u32 team, Visit visit) const {
    Share share = share_of(team);
    while (share.tiles > 0) {
      const u32 length = tiles_per_item(share.sequence), end = lesser(length, share.first + share.tiles);
      share.tiles -= end - share.first;
      visit(Item(share.sequence, share.item), share.first, end, end - share.first == length);
      share.first = 0;
      if (share.tiles == 0 || ++share.item < items_of(share.sequence)) continue;
      const int index = next_sequence(share.sequence.index);
      if (index == batch.count) break;
      share.sequence = batch[index], share.item = 0;
    }
  }
};
