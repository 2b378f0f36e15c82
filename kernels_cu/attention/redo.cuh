// Keeps a NaN or an infinity among the values away from the queries that do not see it.
//
// A hidden key has a probability of 0, but the tensor cores still multiply its value, and 0 times NaN is NaN. Looking
// for such values would slow every call. So a warp checks its output instead. If a row is not finite although the
// values that it sees are, the warp computes that row again without tensor cores.
//
// The loop's Params give the operands as floats, 8 elements at a time:
//   query_at(tile, row, element), key_at(tile, key, element), value_at(tile, key, column), score_factor(tile)
//   for_each_visible(tile, query, visit)   calls visit(key, whether the query sees it) in all lanes, for 32 keys at a
//                                          time, until that returns false
#pragma once
#include "attention/problem.cuh"

using Chunk = Vec<float, 8>;

// A bit for each element that is not finite.
__device__ inline u32 spoiled_in(const Chunk& chunk) {
  u32 bits = 0;
  for (int i = 0; i < 8; ++i) bits |= !is_finite(chunk[i]) << i;
  return bits;
}

// A value that is not finite spoils its column in every row, so each lane has to check only one row.
template <int COLUMNS> __device__ __forceinline__ bool is_spoiled(Accumulators<WARP_ROWS, COLUMNS>& output) {
  float sums[4];
#pragma unroll
  for (int i = 0; i < COLUMNS / 4; ++i) sums[i % 4] = i < 4 ? output.at(0, i) : sums[i % 4] + output.at(0, i);
  return __ballot_sync(FULL_WARP, !is_finite(sums[0] + sums[1] + (sums[2] + sums[3])));
}

// Recomputes a row if a hidden value has spoiled it, and returns whether it did. The whole warp has to call it. `sums`
// holds this lane's 8 elements of the row from `column` on, or none if `column` is -1. They are the softmax-weighted
// mean of the values, times `gain`.
template <class Params>
__device__ __forceinline__ bool redo_row(const Params& p, const WorkTile& tile, int row, int column, float gain,
                                         Chunk& sums) {
  const int query = tile.query_of(row);
  u32 unexplained = 0;  // the spoiled elements that no visible value accounts for
#pragma unroll 1
  for (u32 lanes = __ballot_sync(FULL_WARP, spoiled_in(sums)); lanes && !unexplained; lanes &= lanes - 1) {
    const int suspect = __shfl_sync(FULL_WARP, column, __ffs(lanes) - 1);
    unexplained = __shfl_sync(FULL_WARP, spoiled_in(sums), __ffs(lanes) - 1);
    p.for_each_visible(tile, query, [&](int key, bool visible) {
      const u32 own = visible ? spoiled_in(p.value_at(tile, key, suspect)) : 0;
      for (int i = 0; i < 8; ++i) unexplained &= ~(bool(__ballot_sync(FULL_WARP, own >> i & 1)) << i);
      return unexplained != 0;
    });
  }
  if (!unexplained) return false;

  const Bias bias = p.scoring.alibi.of(tile.sequence, tile.head_of(row));
  const Draw draw = p.scoring.dropout.of(tile.sequence.index, tile.head_of(row));
  sums = {};
  float row_max = -infinity(), row_sum = 0;
  p.for_each_visible(tile, query, [&](int own_key, bool visible) {
    float score = 0;
#pragma unroll 1
    for (int element = 0; element < HEAD_SIZE; element += 8) {
      const Chunk a = p.query_at(tile, row, element), b = visible ? p.key_at(tile, own_key, element) : Chunk{};
      for (int i = 0; i < 8; ++i) score += a[i] * b[i];
    }
    const float own_logit = bias.moved(query, own_key).add_to(p.scoring.logit(score, p.score_factor(tile)), 0, 0);
#pragma unroll 1
    for (u32 left = __ballot_sync(FULL_WARP, visible && own_logit > -infinity()); left; left &= left - 1) {
      const int lane = __ffs(left) - 1, key = __shfl_sync(FULL_WARP, own_key, lane);
      const float logit = __shfl_sync(FULL_WARP, own_logit, lane), top = fmaxf(row_max, logit);
      const float kept = fast_exp2(row_max - top), probability = fast_exp2(logit - top);
      const Chunk value = column >= 0 ? p.value_at(tile, key, column) : Chunk{};
      const float weight = p.scoring.dropout.keeps(draw, query, key) ? probability : 0;
      for (int i = 0; i < 8; ++i) sums[i] = sums[i] * kept + weight * value[i];
      row_max = top, row_sum = row_sum * kept + probability;
    }
    return true;
  });
  for (int i = 0; i < 8; ++i) sums[i] *= __fdividef(gain, row_sum);
  return true;
}
