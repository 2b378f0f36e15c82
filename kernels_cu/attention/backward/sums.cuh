// From a warp's part of a gradient to its float32 sums, or to the result.
//
// Compiled in:
//   KEY_WIDTH, VALUE_WIDTH   the head sizes as the products see them, padded with zeros
#pragma once
#include "attention/backward/turns.cuh"
#include "include/mma/store.cuh"

// Only these kernels read sums, so of each 16 columns a lane's four lie together, and move with one instruction. Calls
// visit(r, i, address) for each such piece in the first `rows` and `columns`, with the address from at(row, column).
template <int ROWS, int COLUMNS, class At, class Visit>
__device__ __forceinline__ void for_each_piece(int rows, int columns, At at, Visit visit) {
  const int lane = fresh_thread() % 32;
#pragma unroll
  for (int r = 0; r < ROWS / 8; ++r)
#pragma unroll
    for (int column = 0; column < COLUMNS; column += 16)
      if (const int row = 8 * r + lane / 4; (rows >= ROWS || row < rows) && column < columns)
        visit(r, column / 4, reinterpret_cast<uint4*>(at(row, column) + lane % 4 * 4));
}

template <int ROWS, int COLUMNS, class At>
__device__ __forceinline__ void load_sums(Accumulators<ROWS, COLUMNS>& matrix, int rows, int columns, At at) {
  for_each_piece<ROWS, COLUMNS>(rows, columns, at, [&](int r, int i, const uint4* address) {
    const auto piece = bit_cast<Vec<float, 4>>(uint4(*address));
    for (int j = 0; j < 4; ++j) matrix.at(r, i + j) = piece[j];
  });
}

template <int ROWS, int COLUMNS, class At>
__device__ __forceinline__ void add_sums(Accumulators<ROWS, COLUMNS>& matrix, int rows, int columns, At at) {
  for_each_piece<ROWS, COLUMNS>(rows, columns, at, [&](int r, int i, const uint4* address) {
    const auto piece = bit_cast<Vec<float, 4>>(uint4(*address));
    for (int j = 0; j < 4; ++j) matrix.at(r, i + j) += piece[j];
  });
}

template <int ROWS, int COLUMNS, class At>
__device__ __forceinline__ void store_sums(Accumulators<ROWS, COLUMNS>& matrix, int rows, int columns, At at) {
  for_each_piece<ROWS, COLUMNS>(rows, columns, at, [&](int r, int i, uint4* address) {
    *address = bit_cast<uint4>(
        Vec<float, 4>{matrix.at(r, i), matrix.at(r, i + 1), matrix.at(r, i + 2), matrix.at(r, i + 3)});
  });
}

// Where a warp's matrix lies in that of its block.
struct Corner {
  int top, left;
};

// Of the COLUMNS from `left` on, those that a row of SIZE has. Mostly the compiler can tell.
template <int SIZE, int COLUMNS, int WIDTH> __device__ int columns_from(int left) {
  return SIZE >= WIDTH ? COLUMNS : SIZE - left;
}

// Rounds a warp's part of a gradient, times `factor`. The block's part has so many rows from `token` on.
template <int SIZE, int WIDTH, int ROWS, int COLUMNS>
__device__ __forceinline__ void store_gradient(Accumulators<ROWS, COLUMNS>& matrix, Corner corner, float factor,
                                               const View<Data, 3>& array, int sequence, int token, int head, int rows) {
  PerRow<ROWS> factors;
  for (int r = 0; r < ROWS / 8; ++r) factors[r] = factor;
  store_rows<Data>(matrix, factors, rows - corner.top, columns_from<SIZE, COLUMNS, WIDTH>(corner.left),
                   [&](int row) { return array.row(sequence, token + corner.top + row, head) + corner.left; });
}

template <int ROWS, int COLUMNS>
__device__ __forceinline__ void store_d_query(const Backward& p, const Step& step, Accumulators<ROWS, COLUMNS>& d_query,
                                              Corner corner) {
  const Sequence& sequence = step.task.sequence;
  store_gradient<HEAD_SIZE, ceil_div(KEY_WIDTH, 64) * 64>(d_query, corner, p.scoring.scale, p.d_query, sequence.index,
                                                          sequence.first_query + step.first_query, step.head,
                                                          step.query_rows());
}

// The end of a task, for each of its WARPS. Between the splits of a group, the turn counts heads times warps.
template <int WARPS, class DKey, class DValue>
__device__ __forceinline__ void finish_task(const Backward& p, const Task& task, DKey& d_key, Corner key_corner,
                                            DValue& d_value, Corner value_corner) {
  const Sequence& sequence = task.sequence;
  const int token = sequence.first_key + task.first_key, rows = task.key_rows(), head = task.key_head();
  const bool adds = __shfl_sync(FULL_WARP, task.heads_before(), 0), ends = __shfl_sync(FULL_WARP, task.ends_group(), 0);
  const auto in_sums = [&](auto visit) {
    const i64 first = (KEY_OFFSETS ? 0 : i64(sequence.index) * p.batch.keys) + token;
    const auto at = [&](Corner corner, int left) {
      float* sums = p.key_sums + ((first + corner.top) * KEY_HEADS + head) * (KEY_SUMS + VALUE_SUMS) + left + corner.left;
      return [=](int row, int column) { return sums + row * KEY_HEADS * (KEY_SUMS + VALUE_SUMS) + column; };
    };
    visit(d_key, rows - key_corner.top, KEY_SUMS - key_corner.left, at(key_corner, 0));
    visit(d_value, rows - value_corner.top, VALUE_SUMS - value_corner.left, at(value_corner, KEY_SUMS));
  };
  if (GROUP > 1 && adds) {
    while (__ballot_sync(FULL_WARP, load_and_acquire(p.key_turns + task.turn) < task.heads_before() * WARPS))
      sleep_briefly();
    in_sums([](auto& matrix, auto... place) { add_sums(matrix, place...); });
  }
  if (GROUP > 1 && !ends) {
    in_sums([](auto& matrix, auto... place) { store_sums(matrix, place...); });
    __syncwarp();
    if (fresh_thread() % 32 == 0) add_and_release(p.key_turns + task.turn, task.end_head - task.first_head);
  } else {
    store_gradient<HEAD_SIZE, KEY_WIDTH>(d_key, key_corner, p.scoring.scale, p.d_key, sequence.index, token, head, rows);
    store_gradient<VALUE_SIZE, VALUE_WIDTH>(d_value, value_corner, 1, p.d_value, sequence.index, token, head, rows);
  }
  __syncwarp();
  d_key = {}, d_value = {};
}
