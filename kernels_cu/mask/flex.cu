// mask_to_flex: cuts a FlashMask into square tiles, and lists the partial and the full ones of each row and column.
//
// A row of tiles is a block of queries, and a column a block of keys. One warp takes one line of tiles: flex_columns
// finds the kind of each tile and lists the columns, then flex_rows lists the rows.
//
// Compiled in, beside the constant of rows.cuh:
//   THREADS   a multiple of 32
#include "mask/rows.cuh"

// The ranges of queries that may see a key: before, between and after the two that do not.
constexpr int RANGES = FOUR_COLUMNS ? 3 : 1;

enum Kind : u8 { EMPTY, PARTIAL, FULL };

// For each line: the number of its tiles of one kind, and the indices of all its tiles, with those of that kind first.
struct List {
  int* counts;   // [lines]
  int* indices;  // [lines, length]
};

struct Params {
  Rows mask;
  int *first[RANGES], *end[RANGES];  // [columns * block_size]
  List partial_by_row, full_by_row, partial_by_column, full_by_column;
  Kind* kinds;  // [columns, rows]
  i64 queries, keys, block_size, rows, columns;
  Pdl pdl;
};

// The queries [first, end).
struct Range {
  int first, end;
};

using Ranges = Vec<Range, RANGES>;

// The queries that see a key, as separate ranges. No query sees the keys that pad the last block.
__device__ inline Ranges seen_by(const Params& p, i64 key) {
  if (key >= p.keys) return {};
  const auto clamp = [&](i64 query) { return int(lesser(greater<i64>(query, 0), p.queries)); };
  const Row row = p.mask[key];
  if (!FOUR_COLUMNS) return {{{clamp(row.d), clamp(row.a)}}};

  // An empty hidden range becomes [0, 0), so that it does not split a visible one.
  const auto hidden = [](int first, int end) { return first < end ? Range{first, end} : Range{}; };
  const Range x = hidden(clamp(row.a), clamp(row.b)), y = hidden(clamp(row.c), clamp(row.d));
  const Range upper = x.first < y.first ? x : y, lower = x.first < y.first ? y : x;
  const Range gaps[] = {{0, upper.first}, {upper.end, lower.first}, {greater(x.end, y.end), int(p.queries)}};
  Ranges seen;
  for (int i = 0; i < RANGES; ++i) seen[i] = gaps[i];
  return seen;
}

// Whether one of the ranges has any of the queries [top, bottom), and whether one has them all.
__device__ inline bool meets(const Ranges& ranges, i64 top, i64 bottom) {
  bool found = false;
  for (const Range range : ranges.element) found |= greater<i64>(range.first, top) < lesser<i64>(range.end, bottom);
  return found;
}

__device__ inline bool covers(const Ranges& ranges, i64 top, i64 bottom) {
  bool found = false;
  for (const Range range : ranges.element) found |= range.first <= top && bottom <= range.end;
  return found;
}

// A stable partition of a line's tiles by a warp. Lane i reads the kinds i, i + 32, and so on.
__device__ inline void list_tiles(List list, i64 line, Kind wanted, const Kind* kinds, i64 stride, i64 length) {
  const int lane = threadIdx.x % 32;
  int count = 0;
  for (i64 tile = lane; tile < length; tile += 32) count += kinds[tile * stride] == wanted;
  count = reduce_lanes<32>(count, [](int a, int b) { return a + b; });
  if (lane == 0) list.counts[line] = count;

  int listed = 0;
  for (i64 start = 0; start < length; start += 32) {
    const i64 tile = start + lane;
    const bool is_wanted = tile < length && kinds[tile * stride] == wanted;
    const u32 votes = __ballot_sync(FULL_WARP, is_wanted);
    const int before = listed + __popc(votes & ((1u << lane) - 1));
    if (tile < length) list.indices[line * length + (is_wanted ? before : count + tile - before)] = int(tile);
    listed += __popc(votes);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, ONE_BLOCK) flex_columns(const __grid_constant__ Params p) {
  const i64 column = thread_index() / 32, left = column * p.block_size, right = left + p.block_size;
  const int lane = threadIdx.x % 32;
  begin_kernel(p.pdl);
  if (column >= p.columns) return;

  // For each range: `all` is its intersection over the keys of this column, and `any` the span of its union.
  Ranges all, any;
  for (int i = 0; i < RANGES; ++i) all[i] = {0, int(p.queries)}, any[i] = {int(p.queries), 0};
  const auto intersection = [](Range a, Range b) { return Range{greater(a.first, b.first), lesser(a.end, b.end)}; };
  const auto span = [](Range a, Range b) { return Range{lesser(a.first, b.first), greater(a.end, b.end)}; };
  for (i64 key = left + lane; key < right; key += 32) {
    const Ranges seen = seen_by(p, key);
    if (key < p.keys) p.mask.check(key);
    for (int i = 0; i < RANGES; ++i) {
      p.first[i][key] = seen[i].first;
      p.end[i][key] = seen[i].end;
      all[i] = intersection(all[i], seen[i]);
      if (seen[i].first < seen[i].end) any[i] = span(any[i], seen[i]);
    }
  }
  for (int i = 0; i < RANGES; ++i) {
    all[i] = reduce_lanes<32>(all[i], intersection);
    any[i] = reduce_lanes<32>(any[i], span);
  }

  Kind* kinds = p.kinds + column * p.rows;
  for (i64 row = lane; row < p.rows; row += 32) {
    const i64 top = row * p.block_size, bottom = top + p.block_size;
    Kind kind = covers(all, top, bottom) ? FULL : meets(all, top, bottom) ? PARTIAL : EMPTY;
    // The span may have holes. So a tile that meets `any` but not `all` is partial only if one of the keys reaches it.
    if (meets(any, top, bottom))
      for (i64 key = left; key < right && kind == EMPTY; ++key)
        if (meets(seen_by(p, key), top, bottom)) kind = PARTIAL;
    // A tile is also full if each key covers it, but not all with the same one of their ranges.
    if (RANGES > 1 && kind == PARTIAL) {
      kind = FULL;
      for (i64 key = left; key < right && kind == FULL; ++key)
        if (!covers(seen_by(p, key), top, bottom)) kind = PARTIAL;
    }
    kinds[row] = kind;
  }
  // No barrier: each lane reads back only what it wrote.
  list_tiles(p.partial_by_column, column, PARTIAL, kinds, 1, p.rows);
  list_tiles(p.full_by_column, column, FULL, kinds, 1, p.rows);
}

extern "C" __global__ void __launch_bounds__(THREADS) flex_rows(const __grid_constant__ Params p) {
  const i64 row = thread_index() / 32;
  begin_kernel(p.pdl);
  if (row >= p.rows) return;
  list_tiles(p.partial_by_row, row, PARTIAL, p.kinds + row, p.rows, p.columns);
  list_tiles(p.full_by_row, row, FULL, p.kinds + row, p.rows, p.columns);
}
