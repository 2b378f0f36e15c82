// From a warp's part of a gradient to its float32 sums, or to the result.
//
// Compiled in:
//   KEY_WIDTH, VALUE_WIDTH   the head sizes as the products see them, padded with zeros
#pragma once
#include "attention/backward/turns.cuh"
#include "include/mma/store.cuh"

// Where a warp's matrix lies in that of its block.
struct Corner {
  int top, left;
};

// Of the COLUMNS from `left` on, those that a row of SIZE has. Mostly the compiler can tell.
template <int COLUMNS, int WIDTH> __device__ int columns_from(int left, int size) {
  return size >= WIDTH ? COLUMNS : size - left;
}

// The float32 sums of a block's matrix of WIDTH columns, of which `columns` are kept. Only these kernels read them, so
// a slab lies as in the registers, and a warp moves 512 bytes in a row. A last slab of fewer than 16 rows has no room
// for that, and lies row by row.
template <int WIDTH> struct Sums {
  float* tile;
  int rows, columns;

  // Calls visit(registers, sums) for each vector of this lane's elements.
  template <int ROWS, int COLUMNS, class Visit>
  __device__ __forceinline__ void for_each_piece(Accumulators<ROWS, COLUMNS>& matrix, Corner corner,
                                                 Visit visit) const {
    const int lane = fresh_thread() % 32, own_columns = columns_from<COLUMNS, WIDTH>(corner.left, columns);
#pragma unroll
    for (int slab = 0, top = corner.top; slab < ROWS / 16; ++slab, top += 16) {
      const auto visit_row = [&](auto piece, int first, float* start, int step) {
        using Piece = decltype(piece);
#pragma unroll
        for (int n = 0; n < COLUMNS / 8; ++n)
          if (8 * n < own_columns) {
            memcpy(&piece, &matrix.slabs[slab][n][first], sizeof(piece));
            visit(piece, *reinterpret_cast<typename Access<sizeof(Piece)>::Type*>(start + n * step));
            memcpy(&matrix.slabs[slab][n][first], &piece, sizeof(piece));
          }
      };
      if (top + 16 <= rows) {
        visit_row(Vec<float, 4>(), 0, tile + (top * columns + 16 * corner.left + 4 * lane), 128);
        continue;
      }
#pragma unroll
      for (int half = 0; half < 2; ++half)
        if (const int row = top + 8 * half + lane / 4; row < rows)
          visit_row(Vec<float, 2>(), 2 * half, tile + (row * columns + corner.left + lane % 4 * 2), 8);
      __syncwarp();
    }
  }

  template <class Matrix> __device__ __forceinline__ void load_into(Matrix& matrix, Corner corner) const {
    for_each_piece(matrix, corner, [](auto& own, auto sums) { memcpy(&own, &sums, sizeof(own)); });
  }

  template <class Matrix> __device__ __forceinline__ void add_into(Matrix& matrix, Corner corner) const {
    for_each_piece(matrix, corner, [](auto& own, auto sums) {
      const auto earlier = bit_cast<Vec<float, sizeof(own) / 4>>(sums);
      for (int i = 0; i < int(sizeof(own) / 4); ++i) own[i] += earlier[i];
    });
  }

  template <class Matrix> __device__ __forceinline__ void store_from(Matrix& matrix, Corner corner) const {
    for_each_piece(matrix, corner, [](auto own, auto& sums) {
      sums = bit_cast<typename Access<sizeof(own)>::Type>(own);
    });
  }
};

// Rounds a warp's part of a gradient, times `factor`. The block's part has so many rows from `token` on.
template <int SIZE, int WIDTH, int ROWS, int COLUMNS>
__device__ __forceinline__ void store_gradient(Accumulators<ROWS, COLUMNS>& matrix, Corner corner, float factor,
                                               const View<Data, 3>& array, int sequence, int token, int head,
                                               int rows) {
  PerRow<ROWS> factors;
  for (int r = 0; r < ROWS / 8; ++r) factors[r] = factor;
  store_rows<Data>(matrix, factors, rows - corner.top, columns_from<COLUMNS, WIDTH>(corner.left, SIZE),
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
  const i64 first = (KEY_OFFSETS ? 0 : i64(sequence.index) * p.batch.keys) + token;
  float* sums = p.key_sums.row(head) + first * (KEY_SUMS + VALUE_SUMS);
  const int own_rows = __shfl_sync(FULL_WARP, rows, 0);
  const Sums<KEY_WIDTH> key_sums{sums, own_rows, KEY_SUMS};
  const Sums<VALUE_WIDTH> value_sums{sums + rows * KEY_SUMS, own_rows, VALUE_SUMS};
  if (GROUP > 1 && adds) {
    while (load_and_acquire(p.key_turns + task.turn) < task.heads_before() * WARPS) sleep_briefly();
    __syncwarp();
    key_sums.add_into(d_key, key_corner), value_sums.add_into(d_value, value_corner);
  }
  if (GROUP > 1 && !ends) {
    key_sums.store_from(d_key, key_corner), value_sums.store_from(d_value, value_corner);
    __syncwarp();
    if (fresh_thread() % 32 == 0) add_and_release(p.key_turns + task.turn, task.end_head - task.first_head);
  } else {
    const int index = sequence.index;
    store_gradient<HEAD_SIZE, KEY_WIDTH>(d_key, key_corner, p.scoring.scale, p.d_key, index, token, head, rows);
    const float gain = p.scoring.dropout.scaled(1);
    store_gradient<VALUE_SIZE, VALUE_WIDTH>(d_value, value_corner, gain, p.d_value, index, token, head, rows);
  }
  __syncwarp();
  d_key = {}, d_value = {};
}
