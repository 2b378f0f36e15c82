// FlashMask: each key is hidden from up to two ranges of queries, and a worker skips the tiles that it cannot see.
//
// summarize.cu writes a summary of each tile of keys. From it, a few comparisons tell whether a work tile's queries see
// none, all or some of those keys. Only in the last case are the keys' own ranges read. A long mask has further levels,
// in which each summary covers 32 of the level below, so that skipping any number of tiles takes a few steps.
//
// Compiled in:
//   MASK_COLUMNS   1, 2 or 4, or 0 for no such mask
//   MASK_ENDS      whether the columns come in pairs [first, end). If not, they are "from here on" and "before here"
//   MaskIndex, TILE_KEYS
#pragma once
#include "include/range.cuh"

constexpr int NEVER = 1 << 30;  // no query has this number

// For each of the two hidden ranges: its intersection over the summarised keys, and a range that covers its union.
struct alignas(16) Summary {
  Range every[2], any[2];
};

struct FlashMask {
  TypedIndices<MaskIndex, 4> columns;  // [sequence, head, key, column]. Strides of 0 share one mask
  View<int, 3> summaries;              // [sequence, head, summary], likewise. Levels are stored in order
  int tiles, levels;

  __device__ Vec<Range, 2> hidden_from(int sequence, int head, int key) const {
    const auto column = [&](int i) {
      return int(lesser<MaskIndex>(greater<MaskIndex>(columns(sequence, head, key, i), 0), NEVER));
    };
    const Range first{column(0), MASK_ENDS ? column(1) : NEVER};
    if (MASK_COLUMNS == 4) return {first, {column(2), column(3)}};
    return {first, {0, MASK_COLUMNS == 2 && !MASK_ENDS ? column(1) : 0}};
  }

  __device__ int summaries_of(int level) const { return (tiles - 1 >> 5 * level) + 1; }

  __device__ Summary& summary(int sequence, int head, int level, int index) const {
#pragma unroll 1
    for (int below = 0; below < level; ++below) index += summaries_of(below);
    return *reinterpret_cast<Summary*>(summaries.row(sequence, head, index));
  }
};

// A position among the tiles of keys.
struct KeyCursor {
  int tile, end;
  u32 left, partly_hidden;  // with a FlashMask, a bit for each of the 32 tiles from `tile` on
};

// Iterates over the tiles that hold any of the `wanted` keys, and skips those that a FlashMask hides from all of these
// queries. The whole warp has to call each method.
struct KeyTiles : KeyCursor {
  const FlashMask& mask;
  int sequence, head;
  Range queries;

  __device__ KeyTiles& start(Range wanted) {
    tile = u32(wanted.first) / TILE_KEYS, end = wanted.is_empty() ? 0 : ceil_div<u32>(wanted.end, TILE_KEYS);
    if (MASK_COLUMNS) find_visible();
    return *this;
  }

  __device__ bool more() const { return tile < end; }
  __device__ int known_left() const { return MASK_COLUMNS ? __popc(left) : end - tile; }  // a lower bound
  __device__ int first_key() const { return (MASK_COLUMNS ? tile + __ffs(left) - 1 : tile) * TILE_KEYS; }
  __device__ bool is_partly_hidden() const { return MASK_COLUMNS && left & -left & partly_hidden; }

  __device__ void advance() {
    if (!MASK_COLUMNS) ++tile;
    else if (!(left &= left - 1)) tile += 32, find_visible();
  }

  // Looks at 32 summaries at a time. It goes up a level if all of them are hidden, and otherwise down into the first
  // that is not.
  __device__ void find_visible() {
    int level = 0, from = tile;
    for (; from % 32 == 0 && level + 1 < mask.levels; ++level) from /= 32;
#pragma unroll 1
    while (from << 5 * level < end) {
      const int first = from / 32 * 32, own = first + threadIdx.x % 32, last = end - 1 >> 5 * level;
      const Summary sum = mask.summary(sequence, head, level, lesser(own, last));
      const bool hidden = sum.every[0].holds(queries) || sum.every[1].holds(queries);
      left = __ballot_sync(FULL_WARP, from <= own && own <= last && !hidden);
      if (left && level == 0) {
        const bool whole = sum.any[0].common(queries).is_empty() && sum.any[1].common(queries).is_empty();
        partly_hidden = __ballot_sync(FULL_WARP, !whole), tile = first;
        return;
      }
      if (left) from = (first + __ffs(left) - 1) * 32, --level;
      else if (level + 1 < mask.levels) from = first / 32 + 1, ++level;
      else from = first + 32;
    }
    tile = end, left = 0;
  }
};

// A key's two ranges as one work tile needs them: in bytes, counted from its first query.
struct alignas(4) ShortRanges {
  u8 bounds[4];

  __device__ static ShortRanges of(const Vec<Range, 2>& ranges, int origin) {
    const auto cut = [&](int query) { return u8(lesser(greater(query - origin, 0), 255)); };
    return {{cut(ranges[0].first), cut(ranges[0].end), cut(ranges[1].first), cut(ranges[1].end)}};
  }

  __device__ Vec<Range, 2> operator*() const { return {Range{bounds[0], bounds[1]}, {bounds[2], bounds[3]}}; }
};

// For each key of a tile, a bit for each of a warp's queries that it is hidden from. There are at most 32 queries, from
// `top` on. A lane reads every 32nd key.
struct HiddenBits {
  u32 words[ceil_div(TILE_KEYS, 32)];

  // ranges_of(i) returns the hidden ranges of the tile's key i.
  template <class RangesOf> __device__ __forceinline__ void read(int top, RangesOf ranges_of) {
#pragma unroll
    for (int j = 0; j < ceil_div(TILE_KEYS, 32); ++j) {
      const Vec<Range, 2> ranges = ranges_of(lesser<int>(32 * j + threadIdx.x % 32, TILE_KEYS - 1));
      words[j] = bits_of(ranges[0], top) | bits_of(ranges[1], top);
    }
  }

  // Returns the bits of the tile's key `first + own`, where `first` is a constant multiple of 8 and `own` is below 8.
  __device__ u32 of_key(int first, int own) const {
    return __shfl_sync(FULL_WARP, words[first / 32], first % 32 + own);
  }
};
