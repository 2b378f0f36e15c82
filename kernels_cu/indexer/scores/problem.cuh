// What both kernels of the index scores share: their arguments, the sum over heads, and all that is written.
//
//   score[t, j] = scale[j] * sum over h of weights[t, h] * max(0, query[t, h] . key[j])
//
// Compiled in, beside the constants of the headers:
//   HEADS, HEAD_SIZE   the latter is 128 at most
//   FILL               whether the keys that a row does not see get -inf
//   FROM_START         whether column 0 of a row is its first key, and not key 0
//   RECORDS            whether each row's length and sequence are written, for the top-k that follows
#pragma once
#include "attention/pages.cuh"
#include "include/mma/accumulators.cuh"
#include "indexer/scores/shares.cuh"

// Stores a row's scores, by key.
struct RowWriter {
  float* row;
  Range keys;

  __device__ void write(int key, float score) const {
    if (keys.holds(key)) __stwb(row + u32(FROM_START ? key - keys.first : key), score);
  }
};

struct Problem {
  Rows rows;
  PageTable<> table;
  View<const u8, 2> query;       // [row, head]
  View<const float, 1> weights;  // [row]
  View<const u8, 2> codes;       // [page, slot]
  View<const float, 1> scales;   // [page]
  View<float, 1> out;            // [row of this launch], like the next two
  int *lengths, *sequences;
  int columns;
  Fault bad_end;

  __device__ RowWriter writer(const Tile& tile, int i) const {
    Range keys = rows.keys_of(tile, i);
    if (FROM_START) keys.end = lesser(keys.end, keys.first + columns);
    return {out.row(i < tile.rows ? tile.first_row + i - rows.first : 0), keys};
  }

  // A block's first keys are three dependent loads away. This makes the second a hit in the L2 cache.
  __device__ void prefetch_table() const {
    constexpr u32 LINE = 128 / sizeof(Page);
    const u32 line = blockIdx.x * 32 + threadIdx.x % 32, lines = ceil_div<u32>(table.width, LINE);
    if (PAGE_SIZE && line < lines * rows.batch.sequences)
      prefetch(table.entries.row(line / lines, line % lines * LINE));
  }

  // Writes the -inf fill and the records. In each block, `warps` warps call it.
  __device__ void finish_rows(u32 warp, u32 warps) const {
    const u32 own = warp * gridDim.x + blockIdx.x, all = warps * gridDim.x;
    if (RECORDS || ENDS)
      for (int i = own * 32 + threadIdx.x % 32; i < rows.count; i += all * 32) note_row(i);
    if (FILL) fill_rows(own, all);
  }

  // Warps take turns at pieces of rows, and each lane finds out about one of its warp's.
  __device__ void fill_rows(u32 warp, u32 warps) const {
    constexpr int PIECE = 4096;  // columns
    const u32 pieces = ceil_div(columns, PIECE), all = rows.count * pieces;
    for (u32 first = warp; first < all; first += 32 * warps) {
      const u32 own = lesser(first + threadIdx.x % 32 * warps, all - 1);
      const Range keys = rows.tile_of_row(rows.first + own / pieces).keys;
      for (u32 i = first, lane = 0; i < all && lane < 32; i += warps, ++lane) {
        const Range seen = shuffle(FROM_START ? Range{0, keys.end - keys.first} : keys, lane);
        const int left = i % pieces * PIECE, right = lesser(left + PIECE, columns);
        if (STARTS) fill(out.row(i / pieces), {left, lesser(seen.first, right)});
        fill(out.row(i / pieces), {greater(seen.end, left), right});
      }
    }
  }

  __device__ void note_row(int i) const {
    const Tile tile = rows.tile_of_row(rows.first + i);
    if (RECORDS) lengths[i] = tile.keys.end, sequences[i] = tile.sequence;
    if (!ENDS) return;
    const i64 end = rows.ends(tile.first_row);
    if (FROM_START ? tile.keys.end - tile.keys.first > columns : PAGE_SIZE && end > rows.batch.keys)
      bad_end.report(tile.first_row, end);
  }

  // A warp fills the range, with whole vectors between its two ragged ends.
  __device__ static void fill(float* row, Range part) {
    if (part.is_empty()) return;
    const int lane = threadIdx.x % 32, first = lesser<int>(part.first + -(u64(row + part.first) / 4) % 4, part.end);
    const int end = part.end - (part.end - first) % 4;
    const float none = -infinity();
    if (part.first + lane < first) row[part.first + lane] = none;
    for (int i = first + 4 * lane; i < end; i += 128) store(row + i, Vec<float, 4>{none, none, none, none});
    if (end + lane < part.end) row[end + lane] = none;
  }
};

// Twice max(0, x), and NaN for NaN. An addition issues at twice the rate of a maximum, and the weights are halved.
__device__ inline float twice_relu(float x) { return x + fabsf(x); }

// Both kernels have keys as the rows of their products and heads as the columns, so most of a sum is within a lane.
// This does the rest for two sums at once: of two lanes `distance` apart, the lower gets the first, and the upper the
// second.
__device__ inline float add_across(float first, float second, int distance) {
  const bool is_upper = threadIdx.x & distance;
  return (is_upper ? second : first) + __shfl_xor_sync(FULL_WARP, is_upper ? first : second, distance);
}
