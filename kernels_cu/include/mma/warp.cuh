// One warp's matrix products on mma.sync. The caller's functions read the operands, from any layout and format.
#pragma once
#include "include/mma/accumulators.cuh"

template <class T> __device__ void multiply_add(float (&sums)[4], const Words& a, u32 b0, u32 b1) {
  mma_16x8x16<is_same<T, BFloat16>>(sums, a.element, {b0, b1});
}

// d += a b^T, for rows of DEPTH elements of T. a(slab, first) gives the block of 16 columns from `first` on, and
// b(top, first) two such for the 8 rows from `top` on.
template <class T, int DEPTH, int ROWS, int COLUMNS, class A, class B>
__device__ __forceinline__ void add_product_of_rows(Accumulators<ROWS, COLUMNS>& d, A a, B b) {
#pragma unroll
  for (int first = 0; first < DEPTH; first += 32) {
    Words right[COLUMNS / 8];
#pragma unroll
    for (int n = 0; n < COLUMNS / 8; ++n) right[n] = b(8 * n, first);
#pragma unroll
    for (int i = 0; i < 2 * d.SLABS; ++i) {
      const int slab = i % d.SLABS, half = i / d.SLABS;
      const Words left = a(slab, first + 16 * half);
#pragma unroll
      for (int n = 0; n < COLUMNS / 8; ++n)
        multiply_add<T>(d.slabs[slab][n], left, right[n][2 * half], right[n][2 * half + 1]);
    }
  }
}

// d += a b. b(top, first) gives the 16 rows from `top` on, as two words for each 8 of the columns from `first` on.
template <class T, int ROWS, int DEPTH, int COLUMNS, class B>
__device__ __forceinline__ void add_product(Accumulators<ROWS, COLUMNS>& d, const LeftOperand<ROWS, DEPTH>& a, B b) {
  constexpr int AT_ONCE = sizeof(b(0, 0));  // columns
#pragma unroll
  for (int top = 0; top < DEPTH; top += 16)
#pragma unroll
    for (int first = 0; first < COLUMNS; first += AT_ONCE) {
      const auto right = b(top, first);
#pragma unroll
      for (int n = 0; n < AT_ONCE / 8; ++n)
#pragma unroll
        for (int slab = 0; slab < d.SLABS; ++slab)
          multiply_add<T>(d.slabs[slab][first / 8 + n], a.blocks[slab][top / 16], right[2 * n], right[2 * n + 1]);
    }
}

// d += a b, over DEPTH products. a(top, depth) and b(left, depth) give their blocks of 16 x 16.
template <class T, int DEPTH, int ROWS, int COLUMNS, class A, class B>
__device__ __forceinline__ void add_product_of_blocks(Accumulators<ROWS, COLUMNS>& d, A a, B b) {
#pragma unroll
  for (int depth = 0; depth < DEPTH; depth += 16) {
    LeftOperand<ROWS, 16> left;
#pragma unroll
    for (int slab = 0; slab < d.SLABS; ++slab) left.blocks[slab][0] = a(16 * slab, depth);
    add_product<T>(d, left, [&](int, int first) { return b(first, depth); });
  }
}
