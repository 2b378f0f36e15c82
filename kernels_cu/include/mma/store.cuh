// Stores a warp's accumulators to rows in memory.
#pragma once
#include "include/mma/accumulators.cuh"

// Each of a row's four lanes holds two of every 8 elements. This turns N such pairs into 2 N consecutive elements.
template <class Pair, int N> __device__ void transpose_among_lanes(Vec<Pair, N>& pairs) {
#pragma unroll
  for (int bit = 1; bit < N; bit *= 2)
#pragma unroll
    for (int low = 0; low < N; ++low) {
      if (low & bit) continue;
      const bool upper = threadIdx.x & bit;
      const Pair received = __shfl_xor_sync(FULL_WARP, upper ? pairs[low] : pairs[low + bit], bit);
      pairs[low] = upper ? received : pairs[low];
      pairs[low + bit] = upper ? pairs[low + bit] : received;
    }
}

// Stores the first `rows` rows and `columns` columns, each row times its factor, as T at row_at(row). A factor of 0
// gives 0, even for NaN. `columns` is a multiple of 8. Floats may go to shared memory too.
template <class T, int ROWS, int COLUMNS, class RowAt>
__device__ __forceinline__ void store_rows(Accumulators<ROWS, COLUMNS>& matrix, const PerRow<ROWS>& factors, int rows,
                                           int columns, RowAt row_at) {
  // A row's four lanes have to write whole sectors of 32 bytes, and are fastest with two sectors at a time.
  constexpr int PAIRS = sizeof(T) == 4 ? 1 : COLUMNS % 32 ? 2 : 4, RUN = 8 * PAIRS;
  // The shuffles of as many columns as registers allow come before the next branch, so that their latencies overlap.
  constexpr int AT_ONCE = sizeof(T) == 4 ? 32 : ROWS * COLUMNS <= 2048 ? COLUMNS : 1024 / ROWS;
  using Pair = Choice<sizeof(T) == 4, u64, u32>;
  const int lane = fresh_thread() % 4, own = 8 * (lane % PAIRS) + 2 * (lane / PAIRS * PAIRS);
  T* starts[ROWS / 8];
#pragma unroll
  for (int first = 0; first < COLUMNS; first += AT_ONCE) {
    Vec<Pair, PAIRS> runs[ROWS / 8][AT_ONCE / RUN];
#pragma unroll
    for (int r = 0; r < ROWS / 8; ++r)
#pragma unroll
      for (int column = first; column < lesser(first + AT_ONCE, COLUMNS); column += RUN) {
        Vec<Pair, PAIRS>& run = runs[r][(column - first) / RUN];
#pragma unroll
        for (int j = 0, i = column / 4; j < PAIRS; ++j, i += 2) {
          const Vec<T, 2> pair = narrow<T>(matrix.at(r, i) * factors[r], matrix.at(r, i + 1) * factors[r]);
          run[j] = factors[r] == 0 ? 0 : bit_cast<Pair>(pair);
        }
        transpose_among_lanes(run);
      }
#pragma unroll
    for (int r = 0; r < ROWS / 8; ++r) {
      if (first == 0) starts[r] = row_at(row_of_lane(r)) + own;
      if (row_of_lane(r) >= rows) continue;
#pragma unroll
      for (int column = first; column < lesser(first + AT_ONCE, COLUMNS); column += RUN)
        if (column + RUN <= columns || column + own < columns) {
          Pair* const target = reinterpret_cast<Pair*>(starts[r] + column);
          if constexpr (sizeof(T) == 4) *target = runs[r][(column - first) / RUN][0];
          else store<4, true>(target, runs[r][(column - first) / RUN]);
        }
    }
  }
}
