// Ends a work tile: normalises a warp's output, and stores it to the result or to a partial.
//
// Compiled in:
//   HIDES_KEYS   whether a work tile can have keys that only some of its queries see
#pragma once
#include "attention/redo.cuh"
#include "attention/team.cuh"
#include "include/mma/store.cuh"

// `output` holds the slice's columns from `left` on, has yet to be multiplied by `value_scale`, and is overwritten. A
// partial leaves the sinks to the join, since they must count only once.
template <class Params, int COLUMNS>
__device__ __forceinline__ void store_output(const Params& p, const WorkTile& tile, const Softmax& softmax,
                                             Accumulators<WARP_ROWS, COLUMNS>& output, float value_scale,
                                             u32 left = 0) {
  const Results& results = p.results;
  const bool whole = tile.partial < 0, spoiled = HIDES_KEYS && is_spoiled(output);
  PerRow<WARP_ROWS> sums, sinks, factors, lses;
#pragma unroll
  for (int r = 0; r < LANE_ROWS; ++r) sums[r] = row_total(softmax.row_sum[r]), sinks[r] = -infinity();
  if (whole && results.sinks.data)
    for (int r = 0; r < LANE_ROWS; ++r) sinks[r] = results.sink(tile.head_of(own_row(r)));
#pragma unroll
  for (int r = 0; r < LANE_ROWS; ++r) {
    const Normalization last(softmax.row_max[r], sums[r], sinks[r]);
    factors[r] = last.factor * value_scale, lses[r] = last.lse;
  }

  const int rows = tile.rows - top_row();
  const int columns = VALUE_SIZE % COLUMNS ? lesser<int>(VALUE_SIZE - tile.first_column(), COLUMNS) : COLUMNS;
  const auto result_row = [&](int row) { return results.row_of(tile, top_row() + row) + left; };
  const auto partial = [&] { return partial_of(p.schedule, results, tile); };
  const auto partial_row = [&](int row) { return partial().row(top_row() + row) + left; };
  if (whole) store_rows<Data>(output, factors, rows, columns, result_row);
  else store_rows<float>(output, factors, rows, COLUMNS, partial_row);
  if ((results.lse.data || !whole) && left == 0 && fresh_thread() % 4 == 0)
    for (int r = 0; r < LANE_ROWS; ++r)
      if (own_row(r) >= tile.rows) break;
      else if (whole) results.store_lse(tile, own_row(r), lses[r]);
      else partial().lses[own_row(r)] = lses[r];
  __syncwarp();  // otherwise the compiler assumes that the lanes diverge in a loop around these stores
  if (!spoiled) return;

  const WorkTile same = shuffle(tile, 0);  // tells the compiler that all lanes take the same branches
  float gains = 0;  // lane i holds the gain of row i
#pragma unroll
  for (int r = 0; r < LANE_ROWS; ++r) {
    const float gain = __shfl_sync(FULL_WARP, sums[r] * factors[r], fresh_thread() % 8 * 4);
    gains = fresh_thread() % 32 / 8 == r ? gain : gains;
  }
  const int own = fresh_thread() % 32 * 8, column = own < columns ? int(tile.first_column() + left + own) : -1;
#pragma unroll 1
  for (int row = 0; row < __shfl_sync(FULL_WARP, lesser(rows, WARP_ROWS), 0); ++row) {
    const float gain = __shfl_sync(FULL_WARP, gains, row);
    Chunk chunk = {};
    if (column >= 0) chunk = whole ? widen<float>(load<8>(result_row(row) + own)) : load<8, 4>(partial_row(row) + own);
    const bool is_redone =
        is_finite(gain) && redo_row(p, same, __shfl_sync(FULL_WARP, top_row(), 0) + row, column, gain, chunk);
    if (!is_redone || column < 0) continue;
    if (whole) store<8, true>(result_row(row) + own, narrow<Data>(chunk));
    else *reinterpret_cast<Chunk*>(partial_row(row) + own) = chunk;
  }
}
