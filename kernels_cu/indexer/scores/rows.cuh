// The rows of the scores, one for each query: which keys a row sees, and how rows form work tiles.
//
// Compiled in, beside the constants of batch.cuh:
//   RATIO          tokens per key
//   ONE_QUERY      whether row t is sequence t
//   STARTS, ENDS   whether arrays say where each row's keys start and end. Else the causal rule does
//   TILE_ROWS      the most rows of a work tile
#pragma once
#include "attention/batch.cuh"
#include "include/range.cuh"

// Neighbouring rows of one sequence, which share the keys that are loaded for them.
struct Tile {
  int sequence, first_row, rows;
  int tokens;  // up to and including that of the first row
  Range keys;  // that any of the rows sees
};

struct Rows {
  Batch<> batch;
  int first, count;  // the rows of this launch
  int tiles;         // the numbers of its work tiles, some of which have no rows
  Indices<1> starts, ends;

  // The keys that row i of a tile sees. The tile may have fewer rows.
  __device__ Range keys_of(const Tile& tile, int i) const {
    if (i >= tile.rows) return {0, 0};
    if (!ENDS) return {0, greater(tile.tokens + i, 0) / RATIO};
    const auto clamp = [&](i64 key) { return int(lesser<i64>(greater<i64>(key, 0), batch.keys)); };
    return {STARTS ? clamp(starts(tile.first_row + i)) : 0, clamp(ends(tile.first_row + i))};
  }

  // A packed sequence's tiles are numbered from `first_tile` on. That leaves gaps, but takes no sum over the sequences.
  __device__ int first_row_of(u32 sequence) const {
    return lesser(greater(batch.query_offsets[sequence] - first, 0), count);
  }
  __device__ int first_tile(u32 sequence) const { return first_row_of(sequence) / TILE_ROWS + sequence; }

  __device__ Tile tile(int number) const {
    if (number >= tiles) return {};
    if (ONE_QUERY) return tile_of(batch[first + number], 0, 1);
    if (!QUERY_OFFSETS) {
      const int each = ceil_div(batch.queries, TILE_ROWS), query = number % each * TILE_ROWS;
      return tile_of(batch[number / each], query, lesser(batch.queries - query, TILE_ROWS));
    }
    const u32 index = first_true(0, batch.sequences - 1, [&](u32 i) { return first_tile(i + 1) > number; });
    const i64 top = first_row_of(index) + i64(number - first_tile(index)) * TILE_ROWS;
    const Sequence sequence = batch[index];
    if (!in_range(top, first_row_of(index + 1))) return {};
    return tile_of(sequence, first + top - sequence.first_query, lesser<int>(first_row_of(index + 1) - top, TILE_ROWS));
  }

  __device__ Tile tile_of_row(int row) const {
    if (!QUERY_OFFSETS) return tile_of(batch[row / batch.queries], row % batch.queries, 1);
    const Sequence sequence = batch.sequence_of(row);
    return tile_of(sequence, row - sequence.first_query, 1);
  }

  __device__ Tile tile_of(const Sequence& sequence, int query, int rows) const {
    const int origin = QUERY_OFFSETS ? sequence.first_query : sequence.index * sequence.queries;
    const int tokens = lesser(sequence.keys - sequence.queries + query + 1, sequence.keys - rows + 1);
    Tile tile{sequence.index, origin + query, rows, tokens};
    tile.keys = keys_of(tile, rows - 1);
    if (ENDS)
      for (int i = 0; i < rows - 1; ++i)
        if (const Range keys = keys_of(tile, i); !keys.is_empty())
          tile.keys = tile.keys.is_empty() ? keys : tile.keys.around(keys);
    return tile;
  }
};
