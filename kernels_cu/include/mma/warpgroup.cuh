// A warpgroup's asynchronous matrix products on wgmma. Each of its four warps has 16 of the result's 64 rows.
#pragma once
#include "include/mma/accumulators.cuh"
#include "include/sm90/wgmma.cuh"
#include "include/tiles.cuh"

// A tile from a row and an element on, as wgmma takes it.
template <int COUNT, int ELEMENTS> __device__ u64 describe(const Panels<COUNT, ELEMENTS>& tile, u32 row, u32 element) {
  return describe_rows(&tile, COUNT * 128, element / 64 * COUNT * 128 + row * 128 + element % 64 * 2);
}

// The registers of WIDTH columns from `first` on.
template <int WIDTH, int COLUMNS> __device__ auto& registers_of(Accumulators<16, COLUMNS>& matrix, int first = 0) {
  return *reinterpret_cast<float(*)[WIDTH / 2]>(&matrix.slabs[0][first / 8][0]);
}

// Starts d = a b^T, for the 64 rows of `a` from `top` on.
template <class T, int COUNT, int COLUMNS, int DEPTH>
__device__ void start_product_of_rows(Accumulators<16, COLUMNS>& d, const Panels<COUNT, DEPTH>& a, u32 top,
                                      const Panels<COLUMNS, DEPTH>& b) {
  auto& sums = registers_of<COLUMNS>(d);
  wgmma_fence();
  wgmma<T, false>(sums, describe(a, top, 0), describe(b, 0, 0));
#pragma unroll
  for (int k = 16; k < DEPTH; k += 16) wgmma<T, true>(sums, describe(a, top, k), describe(b, 0, k));
  wgmma_commit();
}

// Starts d = a b, or with `add` d += that, for the columns of `b` from `left` on. `a` has to stay until it ends.
template <class T, int COLUMNS, int DEPTH, int ELEMENTS>
__device__ void start_product(Accumulators<16, COLUMNS>& d, const LeftOperand<16, DEPTH>& a,
                              const Panels<DEPTH, ELEMENTS>& b, int left, bool add) {
  constexpr int WIDTH = COLUMNS <= 128 ? COLUMNS : COLUMNS % 128 ? 64 : 128;
  pin_registers(registers_of<COLUMNS>(d));
  wgmma_fence();
#pragma unroll
  for (int k = 0; k < DEPTH; k += 16)
#pragma unroll
    for (int column = 0; column < COLUMNS; column += WIDTH)
      wgmma_transposed<T>(registers_of<WIDTH>(d, column), a.blocks[0][k / 16], describe(b, k, left + column),
                          k > 0 || add);
  wgmma_commit();
}

// Waits until at most PENDING products run, none of them into `matrix`.
template <int PENDING, int COLUMNS> __device__ void wait_for(Accumulators<16, COLUMNS>& matrix) {
  wgmma_wait<PENDING>();
  pin_registers(registers_of<COLUMNS>(matrix));
}
