// A warpgroup's asynchronous matrix products on wgmma. Each of its four warps has 16 of the result's 64 rows.
#pragma once
#include "include/mma/panels.cuh"
#include "include/sm90/wgmma.cuh"

// A tile from a row and an element on, as wgmma takes it.
template <int COUNT, int ELEMENTS> __device__ u64 describe(const Panels<COUNT, ELEMENTS>& tile, u32 row, u32 element) {
  return describe_rows(&tile, COUNT * 128, element / 64 * COUNT * 128 + row * 128 + element % 64 * 2);
}

// The registers of WIDTH columns from `first` on.
template <int WIDTH, int COLUMNS> __device__ auto& registers_of(Accumulators<16, COLUMNS>& matrix, int first = 0) {
  return *reinterpret_cast<float(*)[WIDTH / 2]>(&matrix.slabs[0][first / 8][0]);
}

// Starts d = a b^T, or with ADD d += that, for the 64 rows of `a` from `top` on, and those of `b` from `left` on.
template <class T, bool ADD = false, int COUNT, int COLUMNS, int B_COUNT, int DEPTH>
__device__ void start_product_of_rows(Accumulators<16, COLUMNS>& d, const Panels<COUNT, DEPTH>& a, u32 top,
                                      const Panels<B_COUNT, DEPTH>& b, u32 left = 0) {
  auto& sums = registers_of<COLUMNS>(d);
  if (ADD) pin_registers(sums);
  wgmma_fence();
  wgmma<T, ADD>(sums, describe(a, top, 0), describe(b, left, 0));
#pragma unroll
  for (int k = 16; k < DEPTH; k += 16) wgmma<T, true>(sums, describe(a, top, k), describe(b, left, k));
  wgmma_commit();
}

// Starts d = a b, or with `add` d += that, for `b` from column `left` and row `top` on. `a` has to stay until it ends.
template <class T, int COLUMNS, int DEPTH, int COUNT, int ELEMENTS>
__device__ void start_product(Accumulators<16, COLUMNS>& d, const LeftOperand<16, DEPTH>& a,
                              const Panels<COUNT, ELEMENTS>& b, int left, bool add, int top = 0) {
  constexpr int WIDTH = COLUMNS <= 128 ? COLUMNS : COLUMNS % 128 ? 64 : 128;
  pin_registers(registers_of<COLUMNS>(d));
  wgmma_fence();
#pragma unroll
  for (int k = 0; k < DEPTH; k += 16)
#pragma unroll
    for (int column = 0; column < COLUMNS; column += WIDTH)
      wgmma_transposed<T>(registers_of<WIDTH>(d, column), a.blocks[0][k / 16], describe(b, top + k, left + column),
                          k > 0 || add);
  wgmma_commit();
}

// Starts d += a b, for the first 64 rows of an `a` in shared memory. `left` is a multiple of 64, here and below.
template <class T, int COLUMNS, int COUNT, int DEPTH, int ELEMENTS>
__device__ void start_product(Accumulators<16, COLUMNS>& d, const Panels<COUNT, DEPTH>& a,
                              const Panels<DEPTH, ELEMENTS>& b, u32 left) {
  pin_registers(registers_of<COLUMNS>(d));
  wgmma_fence();
#pragma unroll
  for (int k = 0; k < DEPTH; k += 16)
    wgmma_transposed<T, true, false>(registers_of<COLUMNS>(d), describe(a, 0, k), describe(b, k, left));
  wgmma_commit();
}

// Starts d = a^T b, or with ADD d += that, for the 64 columns of `a` from `top` on, and those of `b` from `left` on.
template <class T, bool ADD = false, int COLUMNS, int DEPTH, int A_ELEMENTS, int ELEMENTS>
__device__ void start_product_of_columns(Accumulators<16, COLUMNS>& d, const Panels<DEPTH, A_ELEMENTS>& a, u32 top,
                                         const Panels<DEPTH, ELEMENTS>& b, u32 left) {
  auto& sums = registers_of<COLUMNS>(d);
  wgmma_fence();
  wgmma_transposed<T, ADD, true>(sums, describe(a, 0, top), describe(b, 0, left));
#pragma unroll
  for (int k = 16; k < DEPTH; k += 16)
    wgmma_transposed<T, true, true>(sums, describe(a, k, top), describe(b, k, left));
  wgmma_commit();
}

// Writes a warp's 16 rows to the tile, from row `top` and element `left` on. `left` is a multiple of COLUMNS.
template <class Tile, int COLUMNS>
__device__ __forceinline__ void store_slab(Tile& tile, u32 top, u32 left, const LeftOperand<16, COLUMNS>& slab) {
  const u32 lane = fresh_thread() % 32;
  const Cursor<Tile> cursor(tile, top + lane % 16, left + lane / 16 * 8);
#pragma unroll
  for (int column = 0; column < COLUMNS; column += 16)
    store_matrices(cursor.after(0, column), slab.blocks[0][column / 16]);
}

// Waits until at most PENDING products run, none of them into `matrix`.
template <int PENDING, int COLUMNS> __device__ void wait_for(Accumulators<16, COLUMNS>& matrix) {
  wgmma_wait<PENDING>();
  pin_registers(registers_of<COLUMNS>(matrix));
}
