// Moves a warp's part of a gradient between its registers and the float32 sums, or stores it as the result.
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

// How many of the COLUMNS from `left` on lie within a row of `size`. Without padding, that is known at compile time.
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

// A NaN or an infinity in an operand spoils a whole row or column of the product, so a lane tests one of each.
template <int ROWS, int COLUMNS>
__device__ __forceinline__ void note_if_spoiled(const Backward& p, Accumulators<ROWS, COLUMNS>& matrix) {
  float sums[4] = {};
  matrix.for_each([&](float element, int r, int i) {
    if (r == 0 || i == 0) sums[i % 4] += element;
  });
  if (REPAIRS && !is_finite(sums[0] + sums[1] + (sums[2] + sums[3]))) p.tasks().is_spoiled = true;
}

// Stores a warp's part of a gradient, times `factor`. The whole tile has `rows` rows, and row_at(row) finds each.
template <class T, int SIZE, int WIDTH, int ROWS, int COLUMNS, class RowAt>
__device__ __forceinline__ void store_gradient(Accumulators<ROWS, COLUMNS>& matrix, Corner corner, float factor,
                                               int rows, RowAt row_at) {
  PerRow<ROWS> factors;
  for (int r = 0; r < ROWS / 8; ++r) factors[r] = factor;
  store_rows<T>(matrix, factors, rows - corner.top, columns_from<COLUMNS, WIDTH>(corner.left, SIZE),
                [&](int row) { return row_at(corner.top + row) + corner.left; });
}

template <int ROWS, int COLUMNS>
__device__ __forceinline__ void store_d_query(const Backward& p, const Step& step, Accumulators<ROWS, COLUMNS>& d_query,
                                              Corner corner) {
  const int index = step.task.sequence.index, token = step.task.sequence.first_query + step.first_query;
  const int head = step.head;
  note_if_spoiled(p, d_query);
  const auto row_at = [&](int row) { return p.d_query.row(index, token + row, head); };
  constexpr int WIDTH = ceil_div(KEY_WIDTH, 64) * 64;
  store_gradient<Data, HEAD_SIZE, WIDTH>(d_query, corner, p.scoring.scale, step.query_rows(), row_at);
}

// Stores a task's dK and dV, and zeroes the registers. Each of the task's WARPS calls it.
//
// The splits of a group either store their parts apart, for finish.cu to add up, or add them one after another. In that
// case their turn counts the warps that are done, and the last split writes the result.
template <int WARPS, class DKey, class DValue>
__device__ __forceinline__ void finish_task(const Backward& p, const Task& task, DKey& d_key, Corner key_corner,
                                            DValue& d_value, Corner value_corner) {
  const auto uniform = [](int value) { return __shfl_sync(FULL_WARP, value, 0); };
  const int rows = uniform(task.key_rows());
  const auto store_both = [&](auto type, auto key_row_at, auto value_row_at) {
    using T = decltype(type);
    store_gradient<T, HEAD_SIZE, KEY_WIDTH>(d_key, key_corner, p.scoring.scale, rows, key_row_at);
    store_gradient<T, VALUE_SIZE, VALUE_WIDTH>(d_value, value_corner, p.scoring.dropout.scaled(1), rows, value_row_at);
  };

  note_if_spoiled(p, d_key), note_if_spoiled(p, d_value);
  if (p.stores_apart(uniform(task.splits))) {
    float* const first = p.key_sums_of(task, task.split, 0);
    const auto row_at = [&](int row) { return first + row * (KEY_SUMS + VALUE_SUMS); };
    store_both(float(), row_at, [&](int row) { return row_at(row) + HEAD_SIZE; });
  } else {
    const Sums<KEY_WIDTH> key_sums{p.key_sums_of(task, 0, 0), rows, KEY_SUMS};
    const Sums<VALUE_WIDTH> value_sums{key_sums.tile + rows * KEY_SUMS, rows, VALUE_SUMS};
    if (GROUP > 1 && uniform(task.split)) {
      while (load_and_acquire(p.key_turns + task.turn) < task.split * WARPS) sleep_briefly();
      __syncwarp();
      key_sums.add_into(d_key, key_corner), value_sums.add_into(d_value, value_corner);
    }
    if (GROUP > 1 && !uniform(task.ends_group())) {
      key_sums.store_from(d_key, key_corner), value_sums.store_from(d_value, value_corner);
      __syncwarp();
      if (fresh_thread() % 32 == 0) add_and_release(p.key_turns + task.turn, 1);
    } else {
      const int index = task.sequence.index, token = task.sequence.first_key + task.first_key, head = task.key_head();
      store_both(Data(), [&](int row) { return p.d_key.row(index, token + row, head); },
                 [&](int row) { return p.d_value.row(index, token + row, head); });
    }
  }
  __syncwarp();
  d_key = {}, d_value = {};
}
