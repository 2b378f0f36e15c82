// What both loops on wgmma use: rings of buffers between warpgroups, and the operands of a product.
#pragma once
#include "attention/rows.cuh"
#include "include/sm90/mbarrier.cuh"
#include "include/sm90/wgmma.cuh"
#include "include/tiles.cuh"

// The barriers of a ring of buffers. Use n, counted from the start of the kernel, is of buffer n % SIZE.
template <u32 SIZE> struct Ring {
  Barrier filled[SIZE], emptied[SIZE];

  __device__ void initialize(int fillers, int readers) {
    for (u32 i = 0; i < SIZE; ++i) filled[i].initialize(fillers), emptied[i].initialize(readers);
  }

  // For the fillers. Returns the barrier on which to announce the new contents.
  __device__ Barrier& wait_until_empty(u32 n) { return emptied[n % SIZE].wait(n / SIZE % 2 ^ 1), filled[n % SIZE]; }

  // For each reading thread. One arrival for each warp would be no faster, and racecheck could not follow it.
  __device__ void wait_until_filled(u32 n) { filled[n % SIZE].wait(n / SIZE % 2); }
  __device__ void release(u32 n) { emptied[n % SIZE].arrive(); }
};

// A tile from a row and an element on, as wgmma takes it.
template <int COUNT, int ELEMENTS> __device__ u64 describe(const Panels<COUNT, ELEMENTS>& tile, u32 row, u32 element) {
  return describe_rows(&tile, COUNT * 128, element / 64 * COUNT * 128 + row * 128 + element % 64 * 2);
}

// N of a matrix's registers, as wgmma takes them.
template <int N, int COLUMNS> __device__ auto& registers_of(Accumulators<COLUMNS>& matrix, int first = 0) {
  return *reinterpret_cast<float(*)[N]>(&matrix.slabs[0][first / 4][0]);
}

// Starts scores = Q K^T, for the 64 queries from `top` on.
template <int QUERIES, int DEPTH>
__device__ void start_scores(Scores& scores, const Panels<QUERIES, DEPTH>& queries, u32 top,
                             const Panels<TILE, DEPTH>& keys) {
  auto& d = registers_of<TILE / 2>(scores);
  wgmma_fence();
  wgmma<Data, false>(d, describe(queries, top, 0), describe(keys, 0, 0));
#pragma unroll
  for (int k = 16; k < DEPTH; k += 16) wgmma<Data, true>(d, describe(queries, top, k), describe(keys, 0, k));
  wgmma_commit();
}

// Starts sums = weights V, or with `add` sums += that, for the values' columns from `left` on.
template <class Operand, int COLUMNS, class Values>
__device__ void start_sums(Accumulators<COLUMNS>& sums, const Words (&weights)[TILE / 16], const Values& values,
                           int left, bool add) {
  constexpr int WIDTH = COLUMNS <= 128 ? COLUMNS : COLUMNS % 128 ? 64 : 128;
  pin_registers(registers_of<COLUMNS / 2>(sums));
  wgmma_fence();
#pragma unroll
  for (int key = 0; key < TILE; key += 16)
#pragma unroll
    for (int column = 0; column < COLUMNS; column += WIDTH)
      wgmma_transposed<Operand>(registers_of<WIDTH / 2>(sums, column / 2), weights[key / 16],
                                describe(values, key, left + column), key > 0 || add);
  wgmma_commit();
}

// Waits until at most PENDING groups of products run, none of them into `matrix`.
template <int PENDING, int COLUMNS> __device__ void wait_for(Accumulators<COLUMNS>& matrix) {
  wgmma_wait<PENDING>();
  pin_registers(registers_of<COLUMNS / 2>(matrix));
}
